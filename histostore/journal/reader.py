"""Reads other processes' journals, and notes in them what is known of their ends."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from struct import error as struct_error
from typing import NamedTuple

from histostore.journal import files, layout, records
from histostore.journal.layout import Identity, Names, Supervisor
from histostore.journal.processes import signal_name

UNKNOWN = "(unknown)"
_NO_NAMES = UNKNOWN, UNKNOWN, None
# What reading a damaged file may raise.
DAMAGE = (ArithmeticError, LookupError, TypeError, ValueError, EOFError, struct_error)


class Job(NamedTuple):
    """A job that is or was running. ``started`` is by the machine's monotonic clock."""

    job_class: str
    queue: str = UNKNOWN
    is_ignored: bool = False
    started: float = 0.0
    job_id: str | None = None
    wait_seconds: float | None = None
    schedule: str | None = None
    tenant: str | None = None


@dataclass(frozen=True)
class Status:
    """What a journal said of its process when it was read."""

    path: str = ""
    is_alive: bool = False
    cells: Mapping[int, float] = field(default_factory=dict)  # those of the header that are set
    identity: Identity = field(default_factory=Identity)
    names: Mapping[int, Names] = field(default_factory=dict)
    jobs: tuple[Job, ...] = ()
    snapshot: bytes = b""
    chunks: tuple[bytes, ...] = ()
    unsent: bytes = b""
    adopted: tuple[str, ...] = ()
    last_job_id: str = ""

    def __getitem__(self, cell: int) -> int:
        return int(self.cells.get(cell, 0))

    @property
    def pid(self) -> int:
        return self[layout.PID]

    @property
    def ancestors(self) -> tuple[int, int]:
        return self[layout.PARENT_PID], self[layout.GRANDPARENT_PID]

    @property
    def namespace(self) -> int:
        return int(number) if (number := self.path.rpartition("-in-")[2]).isdecimal() else 0

    @property
    def reason(self) -> str | None:
        return dict(enumerate(layout.REASONS, 1)).get(self[layout.REASON])

    @property
    def signal(self) -> str | None:
        return signal_name(self[layout.SIGNAL]) if self[layout.SIGNAL] else None

    @property
    def ended_at(self) -> float:
        """When it was seen to die, or else its last sign of life."""
        starts = [self.time_of(job.started) for job in self.jobs if job.started]
        return self.cells.get(layout.DIED_AT) or max([self.cells.get(layout.SEEN_AT, 0), *starts])

    @property
    def last_runs(self) -> list[tuple[str, str, str | None]]:
        """The class, queue and id of its jobs, as a worker's live status lists them."""
        runs = [(job.job_class, job.queue, job.job_id) for job in self.jobs if not job.is_ignored]
        return runs[: layout.DETAIL_COUNT]

    def time_of(self, clock: float) -> float:
        return self.cells.get(layout.SEEN_AT, 0) + clock - self.cells.get(layout.SEEN_CLOCK, 0)

    def job_class_in(self, cell: int) -> str | None:
        return self.names.get(self[cell], (None,))[0]


def read(path: str, *, whole_if_alive: bool = True, take: bool = False) -> Status | None:
    """Return None for a file that is gone, unfinished or another user's. Raises on damage.

    With ``take``, a dead process's file is flagged, so that nobody writes runs into it again.
    """
    with suppress(OSError), files.probe(path, fcntl.flock) as (descriptor, is_alive):
        header = os.pread(descriptor, layout.HEADER_BYTES, 0)
        if not any(header[: layout.CELL.size]):
            return None
        if is_alive and not whole_if_alive:
            return Status(path, True, _cells(header))
        if take and not is_alive:
            _write_cell(descriptor, layout.IS_TAKEN, 1)
        mapped = os.pread(descriptor, layout.RING if is_alive else layout.MAPPED_BYTES, 0)
        start, end = divmod(int(_cells(mapped).get(layout.TAIL, 0)), layout.TAIL_LIMIT)
        tail = os.pread(descriptor, end - start, layout.MAPPED_BYTES + start)
        if len(tail) < end - start:
            raise ValueError("the file is cut short")
        return decode(path, mapped, tail, is_alive=is_alive)
    return None


def read_all(paths: Iterable[str], *, whole_if_alive: bool = True) -> list[Status]:
    """Leave out what cannot be read. Oldest first."""
    statuses = []
    for path in paths:
        for _ in range(2):  # its process may have been rewriting it
            with suppress(*DAMAGE):
                statuses.append(read(path, whole_if_alive=whole_if_alive))
                break
    return sorted(filter(None, statuses), key=lambda status: status.ended_at)


