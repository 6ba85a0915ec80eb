"""A queue that a signal handler may put to, and whose reader always wakes at its timeout."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


class SignalSafeQueue(Generic[Item]):
    """For one reader. ``Queue`` and ``Event`` can deadlock in a signal handler.

    ``SimpleQueue`` cannot, but in Python 3.10 and 3.11 its ``get`` waits for ever if the timeout
    ends before it has begun to wait.
    """

    def __init__(self, make_lock: Callable[[], Any] | None = None) -> None:
        self._items: deque[Item] = deque()
        self._nothing_new = (make_lock or threading.Lock)()
        self._nothing_new.acquire()

    def put(self, item: Item) -> None:
        self._items.append(item)
        with contextlib.suppress(RuntimeError):  # the reader has yet to wake for an earlier one
            self._nothing_new.release()

    def take(self, timeout_seconds: float) -> list[Item]:
        """Wait until something has been put, and return all that is there. It may be nothing."""
        self._nothing_new.acquire(timeout=min(max(timeout_seconds, 0), threading.TIMEOUT_MAX))
        return [self._items.popleft() for _ in range(len(self._items))]
