"""The files through which workers and their reporter talk: where they lie, and who is alive.

A worker owns a slot file and a reporter a marker file. Each holds a POSIX lock on its own, which
the kernel lifts however the process ends and which forked children do not inherit. So a file that
is not locked is a dead process's, whatever has become of its pid.
"""

from __future__ import annotations

import fcntl
import json
import os
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

from histostore.recording import slot_layout as layout
from histostore.storage.fleet_tables import EXIT_REASONS

_SHARED_MEMORY = "/dev/shm"
_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
_UNFINISHED_FILE_SECONDS = 60
_CLAIM_ATTEMPTS = 5

# A process cannot probe its own locks: closing any descriptor of the file would lift them.
_held_paths: set[str] = set()
os.register_at_fork(after_in_child=_held_paths.clear)


@dataclass(frozen=True)
class SlotContents:
    """What a slot file held when it was read."""

    path: str
    is_alive: bool
    written_at: float
    pid: int
    parent_pid: int
    grandparent_pid: int
    was_closed: bool
    reason: str | None
    memory_bytes: int | None
    tag: int
    keep_until: int
    jobs: tuple[tuple[str, str], ...]


def directory(environment: Mapping[str, str] = os.environ) -> str:
    """Return where a process with this environment keeps its files."""
    for candidate in (environment.get("TMPDIR"), _SHARED_MEMORY):
        if candidate and os.path.isdir(candidate) and os.access(candidate, os.W_OK | os.X_OK):
            return os.path.realpath(candidate)
    return os.path.realpath(tempfile.gettempdir())


@cache
def _prefix() -> str:
    # Containers can share a directory while the same pids mean different processes.
    try:
        pid_namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        pid_namespace = 0
    return f"histostore-{layout.VERSION}-{pid_namespace}-"


def _paths(folder: str, kind: str) -> list[str]:
    prefix = _prefix() + kind
    try:
        return [os.path.join(folder, n) for n in os.listdir(folder) if n.startswith(prefix)]
    except OSError:
        return []


def _marker_path(folder: str, supervisor_pid: int) -> str:
    return os.path.join(folder, f"{_prefix()}reporter-{supervisor_pid}")


def create_slot(folder: str) -> tuple[int, str]:
    """Create an empty, locked slot file that only this user can read."""
    descriptor, path = tempfile.mkstemp(prefix=f"{_prefix()}slot-{os.getpid()}-", dir=folder)
    _held_paths.add(path)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
    except OSError:
        release(descriptor, path)
        raise
    return descriptor, path


def claim_marker(folder: str, supervisor_pid: int) -> tuple[int, str] | None:
    """Announce a reporter for the supervisor, or return None if it has one already."""
    path = _marker_path(folder, supervisor_pid)
    if path in _held_paths:
        return None
    # A sweep may be probing or removing a dead reporter's marker at this very moment.
    for _ in range(_CLAIM_ATTEMPTS):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | _OPEN_FLAGS, 0o600)
        _held_paths.add(path)
        with suppress(BlockingIOError, PermissionError, FileNotFoundError):
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor, path
        release(descriptor, path, keep_file=True)
        time.sleep(0.01)
    return None


def release(descriptor: int, path: str, *, keep_file: bool = False) -> None:
    """Give up a file that this process holds."""
    if not keep_file:
        remove(path)
    _held_paths.discard(path)
    os.close(descriptor)


def remove(path: str) -> bool:
    """Remove a file. Of several processes that try, exactly one gets True."""
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


@contextmanager
def _probe(path: str) -> Iterator[tuple[int, bool]]:
    """Open another process's file, and tell whether that process is alive."""
    descriptor = os.open(path, os.O_RDONLY | _OPEN_FLAGS)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or os.geteuid() not in (0, status.st_uid):
            raise PermissionError(f"{path} belongs to another user")
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_alive = False
        except (BlockingIOError, PermissionError):
            is_alive = True
        yield descriptor, is_alive
    finally:
        os.close(descriptor)


def is_watched(folder: str, *supervisor_pids: int) -> bool:
    """Tell whether a reporter is running for any of these processes."""
    for path in (_marker_path(folder, pid) for pid in supervisor_pids):
        if path in _held_paths:
            return True
        try:
            with _probe(path) as (_, is_alive):
                if is_alive:
                    return True
        except PermissionError:
            return True  # a reporter that runs as root
        except OSError:
            continue
    return False


def read_slots(folder: str) -> list[SlotContents]:
    """Read the slots of all other processes that this user may read, oldest first."""
    slots = []
    for path in _paths(folder, "slot-"):
        if path not in _held_paths:
            with suppress(OSError), _probe(path) as (descriptor, is_alive):
                status = os.fstat(descriptor)
                if status.st_size >= layout.MAPPED_BYTES:
                    # Only a dead worker's jobs matter, and they are most of the file.
                    size = layout.FIRST_LANE * layout.CELL_BYTES if is_alive else status.st_size
                    data = os.read(descriptor, size)
                    slots.append(_decode(path, is_alive, status.st_mtime, data))
                elif not is_alive and status.st_mtime < time.time() - _UNFINISHED_FILE_SECONDS:
                    remove(path)
    return sorted(slots, key=lambda slot: slot.written_at)


def _decode(path: str, is_alive: bool, written_at: float, data: bytes) -> SlotContents:
    cells = memoryview(data)[: layout.MAPPED_BYTES].cast("I")
    names = {}
    for line in data[layout.MAPPED_BYTES :].splitlines():
        with suppress(ValueError, TypeError):  # the worker died in the middle of a write
            number, job_class, queue = json.loads(line)
            names[number] = (str(job_class), str(queue))
    return SlotContents(
        path=path,
        is_alive=is_alive,
        written_at=written_at,
        pid=cells[layout.PID],
        parent_pid=cells[layout.PARENT_PID],
        grandparent_pid=cells[layout.GRANDPARENT_PID],
        was_closed=bool(cells[layout.CLOSED]),
        reason=dict(enumerate(EXIT_REASONS, 1)).get(cells[layout.REASON]),
        memory_bytes=cells[layout.MEMORY_KIB] * 1024 or None,
        tag=cells[layout.TAG],
        keep_until=cells[layout.KEEP_UNTIL],
        jobs=tuple(names[number] for number in cells[layout.FIRST_LANE :] if number in names),
    )


def sweep(folder: str) -> None:
    """Remove the files that their owners have left and no reporter is going to read."""
    for path in _paths(folder, "reporter-"):
        if path not in _held_paths:
            with suppress(OSError), _probe(path) as (_, is_alive):
                if not is_alive:
                    remove(path)
    for slot in read_slots(folder):
        is_wanted = not slot.was_closed and (slot.is_alive or slot.keep_until > time.time())
        if not is_wanted and not is_watched(folder, slot.parent_pid, slot.grandparent_pid):
            remove(slot.path)
