"""Restarts of a worker that is its own reporter, and so cannot see its own death."""

from __future__ import annotations

import os
import zlib

from histostore.fleet.books import Books
from histostore.fleet.deaths import REPLACEMENT_SECONDS, Worker
from histostore.recording import slot_files
from histostore.recording.slot import open_slot, starter_pid
from histostore.storage.fleet_tables import CRASHED, SHUTDOWN


class Succession:
    """Leaves a tagged slot behind, and records the dead that left one with the same tag."""

    def __init__(self, books: Books, identity: tuple[str, ...], sample_interval: float) -> None:
        self._books = books
        self._tag = zlib.crc32(repr(identity).encode()) or 1
        self._keep_seconds = REPLACEMENT_SECONDS + sample_interval
        self._slot = open_slot()
        if self._slot is not None:
            self._slot.on_exit_reason = self._record_own_exit
        self._memory_bytes = 0

    def record_predecessors(self) -> None:
        """Record as crashed the workers of the same name and parent that this one replaces."""
        parent_pid = starter_pid()
        for slot in slot_files.read_slots(slot_files.directory()):
            is_sibling = slot.tag == self._tag and slot.parent_pid == parent_pid
            if is_sibling and not slot.is_alive and slot_files.remove(slot.path):
                self._books.add_lost_jobs(slot)
                if not slot.was_closed and slot.reason is None:
                    self._books.add_restart(Worker(slot.pid, slot=slot), CRASHED)

    def renew(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        if self._slot is not None:
            self._slot.leave_for_replacement(self._tag, self._keep_seconds, memory_bytes)

    def close(self) -> None:
        if self._slot is not None:
            self._slot.on_exit_reason = None
            self._slot.leave_for_replacement(0, 0, self._memory_bytes)

    def _record_own_exit(self, reason: str) -> None:
        if reason != SHUTDOWN:
            self._books.add_restart(Worker(os.getpid(), sampled_bytes=self._memory_bytes), reason)
