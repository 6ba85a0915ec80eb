"""A worker's slot: a small mapped file that says what is running, and outlives a ``kill -9``."""

from __future__ import annotations

import itertools
import json
import logging
import mmap
import os
import sys
import time
from array import array
from collections.abc import Callable
from contextlib import suppress

from histostore.recording import slot_layout as layout
from histostore.storage.fleet_tables import EXIT_REASONS

_MAX_NAMES = 2000
_OTHER = "(other)"

_log = logging.getLogger("histostore")


class Slot:
    """This process's slot. ``begin`` and ``end`` take no lock and make no system call."""

    def __init__(self) -> None:
        # Imported here because it needs fcntl, and workers without insights need neither.
        from histostore.recording import slot_files

        self._files = slot_files
        self._folder = slot_files.directory()
        self._numbers: dict[str, dict[str, int]] = {}
        self._next_number = itertools.count(1)
        self._free_lanes: list[int] = []
        self._new_lanes = iter(range(layout.FIRST_LANE, layout.CELL_COUNT))
        self._is_full = False
        # Set by a reporter that lives in this very process, and so cannot wait for its death.
        self.on_exit_reason: Callable[[str], None] | None = None

        slot_files.sweep(self._folder)
        cells = array("I", bytes(layout.MAPPED_BYTES))
        cells[layout.PID] = os.getpid()
        cells[layout.PARENT_PID], cells[layout.GRANDPARENT_PID] = _ancestors()
        cells[layout.MEMORY_KIB] = resident_kib()
        self._descriptor, self._path = slot_files.create_slot(self._folder)
        try:
            # Written out rather than left sparse: on a full disk a store into a hole is SIGBUS.
            os.write(self._descriptor, cells.tobytes())
            self._map = mmap.mmap(self._descriptor, layout.MAPPED_BYTES)
        except (OSError, ValueError):
            slot_files.release(self._descriptor, self._path)
            raise
        self._cells = memoryview(self._map).cast("I")

    def begin(self, job_class: str, queue: str) -> int:
        """Note that a job has started. Returns the lane to pass to ``end``."""
        try:
            number = self._numbers[queue][job_class]
        except KeyError:
            number = self._add_name(job_class, queue)
        try:
            lane = self._free_lanes.pop()
        except IndexError:
            lane = next(self._new_lanes, layout.SPARE_LANE)
        self._cells[lane] = number
        return lane

    def end(self, lane: int) -> None:
        """Note that the job has ended. Call it once, before the run is recorded."""
        self._cells[lane] = 0
        if lane != layout.SPARE_LANE:
            self._free_lanes.append(lane)

    def leave_for_replacement(self, tag: int, seconds: float, memory_bytes: float) -> None:
        """Have the file kept for a while if this process dies, for a successor with this tag."""
        self._cells[layout.TAG] = tag
        self._cells[layout.KEEP_UNTIL] = int(time.time() + seconds)
        self._cells[layout.MEMORY_KIB] = int(memory_bytes) // 1024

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
            _warn_unnamed(error)
        self._numbers.setdefault(queue, {})[job_class] = number
        return number

    def _is_watched(self) -> bool:
        ancestors = self._cells[layout.PARENT_PID], self._cells[layout.GRANDPARENT_PID]
        return self._files.is_watched(self._folder, *ancestors)

    def _write_reason(self, reason: str) -> None:
        # The first word stands: a SIGTERM handler must not hide why the worker asked to go.
        if self._cells[layout.REASON]:
            return
        self._cells[layout.MEMORY_KIB] = resident_kib()
        self._cells[layout.REASON] = EXIT_REASONS.index(reason) + 1
        if self.on_exit_reason is not None and not self._is_watched():
            self.on_exit_reason(reason)

    def _close(self) -> None:
        # The lanes stay live: a worker may say its last word and then be killed while it drains.
        self._cells[layout.CLOSED] = 1
        if not self._is_watched():
            self._files.remove(self._path)

    def _detach(self) -> int:
        """Let go of the file, so that jobs in flight write to private memory from now on."""
        descriptor, self._descriptor = self._descriptor, -1
        mapped, self._cells = self._cells, memoryview(bytearray(self._cells)).cast("I")
        del mapped
        # If another thread is inside a store, the mapping goes when that reference does.
        with suppress(BufferError):
            self._map.close()
        return descriptor


# Holds at most one entry. setdefault settles a race without a lock, which a signal handler that
# calls report_exit could find taken.
_current: dict[str, Slot | None] = {}


def open_slot() -> Slot | None:
    """Return this process's slot, created on first use, or None if there can be none."""
    if "slot" not in _current:
        try:
            slot = Slot()
        except (ImportError, OSError, ValueError) as error:
            slot = None
            _warn_unnamed(error)
        if _current.setdefault("slot", slot) is not slot and slot is not None:
            slot._files.release(slot._detach(), slot._path)
    return _current.get("slot")


def write_exit_reason(reason: str) -> None:
    """Leave one of ``EXIT_REASONS`` for the reporter. Safe in a signal handler."""
    slot = _current.get("slot")
    if slot is None and _has_reporter():
        slot = open_slot()
    if slot is not None:
        slot._write_reason(reason)


def close_slot() -> None:
    """Mark an orderly exit. The file goes at once, unless a reporter is there to collect it."""
    slot = _current.get("slot")
    if slot is not None:
        slot._close()


def _has_reporter() -> bool:
    try:
        from histostore.recording import slot_files

        return slot_files.is_watched(slot_files.directory(), *_ancestors())
    except (ImportError, OSError):
        return False


def _warn_unnamed(error: Exception) -> None:
    _log.warning(
        "cannot write this worker's slot file (%s), so a restart may not name its job or reason; "
        "set TMPDIR to a writable directory",
        error,
    )


def _ancestors() -> tuple[int, int]:
    """Return the parent's pid and, since a shell may stand in between, the grandparent's."""
    parent_pid = starter_pid()
    return parent_pid, _parent_of(parent_pid)


def starter_pid() -> int:
    """Return the parent's pid or, if that is multiprocessing's fork server, its owner's."""
    parent_pid = os.getppid()
    package = sys.modules.get("multiprocessing")
    starter = package.parent_process() if package else None
    if starter is not None and starter.pid == _parent_of(parent_pid):
        # A plain fork inherits `parent_process`, which then names its grandparent too.
        with suppress(OSError), open(f"/proc/{parent_pid}/cmdline", "rb") as command:
            if b"multiprocessing.forkserver" in command.read():
                return int(starter.pid)
    return parent_pid


def _parent_of(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return int(status.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


def resident_kib() -> int:
    try:
        with open("/proc/self/statm", "rb") as pages:
            return int(pages.read().split()[1]) * mmap.PAGESIZE // 1024
    except OSError:
        return 0


def _forget_parents_slot() -> None:
    slot = _current.pop("slot", None)
    if slot is not None:
        with suppress(OSError):
            os.close(slot._detach())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_slot)
