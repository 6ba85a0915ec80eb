"""The heartbeat's errand: carry the backlog to Redis, and say when that stops working."""

import logging
import math
import time

from histostore.errors import StoreError
from histostore.recording.backlog import LIMIT_ROWS, Backlog
from histostore.settings import Settings
from histostore.storage.damage import Damage, describe
from histostore.storage.writer import Writer

log = logging.getLogger("histostore")

_ROWS_PER_ROUND_TRIP = 2500
_RELEASE_REPORT_SECONDS = 60
_DAMAGE_LINES = 20
# A command that timed out may still be on its way, and only the guard stops it.
_STRAGGLER_SECONDS = 300

# A forked child inherits this: its parent's release is not new, even after a long outage.
_reported_releases: set[tuple[str, str, str]] = set()


class Courier:
    """Used by one thread only."""

    def __init__(self, settings: Settings) -> None:
        self.backlog = Backlog()
        self.round_trips = 0
        self._settings = settings
        self._writer = Writer(settings)
        self._started_at = time.time()
        self._release_due = -math.inf
        self._last_failure = -math.inf
        self._trouble_since: float | None = None
        self._dropped_runs = 0
        self._holds_guards = False
        self._damage_logged: set[str] = set()

    def deliver(self) -> bool:
        """Send everything. False means that some of it must wait for the next try."""
        try:
            while self._writer.unconfirmed or self.backlog:
                if not self._writer.unconfirmed:
                    self._writer.seal(*self.backlog.take(_ROWS_PER_ROUND_TRIP))
                self._holds_guards = True
                self._writer.send(self._log_damage)
                self.round_trips += 1
                if not self.backlog:
                    self._end_trouble()
            self._report_release()
        except Exception as error:
            self._begin_trouble(error)
            self._dropped_runs += self.backlog.trim(self._writer.unconfirmed)
            return False
        return True

    def _report_release(self) -> None:
        label = self._settings.release
        if label is None or time.monotonic() < self._release_due:
            return
        release = (self._settings.address, self._settings.namespace, label)
        is_first = release not in _reported_releases
        self._writer.report_release(label, self._started_at, may_mark=is_first)
        _reported_releases.add(release)
        self._release_due = time.monotonic() + _RELEASE_REPORT_SECONDS
        self._end_trouble()

    def _begin_trouble(self, error: Exception) -> None:
        self._last_failure = time.monotonic()
        if self._trouble_since is None:
            self._trouble_since = self._last_failure
            log.warning(
                "histostore cannot write. %s Jobs go on; their figures wait in memory "
                "(up to %s rows, oldest dropped first).",
                error if isinstance(error, StoreError) else f"{error!r}.",
                f"{LIMIT_ROWS:,}",
            )

    def _end_trouble(self) -> None:
        if self._trouble_since is not None:
            log.warning(
                "histostore writes again after %.0f s; %s runs were dropped.",
                time.monotonic() - self._trouble_since,
                f"{self._dropped_runs:,}" if self._dropped_runs else "no",
            )
            self._trouble_since, self._dropped_runs = None, 0

    def _log_damage(self, damages: list[Damage]) -> None:
        for sentence in describe(damages):
            if sentence not in self._damage_logged and len(self._damage_logged) < _DAMAGE_LINES:
                self._damage_logged.add(sentence)
                log.warning("histostore met a damaged key. %s", sentence)

    def count_undelivered_runs(self) -> int:
        return self.backlog.count_runs(self._writer.unconfirmed) + self._dropped_runs

    def remove_guards(self) -> None:
        if self._holds_guards and time.monotonic() - self._last_failure > _STRAGGLER_SECONDS:
            self._holds_guards = False
            try:
                self._writer.remove_guards()
            except StoreError as error:
                log.debug("histostore leaves its guard keys to expire. %s", error)

    def close(self) -> None:
        self._writer.close()
