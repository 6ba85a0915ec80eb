"""Takes the backlog to Redis, or to the host's files, and logs when writing stops working."""

import logging
import math
import threading
import time
from collections.abc import Callable

from histostore.errors import StoreError
from histostore.journal.backlog import LIMIT_ROWS, Backlog
from histostore.journal.buffer import Buffer
from histostore.journal.handover import Handover
from histostore.settings import Settings
from histostore.storage.connection import Command, Dated
from histostore.storage.schema.damage import Damage, describe
from histostore.storage.write.writer import Writer

log = logging.getLogger("histostore")

_ROWS_SEALED_AT_ONCE = 2500
_DAMAGE_LINES = 20
# A command that timed out may still be on its way, and only the guard stops it.
_DELAYED_COMMAND_SECONDS = 300


class Delivery:
    """The sender thread calls ``deliver``. An exit hook may call the rest while that is blocked."""

    def __init__(self, settings: Settings, buffer: Buffer, handover: Handover) -> None:
        self.writer = Writer(settings, self._log_damage)
        self.trouble_since: float | None = None
        # Held for every change to the backlog, and never while waiting for Redis.
        self.lock = threading.RLock()
        self._settings = settings
        self._buffer = buffer
        self._handover = handover
        self._backlog = Backlog()
        self._last_failure = -math.inf
        self._dropped_runs = 0
        self._damage_logged: set[str] = set()

    def deliver(
        self,
        commands: list[Command | Dated],
        may_adopt: Callable[[], bool],
        *,
        into_rows: bool = False,
    ) -> bool:
        """Send everything, with the commands. False means that some must wait for the next try.

        With ``into_rows``, reaching the inbox is not enough: it is folded too.
        """
        has_adopted = False
        try:
            with self.lock:
                self._empty_buffer()
            if self.trouble_since is not None:
                # Until Redis works again, other processes' batches are safer in their files.
                if not self._send_backlog(commands, into_rows=True):
                    return False
                commands = []
            with self.lock:
                has_adopted = may_adopt() and self._adopt()
            return self._send_backlog(commands, into_rows=into_rows)
        except Exception as error:
            # The primary or the slot's owner may be another server by the next try.
            self.writer.close()
            self._begin_trouble(error)
            with self.lock:
                self._dropped_runs += self._backlog.trim()
                if has_adopted:
                    self.hand_over()
            return False

    def _send_backlog(self, commands: list[Command | Dated], *, into_rows: bool) -> bool:
        writer = self.writer
        with self.lock:
            if not (self._backlog or commands or writer.has_unfolded):
                return True
        while self._send_some(commands, is_urgent=into_rows):
            commands = []
            writer.catch_up()  # or a long backlog could fill the inbox
        if not into_rows:
            writer.fold_if_due()
        elif not writer.catch_up():
            return False
        with self.lock:
            self._end_trouble()
        return True

    def _send_some(self, commands: list[Command | Dated], *, is_urgent: bool) -> bool:
        """Send the next few batches. Return whether more is left."""
        with self.lock:
            backlog = self._backlog
            self._dropped_runs += backlog.trim(math.inf)
            if not backlog.calls:
                backlog.calls = self.writer.seal(*backlog.take(_ROWS_SEALED_AT_ONCE))
            calls, clean_up = list(backlog.calls), list(backlog.commands)
        self.writer.send(calls, [*commands, *clean_up], is_urgent=is_urgent)
        with self.lock:
            backlog.calls = [call for call in backlog.calls if not call.is_confirmed]
            for _ in clean_up:
                backlog.commands.popleft()
            return bool(self._backlog)

    def add_clean_up(self, commands: list[Command]) -> None:
        with self.lock:
            self._backlog.commands += commands

    def free_guards(self) -> None:
        """Have the next delivery remove the guard, if no batch can still arrive twice."""
        with self.lock:
            is_settled = time.monotonic() - self._last_failure > _DELAYED_COMMAND_SECONDS
            if is_settled and not self._backlog.calls:
                self.add_clean_up(self.writer.retire())

    def hand_over(self) -> int | None:
        """Leave all that is unsent on the host. Return its runs, or None if that is impossible."""
        with self.lock:
            self._empty_buffer()
            self.free_guards()
            if not self._backlog:
                return 0
            if self._handover.is_full():
                self._adopt()
            self._dropped_runs += self._backlog.trim()
            try:
                self._handover.leave(self._backlog.dump())
            except OSError:
                return None
            # Another process now sends the numbered batches, so their guards must stay.
            self.writer.retire()
            runs, self._backlog = self._backlog.count_runs(), Backlog()
            return runs

    def count_undelivered_runs(self) -> int:
        with self.lock:
            self._empty_buffer()
            return self._backlog.count_runs() + self._dropped_runs

    def _empty_buffer(self) -> None:
        for item in self._buffer.take():
            self._backlog.add(item)

    def _adopt(self) -> bool:
        has_adopted = False
        for data, age_seconds in self._handover.take():
            is_expired = age_seconds > self._settings.trend_retention
            try:
                self._dropped_runs += self._backlog.load(data, is_expired=is_expired)
                has_adopted = True
            except (LookupError, TypeError, ValueError) as error:
                log.warning("histostore lost the runs in a damaged file of batches: %r", error)
        return has_adopted

    def _begin_trouble(self, error: Exception) -> None:
        self._last_failure = time.monotonic()
        if self.trouble_since is None:
            self.trouble_since = self._last_failure
            log.warning(
                "histostore cannot write. %s Jobs go on; their figures wait "
                "(up to %s rows, oldest dropped first).",
                error if isinstance(error, StoreError) else f"{error!r}.",
                f"{LIMIT_ROWS:,}",
            )

    def _end_trouble(self) -> None:
        if self.trouble_since is not None:
            log.warning(
                "histostore writes again after %.0f s; %s runs were dropped.",
                time.monotonic() - self.trouble_since,
                f"{self._dropped_runs:,}" if self._dropped_runs else "no",
            )
        elif self._dropped_runs:
            log.warning("histostore dropped %s runs that waited too long.", self._dropped_runs)
        self.trouble_since, self._dropped_runs = None, 0

    def _log_damage(self, damages: list[Damage]) -> None:
        for sentence in describe(damages):
            if sentence not in self._damage_logged and len(self._damage_logged) < _DAMAGE_LINES:
                self._damage_logged.add(sentence)
                log.warning("histostore: %s", sentence)
