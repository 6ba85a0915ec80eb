"""Restarts of a worker that is its own reporter, and so cannot see its own death."""

from __future__ import annotations

import os
import zlib

from histostore.fleet.deaths import REPLACEMENT_SECONDS, Worker
from histostore.fleet.writer import FleetWriter
from histostore.host import files, status_reader
from histostore.host.processes import starter_pid
from histostore.reasons import CRASHED
from histostore.worker.runtime import runtime


class PreviousWorkerCheck:
    """Tags this process's status file, and records the dead that left one with the same tag."""

    def __init__(self, writer: FleetWriter, identity: tuple[str, ...]) -> None:
        self._writer = writer
        self._tag = zlib.crc32(repr(identity).encode()) or 1
        self._keep_seconds = REPLACEMENT_SECONDS + runtime().settings.sample_interval
        self._status_file = runtime().open_status_file()
        if self._status_file is not None:
            self._status_file.on_exit_reason = self._record_own_exit
        self._memory_bytes = 0

    def record_predecessors(self) -> None:
        """Record as crashed the workers of the same name and parent that this one replaces."""
        parent_pid = starter_pid()
        for status in status_reader.read_all(runtime().folder):
            is_sibling = status.tag == self._tag and status.parent_pid == parent_pid
            if is_sibling and not status.is_alive and files.remove(status.path):
                self._writer.add_lost_jobs(status)
                if not status.was_closed and status.reason is None:
                    self._writer.add_restart(Worker(status.pid, status=status), CRASHED)

    def renew(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        if self._status_file is not None:
            self._status_file.leave_for_replacement(self._tag, self._keep_seconds, memory_bytes)

    def close(self) -> None:
        if self._status_file is not None:
            self._status_file.on_exit_reason = None
            self._status_file.leave_for_replacement(0, 0, self._memory_bytes)

    def _record_own_exit(self, reason: str) -> None:
        self._writer.add_restart(Worker(os.getpid(), sampled_bytes=self._memory_bytes), reason)
