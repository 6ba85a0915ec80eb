"""Reads other processes' status files, and removes those that nobody will read."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from histostore.host import files
from histostore.host import status_layout as layout
from histostore.reasons import EXIT_REASONS

_UNFINISHED_FILE_SECONDS = 60


class Job(NamedTuple):
    """A job that was running. ``started`` is by the machine's monotonic clock."""

    job_class: str
    queue: str
    is_ignored: bool = False
    started: float | None = None
    job_id: str | None = None


@dataclass(frozen=True)
class Status:
    """What a status file held when it was read."""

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
    jobs: tuple[Job, ...]
    worker_id: int
    snapshot: bytes


def watch(folder: str, supervisor_pid: int) -> tuple[int, str] | None:
    """Ask the supervisor's workers to leave their files. None means that another process has."""
    return files.claim(_marker_path(folder, supervisor_pid))


def is_watched(folder: str, *supervisor_pids: int) -> bool:
    """Tell whether some process collects the files of the workers of any of these."""
    return any(files.is_claimed(_marker_path(folder, pid)) for pid in supervisor_pids)


def _marker_path(folder: str, supervisor_pid: int) -> str:
    return os.path.join(folder, f"{files.pid_prefix()}reporter-{supervisor_pid}")


def read_all(folder: str) -> list[Status]:
    """Read the files of all other processes that this user may read, oldest first.

    Those of living processes come without their jobs, which are most of the file.
    """
    return _read(files.paths(folder, files.pid_prefix() + layout.FILE_KIND), living_jobs=False)


def read_children(folder: str, parent_pid: int) -> list[Status]:
    """Read the files of one process's children, whole."""
    paths = files.paths(folder, files.pid_prefix() + layout.FILE_KIND)
    own = [path for path in paths if f"-of-{parent_pid}-" in os.path.basename(path)]
    return _read(own, living_jobs=True)


def _read(paths: list[str], *, living_jobs: bool) -> list[Status]:
    statuses = []
    for path in paths:
        if not files.is_own(path):
            with suppress(OSError), files.probe(path) as (descriptor, is_alive):
                file = os.fstat(descriptor)
                if file.st_size >= layout.CELLS_END:
                    header_bytes = layout.FIRST_ENTRY * layout.CELL_BYTES
                    size = header_bytes if is_alive and not living_jobs else file.st_size
                    data = os.read(descriptor, size)
                    statuses.append(_decode(path, is_alive, file.st_mtime, data))
                elif not is_alive and file.st_mtime < time.time() - _UNFINISHED_FILE_SECONDS:
                    files.remove(path)
    return sorted(statuses, key=lambda status: status.written_at)


def _decode(path: str, is_alive: bool, written_at: float, data: bytes) -> Status:
    cells = memoryview(data)[: layout.CELLS_END].cast("I")
    return Status(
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
        worker_id=cells[layout.WORKER_ID] << 32 | cells[layout.WORKER_ID + 1],
        snapshot=_snapshot(data),
        jobs=_decode_jobs(data, has_details="-of-" in os.path.basename(path)),
    )


def _snapshot(data: bytes) -> bytes:
    if len(data) < layout.MAPPED_BYTES:
        return b""
    [length] = layout.SNAPSHOT_LENGTH.unpack_from(data, layout.SNAPSHOT)
    start = layout.SNAPSHOT + layout.SNAPSHOT_LENGTH.size
    return data[start : start + length]


def _decode_jobs(data: bytes, *, has_details: bool) -> tuple[Job, ...]:
    """Workers of the first release write no details, nor their parent's pid in the file's name."""
    used = data[layout.FIRST_ENTRY * layout.CELL_BYTES : layout.CELLS_END].rstrip(b"\0")
    entries = memoryview(used + bytes(-len(used) % layout.CELL_BYTES)).cast("I")
    names_offset = layout.MAPPED_BYTES if has_details else layout.CELLS_END
    jobs = []
    for position, entry in enumerate(entries):
        number = entry & ~layout.IGNORED
        start = data.find(b"\n[%d, " % number, names_offset) + 1
        if not has_details and data.startswith(b"[%d, " % number, names_offset):
            start = names_offset
        if not number or not start:
            continue
        with suppress(ValueError):  # the worker died in the middle of a write
            _, job_class, queue = json.loads(data[start : data.index(b"\n", start)])
            job = Job(job_class, queue, is_ignored=entry != number)
            if has_details and position < layout.DETAIL_COUNT:
                offset = layout.CELLS_END + position * layout.DETAIL.size
                detailed, started, job_id = layout.DETAIL.unpack_from(data, offset)
                if detailed == number:
                    job = job._replace(
                        started=started, job_id=job_id.decode(errors="ignore") or None
                    )
            jobs.append(job)
    return tuple(jobs)


def sweep(folder: str) -> None:
    """Remove the files that their owners have left and no reporter is going to read."""
    files.remove_dead_markers(folder, files.pid_prefix() + "reporter-")
    for status in read_all(folder):
        is_wanted = not status.was_closed and (status.is_alive or status.keep_until > time.time())
        if not is_wanted and not is_watched(folder, status.parent_pid, status.grandparent_pid):
            files.remove(status.path)
