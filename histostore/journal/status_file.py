"""A worker's status file: a small mapped file that says what is running, and survives SIGKILL."""

from __future__ import annotations

import itertools
import json
import logging
import mmap
import os
import time
from array import array
from collections.abc import Callable
from contextlib import suppress

from histostore.journal import files, status_reader
from histostore.journal import status_layout as layout
from histostore.journal.processes import ancestors, peak_kib, resident_kib
from histostore.reasons import EXIT_REASONS

_MAX_NAMES = 2000
_OTHER = "(other)"

_log = logging.getLogger("histostore")


class StatusFile:
    """This process's file. ``begin`` and ``end`` take no lock and make no system call."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._numbers: dict[str, dict[str, int]] = {}
        self._next_number = itertools.count(1)
        self._free_entries: list[int] = []
        self._new_entries = iter(range(layout.FIRST_ENTRY, layout.CELL_COUNT))
        self._is_full = self._has_details = False
        # Set by a reporter that lives in this very process, and so cannot wait for its death.
        self.on_exit_reason: Callable[[str], None] | None = None

        cells = array("I", bytes(layout.MAPPED_BYTES))
        cells[layout.PID] = os.getpid()
        cells[layout.PARENT_PID], cells[layout.GRANDPARENT_PID] = ancestors()
        cells[layout.MEMORY_KIB] = cells[layout.START_KIB] = resident_kib()
        pids = f"{cells[layout.PID]}-of-{cells[layout.PARENT_PID]}-"
        prefix = files.pid_prefix() + layout.FILE_KIND + pids
        self._descriptor, self._path = files.create_locked(folder, prefix)
        try:
            # Written out rather than left sparse: on a full disk a store into a hole is SIGBUS.
            os.write(self._descriptor, cells.tobytes() + b"\n")
            self._map = mmap.mmap(self._descriptor, layout.MAPPED_BYTES)
        except (OSError, ValueError):
            files.release(self._descriptor, self._path)
            raise
        self._cells = memoryview(self._map).cast("I")

    @classmethod
    def open(cls, folder: str) -> StatusFile | None:
        """Return a new file, or None, with a warning, if there can be none."""
        try:
            return cls(folder)
        except (OSError, ValueError) as error:
            _warn_unwritable(error)
            return None

    def begin(self, job_class: str, queue: str, job_id: str | None = None) -> int:
        """Say that a job has started. Returns the entry to pass to ``end``."""
        try:
            number = self._numbers[queue][job_class]
        except KeyError:
            number = self._add_name(job_class, queue)
        try:
            entry = self._free_entries.pop()
        except IndexError:
            entry = next(self._new_entries, layout.SPARE_ENTRY)
        if job_id is not None or self._has_details:
            self._write_details(entry - layout.FIRST_ENTRY, number, job_id or "")
        self._cells[entry] = self._cells[layout.LAST_JOB] = number
        return entry

    def write_worker_id(self, worker_id: int) -> None:
        self._cells[layout.WORKER_ID], self._cells[layout.WORKER_ID + 1] = divmod(worker_id, 2**32)

    def write_snapshot(self, data: bytes) -> None:
        data = layout.SNAPSHOT_LENGTH.pack(len(data)) + data
        self._cells.cast("B")[layout.SNAPSHOT : layout.SNAPSHOT + len(data)] = data

    def ignore(self, entry: int) -> None:
        self._cells[entry] |= layout.IGNORED

    def end(self, entry: int) -> None:
        """Say that the job has ended. Call it once, before the run is recorded."""
        self._cells[entry] = 0
        if entry != layout.SPARE_ENTRY:
            self._free_entries.append(entry)

    def keep_for(self, seconds: float, memory_bytes: float) -> None:
        """Have the file kept for a while if this process dies, for a reporter yet to start."""
        self._cells[layout.KEEP_UNTIL] = int(time.time() + seconds)
        self._cells[layout.MEMORY_KIB] = int(memory_bytes) // 1024

    def write_largest_growth(self, job_class: str, queue: str, size_bytes: int) -> None:
        self._cells[layout.LEAKER] = self._numbers.get(queue, {}).get(job_class, 0)
        self._cells[layout.LEAK_KIB] = size_bytes // 1024

    def write_last_peak(self, at_start_bytes: int | None, limit_bytes: int | None) -> None:
        """Say how high the last job took the memory, and from where, if that is known."""
        peak = self._cells[layout.MEMORY_KIB] = peak_kib()
        before_kib = at_start_bytes // 1024 if at_start_bytes else resident_kib()
        self._cells[layout.LAST_RISE_KIB] = max(peak - before_kib, 0)
        if limit_bytes and (at_start_bytes or 0) > limit_bytes:
            self._cells[layout.LAST_JOB] = 0  # the limit was passed before it began

    def read(self) -> status_reader.Status:
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        return status_reader.decode(self._path, True, time.time(), data)

    def write_exit_reason(self, reason: str) -> None:
        # The first reason stands: a SIGTERM handler must not hide why the worker asked to go.
        if self._cells[layout.REASON]:
            return
        if reason != "memory":
            self._cells[layout.MEMORY_KIB] = resident_kib()
        self._cells[layout.REASON] = EXIT_REASONS.index(reason) + 1
        if self.on_exit_reason is not None and not self._is_watched():
            self.on_exit_reason(reason)

    def close(self) -> None:
        """Mark an orderly exit. The file goes at once, unless a reporter is there to collect it."""
        # Entries stay in use: a worker may announce its exit and then be killed while it drains.
        self._cells[layout.CLOSED] = 1
        if not self._is_watched():
            files.remove(self._path)

    def detach(self) -> None:
        """In a forked child, leave the file to the parent. Jobs in flight write to a copy."""
        descriptor, self._descriptor = self._descriptor, -1
        self._cells = memoryview(bytearray(self._cells)).cast("I")
        # If another thread was inside a store, the mapping stays.
        with suppress(BufferError):
            self._map.close()
        with suppress(OSError):
            os.close(descriptor)

    def _write_details(self, position: int, number: int, job_id: str) -> None:
        self._has_details = True
        if 0 <= position < layout.DETAIL_COUNT:
            offset = layout.CELLS_END + position * layout.DETAIL.size
            details = number, time.perf_counter(), job_id.encode(errors="replace")
            layout.DETAIL.pack_into(self._cells, offset, *details)

    def _add_name(self, job_class: str, queue: str) -> int:
        if self._is_full:
            return self._numbers.get(_OTHER, {}).get(_OTHER, 0)
        number = next(self._next_number)
        if number > _MAX_NAMES:
            self._is_full = True
            job_class = queue = _OTHER
        try:
            if self._descriptor >= 0:
                os.write(self._descriptor, json.dumps([number, job_class, queue]).encode() + b"\n")
        except OSError as error:
            self._is_full = True
            _warn_unwritable(error)
        self._numbers.setdefault(queue, {})[job_class] = number
        return number

    def _is_watched(self) -> bool:
        pids = self._cells[layout.PARENT_PID], self._cells[layout.GRANDPARENT_PID]
        return status_reader.is_watched(self._folder, *pids)


def _warn_unwritable(error: Exception) -> None:
    _log.warning(
        "histostore cannot write this worker's status file (%s), so its running jobs and the "
        "cause of a restart may be missing; set TMPDIR to a writable directory",
        error,
    )
