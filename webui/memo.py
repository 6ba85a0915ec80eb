"""Reuse of answers that are dear to work out, for a time in proportion to their cost."""

import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")

_LIFE_PER_SECOND_OF_WORK = 30
_LONGEST_LIFE_SECONDS = 60


class Memo:
    """A cheap answer is in effect always fresh; a dear one does not slow every click."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[float, Any]] = {}

    def get(self, key: Hashable, work: Callable[[], T]) -> T:
        started = time.monotonic()
        # The dict is replaced and never changed, so threads need no lock.
        fresh = {each: entry for each, entry in self._entries.items() if entry[0] > started}
        if key not in fresh:
            # CPU time, because waiting on a slow Redis does not make an answer last longer.
            cpu_before = time.thread_time()
            answer = work()
            life = (time.thread_time() - cpu_before) * _LIFE_PER_SECOND_OF_WORK
            fresh[key] = (time.monotonic() + min(life, _LONGEST_LIFE_SECONDS), answer)
        self._entries = fresh
        return cast(T, fresh[key][1])
