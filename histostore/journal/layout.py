"""The layout of a journal: a mapped part of fixed size, then a tail of frames.

Later releases must read what this one leaves, so only add: cells, kinds of frame, JSON fields.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from histostore.names import MAX_NAME_LENGTH, check_name
from histostore.reasons import CRASHED, EXIT_REASONS

# The header's cells are doubles, and each is stored in one instruction. Zero means "not set".
PID = 0
PARENT_PID = 1
GRANDPARENT_PID = 2
TAIL = 3  # where the valid frames start and end, as start * TAIL_LIMIT + end
RING_NUMBER = 4  # how often the ring has been emptied
UNSAVED_RUNS = 5  # runs that only the process's memory holds
SEEN_AT = 6  # the last sign of life, in epoch seconds
SEEN_CLOCK = 7  # the same instant by the monotonic clock
IS_CLOSED = 8  # it ended in good order
IS_ADOPTING = 9  # its ADOPTED frame may name files that are still there
REASON = 10  # a position in REASONS, counted from 1
START_BYTES = 11
MEMORY_BYTES = 12
LEAKER = 13  # the number of the name that has kept most on the heap
LEAK_BYTES = 14
LAST_JOB = 15  # the number of the name that took the process over its memory limit
LAST_RISE_BYTES = 16
LIMIT_BYTES = 17
AWAITS_PARENT = 18  # its parent is going to say how it ended
# Other processes write these, once this one has ended.
IS_SEEN_BY_REPORTER = 19
IS_END_RECORDED = 20
IS_TAKEN = 21
DIED_AT = 22
SIGNAL = 23
LOST_OUTCOME = 24  # a position in LOST_OUTCOMES
FOUND_AT = 25  # when a collector first left it for a parent or a reporter to explain
CELL = struct.Struct("=d")
HEADER_BYTES = 64 * CELL.size

REASONS = (CRASHED, *EXIT_REASONS)
LOST_OUTCOMES = ("failure", "retry", None)

# Each running job has an entry: its start by the monotonic clock, or 0, and its name's number.
ENTRY_COUNT = 2048
STARTS = HEADER_BYTES
NUMBERS = STARTS + 8 * ENTRY_COUNT
IGNORED, DETAILED = 1 << 15, 1 << 14  # added to that number
# The first entries may have details: the wait, or -1, the job's id and its tenant.
DETAILS = NUMBERS + 2 * ENTRY_COUNT
DETAIL = struct.Struct("=d128p128p")
DETAIL_COUNT = 128
LAST_JOB_ID = DETAILS + 8  # where a process that runs one job at a time still has its latest id

# A length, then that much JSON: what the process's sender last told the rest of its worker.
SNAPSHOT = DETAILS + DETAIL_COUNT * DETAIL.size
SNAPSHOT_LENGTH = struct.Struct("=I")
SNAPSHOT_BYTES = 32_764

# Finished runs, as records.py packs them. A full ring moves to the tail.
RING = SNAPSHOT + SNAPSHOT_LENGTH.size + SNAPSHOT_BYTES
RING_BYTES = 32_768
MAPPED_BYTES = RING + RING_BYTES

TAIL_LIMIT = 1 << 26
FRAME = struct.Struct("=cI")  # its kind and its length
IDENTITY = b"I"  # JSON; the last one stands
NAMES = b"N"  # JSON: [number, job_class, queue, schedule] for each
RUNS = b"R"  # a CELL with the ring's number, then its records
UNSENT = b"B"  # compressed JSON: all that was recorded before the RUNS frames and is unconfirmed
ADOPTED = b"A"  # JSON: the paths of the files that the unsent rows include
ENDED = b"E"  # JSON: the starts of entries whose runs the unsent rows include

# A job class, its queue, and the schedule that sent it, if any.
Names = tuple[str, str, str | None]


class Supervisor(NamedTuple):
    """The names under which a worker's restarts are recorded."""

    name: str
    queue_group: str

    @classmethod
    def of(cls, name: str, queues: str | Iterable[str]) -> "Supervisor":
        names = queues.split(",") if isinstance(queues, str) else queues
        clean = {check_name(each, "queue").strip() for each in names if str(each).strip()}
        group = ",".join(sorted(clean)) or "default"
        group = group if len(group) <= MAX_NAME_LENGTH else group[: MAX_NAME_LENGTH - 1] + "…"
        return cls(check_name(name, "supervisor").strip(), group)


class Identity(NamedTuple):
    """Whose journal it is. All processes of one worker share ``worker_id`` and ``main_pid``."""

    worker_name: str = ""
    worker_id: int = 0
    main_pid: int = 0
    supervisor: Supervisor | None = None
    # Its own end is a restart. A pool's child has its parent's supervisor.
    is_worker: bool = False
    # The supervisor's process, if a reporter in this one watches another's children or its own.
    watched_pid: int = 0


def frame(kind: bytes, *parts: bytes) -> bytes:
    return b"".join([FRAME.pack(kind, sum(map(len, parts))), *parts])


def reason_cell(reason: str) -> int:
    return REASONS.index(reason) + 1
