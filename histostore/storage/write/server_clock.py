"""The time on Redis's server, for a writer that seldom asks for it."""

import math
import time
from collections.abc import Callable

_TRUSTED_SECONDS = 60
_TOLERANCE_SECONDS = 1


class ServerClock:
    """Carries the latest reading forward by this host's monotonic clock."""

    def __init__(self) -> None:
        self._monotonic_offset = self._wall_offset = 0.0
        self._trusted_until = -math.inf
        self.minutes_behind = 0  # this host's wall clock, to the nearest minute

    def now(self) -> float:
        return time.monotonic() + self._monotonic_offset

    @property
    def needs_reading(self) -> bool:
        # The monotonic clock stands still while a host is suspended, and the wall clock does not.
        has_jumped = abs(time.time() + self._wall_offset - self.now()) > _TOLERANCE_SECONDS
        return has_jumped or time.monotonic() >= self._trusted_until

    def read(self, ask: Callable[[], float]) -> None:
        asked_at, wall_before = time.monotonic(), time.time()
        server_seconds, answered_at = ask(), time.monotonic()
        self._monotonic_offset = server_seconds - answered_at
        self._wall_offset = server_seconds - time.time()
        # The server read its clock at some point of the round trip, so only the rest is skew.
        nearest = min(max(server_seconds, wall_before), time.time())
        self.minutes_behind = round((server_seconds - nearest) / 60)
        # A reading that took long may be as much behind.
        is_prompt = answered_at - asked_at < _TOLERANCE_SECONDS
        self._trusted_until = asked_at + _TRUSTED_SECONDS * is_prompt
