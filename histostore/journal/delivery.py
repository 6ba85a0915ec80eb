"""Takes a journal's runs to Redis, and logs when writing stops working."""

import logging
import math
import threading
import time
from collections.abc import Callable

from histostore.errors import StoreError
from histostore.journal import layout
from histostore.journal.collector import Collector
from histostore.journal.journal import Journal
from histostore.journal.unsent import LIMIT_ROWS, Unsent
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
    """The sender thread calls ``deliver``. An exit hook may call the rest while that is blocked.

    A batch is in the journal, with its number, before it is sent. So whoever sends it again after
    a kill sends the same batch, and Redis takes it once.
    """

    def __init__(self, settings: Settings, journal: Journal, collector: Collector) -> None:
        self.writer = Writer(settings, self._log_damage)
        self.trouble_since: float | None = None
        # Held for every change to the unsent rows, and never while waiting for Redis.
        self.lock = threading.RLock()
        self._settings = settings
        self._journal = journal
        self._collector = collector
        self._unsent = Unsent()
        self._is_saved = self._is_file_current = True
        self._folding: Writer | None = None
        self._last_failure = -math.inf
        self._dropped_runs = 0
        self._damage_logged: set[str] = set()

    def collect(self, *, is_thorough: bool) -> bool:
        """Add dead processes' journals to what is unsent. False if another collector was busy."""
        if not self._collector.has_work(is_thorough=is_thorough):
            return True
        cells = self._journal.file.cells
        with self.lock:
            cells[layout.IS_ADOPTING] = 1
            is_complete = self._collector.collect(self._unsent, self._save)
            cells[layout.IS_ADOPTING] = 0
        return is_complete

    def deliver(self, commands: list[Command | Dated], *, into_rows: bool = False) -> bool:
        """Send everything, with the commands. False means that some must wait for the next try.

        With ``into_rows``, reaching the inbox is not enough: it is folded too.
        """
        writer = self.writer
        try:
            self.take_runs()
            return self._send_unsent(writer, commands, into_rows or bool(self.trouble_since))
        except Exception as error:
            # The primary or the slot's owner may be another server by the next try.
            writer.close()
            self._begin_trouble(error)
            with self.lock:
                self._dropped_runs += self._unsent.trim()
                if not self._is_file_current:
                    self._save()
            return False

    def _send_unsent(
        self, writer: Writer, commands: list[Command | Dated], into_rows: bool
    ) -> bool:
        with self.lock:
            if not (self._unsent or commands or writer.has_unfolded):
                return True
        while self._send_some(writer, commands, is_urgent=into_rows):
            commands = []
            self._fold(writer, writer.catch_up)  # or what an outage left could fill the inbox
            if writer is not self.writer:
                return False
        is_folded = self._fold(writer, writer.catch_up if into_rows else writer.fold_if_due)
        if is_folded is False or writer is not self.writer:
            return False
        with self.lock:
            self._end_trouble()
        return True

    def _send_some(
        self, writer: Writer, commands: list[Command | Dated], *, is_urgent: bool
    ) -> bool:
        """Send the next few batches. Return whether more is left."""
        writer.connect()  # first, since only a batch that has a number can get too old to send
        with self.lock:
            unsent = self._unsent
            self._dropped_runs += unsent.trim(math.inf)
            if not unsent.calls:
                unsent.calls = writer.seal(*unsent.take(_ROWS_SEALED_AT_ONCE))
                if unsent.calls:
                    self._save()
            calls, clean_up = list(unsent.calls), list(unsent.commands)
        writer.send(calls, [*commands, *clean_up], is_urgent=is_urgent)
        with self.lock:
            unsent.calls = [call for call in unsent.calls if not call.is_confirmed]
            for _ in clean_up:
                unsent.commands.popleft()
            if calls or clean_up:
                self._save()
            return bool(unsent)

    def _fold(self, writer: Writer, fold: Callable[[], bool | None]) -> bool | None:
        self._folding = writer
        try:
            return fold()
        finally:
            with self.lock:
                self._folding = None if self._folding is writer else self._folding

    def leave_fold_behind(self) -> bool:
        """Go on with a new writer if the present one is folding, which can take many seconds."""
        with self.lock:
            is_folding = self._folding is self.writer
            if is_folding:
                self.writer = Writer(self._settings, self._log_damage)
            return is_folding

    def add_clean_up(self, commands: list[Command]) -> None:
        with self.lock:
            self._unsent.commands += commands

    def free_guards(self) -> None:
        """Have the next delivery remove the guard, if no batch can still arrive twice."""
        with self.lock:
            is_settled = time.monotonic() - self._last_failure > _DELAYED_COMMAND_SECONDS
            if is_settled and not self._unsent.calls:
                self.add_clean_up(self.writer.retire())

    def save_the_rest(self) -> tuple[int | None, bool]:
        """Return the runs that are unsent, or None if nothing is; and whether the file has them."""
        with self.lock:
            self.take_runs()
            self._dropped_runs += self._unsent.trim()
            self._save()
            runs = self._unsent.count_runs() + (0 if self._is_saved else self._dropped_runs)
            return runs if self._unsent else None, self._is_saved

    def take_runs(self) -> None:
        with self.lock:
            if items := self._journal.take():
                self._unsent.add_all(items)
                self._is_file_current = False

    def _save(self, adopted: list[str] | None = None) -> None:
        unsent, has_file = self._unsent, self._journal.file.path is not None
        data = unsent.dump() if unsent and has_file else b""
        self._is_saved = self._journal.save(data, unsent.count_runs, adopted or [])
        self._is_file_current = self._is_saved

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
