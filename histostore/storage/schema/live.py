"""What is happening now: each worker's status and each queue's latest reading.

Both are dated by Redis's clock, and hold only ages, so no host's clock matters.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from histostore.storage.schema.tables import FLEET_TIERS, Field, Table

SILENT_LISTED_SECONDS = 600

# The maxima are one too high, so that zero can mean "not measured".
BACKLOG = Table(
    code="b",
    names=("queue",),
    fields=(
        Field("depth", 40, merge="max"),
        Field("oldest_age_ms", 40, merge="max"),
        Field("busy", 32),
        Field("slots", 32),
    ),
    tiers=FLEET_TIERS,
)

# A step's last depth, below the second of the hour at which it was read, and its most slots. Both
# are one too high.
DEPTH_BITS = 40
LEVELS = Table(
    code="bl",
    names=("queue",),
    fields=(Field("dated_depth", 56, merge="max"), Field("slots", 32, merge="max")),
    tiers=FLEET_TIERS,
)


class RunningJob(NamedTuple):
    job_class: str
    queue: str
    job_id: str | None
    pid: int
    age_seconds: float
    stack_key: str | None  # its name among the worker's stacks, if it has one
    tenant: str | None = None


class Waiting(NamedTuple):
    """Jobs of one queue that have not started, in the broker or held by a worker."""

    depth: int
    scheduled: int | None = None
    oldest_age_seconds: float | None = None
    classes: dict[str, int] = {}  # noqa: RUF012  (of those that were looked at)
    limits: dict[str, int] = {}  # noqa: RUF012  (rate limits, and the jobs that each holds back)
    # The age of the broker's oldest record of a job that a worker has taken, or 0. None if a dead
    # worker's jobs do not stay behind there.
    taken_seconds: float | None = None


# A broker's answer, by identity, for a queue that it minds being asked about.
NO_SUCH_QUEUE = Waiting(0, scheduled=0)


@dataclass
class WorkerStatus:
    """As its worker sends it. A reader gets the last five fields too."""

    name: str
    host: str
    pid: int
    queues: Sequence[str]
    release: str | None
    uptime_seconds: float
    slots: int | None
    busy: int
    busy_classes: dict[str, int]
    # Oldest first. The lists are plain ones after reading, which is quicker for a large fleet.
    running: Sequence[Sequence[Any]]
    unlisted_runs: int
    held: dict[str, Sequence[Any]]
    is_busy_known: bool = True  # if not, `busy` is only a lower bound
    is_stopping: bool = False
    work: dict[str, Any] = field(default_factory=dict)  # see schema/work.py
    polls: bool = False
    released: int = 0  # by how many the delayed jobs that it holds have lately fallen
    id: str = ""
    seen_at: float = 0.0
    silent_at: float = 0.0
    is_explained: bool = False  # its end is recorded as a restart
    # The jobs that died with it, if its journals were found. `running` may be seconds older.
    last_runs: Sequence[Sequence[Any]] | None = None


class BrokerFailure(NamedTuple):
    """Why a queue cannot be measured. It counts as going on `until` it is due to be repeated."""

    since: float
    until: float
    error_type: str


class QueueReading(NamedTuple):
    queue: str
    measured_at: float
    waiting: Waiting
    trend: list[tuple[float, int]]  # instants and depths, oldest first


@dataclass
class QueueLoad:
    """The living workers that serve a queue. ``slots`` is None unless all of theirs are known."""

    workers: int = 0
    busy: int = 0
    slots: int | None = 0
    busy_classes: Counter[str] = field(default_factory=Counter)
    held: list[Waiting] = field(default_factory=list)


def queue_loads(workers: Iterable[WorkerStatus]) -> dict[str, QueueLoad]:
    loads: dict[str, QueueLoad] = defaultdict(QueueLoad)
    peers: dict[tuple[str, ...], list[WorkerStatus]] = defaultdict(list)
    for worker in workers:
        peers[(*worker.queues,)].append(worker)
        for queue, held in worker.held.items():
            loads[queue].held.append(Waiting(*held))
    for queues, own in peers.items():
        classes: dict[str, int] = defaultdict(int)
        for worker in own:
            for job_class, count in worker.busy_classes.items():
                classes[job_class] += count
        slots = [worker.slots if worker.is_busy_known else None for worker in own]
        for load in map(loads.__getitem__, queues):
            load.workers += len(own)
            load.busy += sum(worker.busy for worker in own)
            load.slots = None if None in (each := [load.slots, *slots]) else sum(filter(None, each))
            load.busy_classes.update(classes)
    return loads


def add_up(parts: Sequence[Waiting]) -> Waiting:
    """The first part decides which figures are known."""
    first = parts[0]
    ages = [part.oldest_age_seconds for part in parts if part.oldest_age_seconds is not None]
    classes = sum((Counter(part.classes) for part in parts), Counter[str]())
    limits = sum((Counter(part.limits) for part in parts), Counter[str]())
    return Waiting(
        sum(part.depth for part in parts),
        None if first.scheduled is None else sum(part.scheduled or 0 for part in parts),
        max(ages, default=None),
        dict(classes.most_common(5)),
        dict(limits.most_common(5)),
        first.taken_seconds,
    )


def level_row(waiting: Waiting, slots: int | None, at: float) -> dict[str, int]:
    return {
        "dated_depth": int(at) % 3600 << DEPTH_BITS | min(waiting.depth + 1, 2**DEPTH_BITS - 1),
        "slots": 0 if slots is None else slots + 1,
    }


def backlog_row(waiting: Waiting, load: QueueLoad) -> dict[str, int]:
    age_seconds = waiting.oldest_age_seconds if waiting.depth else 0
    return {
        "depth": waiting.depth + 1,
        "oldest_age_ms": 0 if age_seconds is None else round(age_seconds * 1000) + 1,
        "busy": min(load.busy, load.slots or 0),
        "slots": load.slots or 0,
    }
