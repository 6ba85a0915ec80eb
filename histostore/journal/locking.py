"""Locking for code that runs in a job's thread, where a time limit may raise at any call."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def locked(method: Method) -> Method:
    """Hold the object's ``_lock``, an ``RLock``, during the method.

    ``with`` will not do: from Python 3.14 a signal handler may raise after it has taken the lock
    and before its block begins, and the lock is then held for ever.
    """

    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        lock = self._lock
        try:
            lock.acquire()
            return method(self, *arguments, **keywords)
        finally:
            try:  # noqa: SIM105 - suppress() would be one more call
                lock.release()
            except RuntimeError:
                pass  # the wait for the lock was interrupted

    return cast(Method, call)