def journals_in(folder: str, *, of_parent: int | None = None) -> list[str]:
    """List the journals of this pid namespace, whichever store they are for."""
    suffix = f"-in-{files.pid_namespace()}" if of_parent is None else files.child_suffix(of_parent)
    return [path for path in files.paths(folder, files.JOURNAL_PREFIX) if path.endswith(suffix)]


def note(path: str, cells: Mapping[int, float], reason: str | None = None) -> None:
    """Write into another process's header, in this order. A reason that is there stands."""
    with suppress(OSError), files.probe(path, fcntl.flock) as (descriptor, _):
        header = _cells(os.pread(descriptor, layout.HEADER_BYTES, 0))
        if reason is not None and layout.REASON not in header:
            cells = {layout.REASON: layout.reason_cell(reason), **cells}
        for cell, value in cells.items() if layout.PID in header else ():
            _write_cell(descriptor, cell, value)


def decode(path: str, mapped: bytes, tail: bytes, *, is_alive: bool = True) -> Status:
    cells, frames, names = _cells(mapped), dict(frames_in(tail)), names_in(tail)
    # A ring that was on its way to the tail is there twice, or there and still in its place.
    rings = {
        layout.CELL.unpack_from(data)[0]: data[layout.CELL.size :]
        for kind, data in frames_in(tail)
        if kind == layout.RUNS
    }
    ring = mapped[layout.RING :]
    whole_bytes = max(records.whole_records(ring), default=0)
    rings.setdefault(cells.get(layout.RING_NUMBER, 0), ring[:whole_bytes])
    ended = json.loads(frames.get(layout.ENDED, b"[]"))
    identity = Identity(*json.loads(frames.get(layout.IDENTITY, b"[]"))[: len(Identity._fields)])
    [length] = layout.SNAPSHOT_LENGTH.unpack_from(mapped, layout.SNAPSHOT)
    return Status(
        path,
        is_alive,
        cells,
        identity._replace(supervisor=identity.supervisor and Supervisor(*identity.supervisor)),
        names,
        tuple(
            job
            for job in _jobs(mapped, names)
            # A kill can come between the writing of a run and the clearing of its entry.
            if is_alive
            or not (
                job.started in ended
                or any(layout.CELL.pack(job.started) in each for each in rings.values())
            )
        ),
        mapped[layout.SNAPSHOT + layout.SNAPSHOT_LENGTH.size :][:length],
        tuple(rings.values()),
        frames.get(layout.UNSENT, b""),
        tuple(json.loads(frames.get(layout.ADOPTED, b"[]"))),
        layout.DETAIL.unpack_from(mapped, layout.DETAILS)[1].decode(errors="ignore"),
    )


def names_in(tail: bytes) -> dict[int, Names]:
    lists = (json.loads(data) for kind, data in frames_in(tail) if kind == layout.NAMES)
    return {row[0]: (row[1], row[2], row[3]) for rows in lists for row in rows}


def _cells(header: bytes) -> dict[int, float]:
    values = layout.CELL.iter_unpack(header[: layout.HEADER_BYTES])
    return {cell: value for cell, (value,) in enumerate(values) if value}


def _write_cell(descriptor: int, cell: int, value: float) -> None:
    os.pwrite(descriptor, layout.CELL.pack(value), cell * layout.CELL.size)


def frames_in(tail: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 0
    while offset < len(tail):
        kind, length = layout.FRAME.unpack_from(tail, offset)
        offset += layout.FRAME.size + length
        yield kind, tail[offset - length : offset]


def _jobs(mapped: bytes, names: Mapping[int, Names]) -> Iterator[Job]:
    starts = memoryview(mapped)[layout.STARTS : layout.NUMBERS].cast("d")
    numbers = memoryview(mapped)[layout.NUMBERS : layout.DETAILS].cast("H")
    used = len(mapped[layout.STARTS : layout.NUMBERS].rstrip(b"\0"))
    for entry, started in enumerate(starts[: -(-used // layout.CELL.size)]):
        if started:
            number, wait_seconds, job_id, tenant = numbers[entry], -1, b"", b""
            if number & layout.DETAILED:
                offset = layout.DETAILS + entry * layout.DETAIL.size
                wait_seconds, job_id, tenant = layout.DETAIL.unpack_from(mapped, offset)
            job_class, queue, schedule = names.get(number % layout.DETAILED, _NO_NAMES)
            yield Job(
                job_class,
                queue,
                bool(number & layout.IGNORED),
                started,
                job_id.decode(errors="ignore") or None,
                wait_seconds if wait_seconds >= 0 else None,
                schedule,
                tenant.decode(errors="ignore") or None,
            )
