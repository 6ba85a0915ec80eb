"""Reads other processes' status files, and removes those that nobody will read."""

from __future__ import annotations

import json
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from histostore.journal import files
from histostore.journal import status_layout as layout
from histostore.reasons import EXIT_REASONS

_UNFINISHED_FILE_SECONDS = 60
_ANY_NAMESPACE = re.compile(r"histostore-1-\d+-")
_OWNER_NAME = re.compile(_ANY_NAMESPACE.pattern + r"owner-(\d+)-(\d+)-")
# How long a killed supervisor's files wait for its successor.
_OWNER_SECONDS = 3600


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
    keep_until: int
    jobs: tuple[Job, ...]
    worker_id: int
    snapshot: bytes
    start_bytes: int
    leaker: str | None
    leak_bytes: int
    last_job_class: str | None
    last_rise_bytes: int

    @property
    def is_watched(self) -> bool:
        """Whether a living reporter, in whichever pid namespace, is going to collect the file."""
        start = _namespace_start(self.path)
        pids = self.parent_pid, self.grandparent_pid
        return any(files.is_claimed(f"{start}reporter-{pid}") for pid in pids)


class DeadOwner(NamedTuple):
    """The file that a reporter left by being killed. ``tag`` stands for its store and names."""

    path: str
    supervisor_pid: int
    tag: int

    def owns(self, status: Status) -> bool:
        pids = status.pid, status.parent_pid, status.grandparent_pid
        is_same_namespace = _namespace_start(self.path) == _namespace_start(status.path)
        return is_same_namespace and self.supervisor_pid in pids


def _namespace_start(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, "-".join(name.split("-")[:3]) + "-")


def own(folder: str, supervisor_pid: int, tag: int) -> tuple[int, str]:
    """Make the file by which a successor finds this reporter's workers. Touch it now and then."""
    return files.create_locked(folder, f"{files.pid_prefix()}owner-{supervisor_pid}-{tag}-")


def dead_owners(folder: str) -> list[DeadOwner]:
    owners = []
    for path in files.paths(folder, "histostore-"):
        name = _OWNER_NAME.match(os.path.basename(path))
        if name and not files.is_claimed(path):
            with suppress(OSError):
                if os.stat(path).st_mtime < time.time() - _OWNER_SECONDS:
                    files.remove(path)
                else:
                    owners.append(DeadOwner(path, int(name[1]), int(name[2])))
    return owners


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


def read_every_namespace(folder: str) -> list[Status]:
    """Like ``read_all``, with the files of other containers, whose pids mean nothing here."""
    return _read(_in_any_namespace(folder, layout.FILE_KIND), living_jobs=False)


def _in_any_namespace(folder: str, kind: str) -> list[str]:
    paths = files.paths(folder, "histostore-")
    return [
        path for path in paths if re.match(_ANY_NAMESPACE.pattern + kind, os.path.basename(path))
    ]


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
                    statuses.append(decode(path, is_alive, file.st_mtime, data))
                elif not is_alive and file.st_mtime < time.time() - _UNFINISHED_FILE_SECONDS:
                    files.remove(path)
    return sorted(statuses, key=lambda status: status.written_at)


def decode(path: str, is_alive: bool, written_at: float, data: bytes) -> Status:
    cells = memoryview(data)[: layout.CELLS_END].cast("I")
    has_details = "-of-" in os.path.basename(path)
    leaker, last_job = (_job(data, cells[n], has_details) for n in (layout.LEAKER, layout.LAST_JOB))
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
        keep_until=cells[layout.KEEP_UNTIL],
        worker_id=cells[layout.WORKER_ID] << 32 | cells[layout.WORKER_ID + 1],
        snapshot=_snapshot(data),
        jobs=_decode_jobs(data, has_details=has_details),
        start_bytes=cells[layout.START_KIB] * 1024,
        leaker=leaker.job_class if leaker else None,
        leak_bytes=cells[layout.LEAK_KIB] * 1024,
        last_job_class=last_job.job_class if last_job else None,
        last_rise_bytes=cells[layout.LAST_RISE_KIB] * 1024,
    )


def _job(data: bytes, entry: int, has_details: bool) -> Job | None:
    """Look up the names that a cell refers to."""
    number = entry & ~layout.IGNORED
    names_offset = layout.MAPPED_BYTES if has_details else layout.CELLS_END
    start = data.find(b"\n[%d, " % number, names_offset) + 1
    if not has_details and data.startswith(b"[%d, " % number, names_offset):
        start = names_offset
    if number and start:
        with suppress(ValueError):  # the worker died in the middle of a write
            _, job_class, queue = json.loads(data[start : data.index(b"\n", start)])
            return Job(job_class, queue, is_ignored=entry != number)
    return None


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
    jobs = []
    for position, entry in enumerate(entries):
        if entry and (job := _job(data, entry, has_details)):
            if has_details and position < layout.DETAIL_COUNT:
                offset = layout.CELLS_END + position * layout.DETAIL.size
                detailed, started, job_id = layout.DETAIL.unpack_from(data, offset)
                if detailed == entry & ~layout.IGNORED:
                    job = job._replace(
                        started=started, job_id=job_id.decode(errors="ignore") or None
                    )
            jobs.append(job)
    return tuple(jobs)


def sweep(folder: str) -> None:
    """Remove the files that their processes have left and no reporter is going to read."""
    files.remove_if_dead(_in_any_namespace(folder, "reporter-"))
    statuses = read_every_namespace(folder)
    owners = dead_owners(folder)  # read second, so that it has whoever died with these
    for status in statuses:
        is_wanted = not status.was_closed and (
            status.is_alive
            or status.keep_until > time.time()
            or any(owner.owns(status) for owner in owners)
        )
        if not is_wanted and not status.is_watched:
            files.remove(status.path)
