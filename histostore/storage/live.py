"""What is happening now: each worker's status and each queue's latest reading.

Both are dated by Redis's clock, and hold only ages, so no host's clock matters.
"""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from histostore.settings import Settings
from histostore.storage import scripts
from histostore.storage.connection import Command, Connection, Dated
from histostore.storage.keys import Keys, identify
from histostore.storage.replies import scored
from histostore.storage.tables import TREND_MINUTES, Field, Table

SILENT_LISTED_SECONDS = 600
_MISSING_BEATS = 3
_LATENESS_SECONDS = 0.5
_DAY_SECONDS = 86_400
_TREND_SECONDS = 300
_TREND_LENGTH = 100

# Series: (queue,). The maxima are one too high, so that zero can mean "not measured".
BACKLOG = Table(
    code="b",
    fields=(
        Field("depth", 40, merge="max"),
        Field("oldest_age_ms", 40, merge="max"),
        Field("busy", 32),
        Field("slots", 32),
    ),
    tiers=(TREND_MINUTES,),
    totals=False,
    is_bounded=True,
)

# BITFIELD counts as a write, so a server that refuses workers' writes refuses it too.
_SERVER_STATE = """
local info, write = redis.pcall('INFO', 'server'), redis.pcall('BITFIELD', KEYS[1], 'GET', 'u8', 0)
local uptime = type(info) == 'string' and info:match('uptime_in_seconds:(%d+)')
return {uptime or '', write.err or ''}
"""


class RunningJob(NamedTuple):
    job_class: str
    queue: str
    job_id: str | None
    pid: int
    age_seconds: float
    stack_key: str | None  # its name among the worker's stacks, if it has one


class Waiting(NamedTuple):
    """Jobs of one queue that have not started, in the broker or held by a worker."""

    depth: int
    scheduled: int | None = None
    oldest_age_seconds: float | None = None
    classes: dict[str, int] = {}  # noqa: RUF012  (of those that were looked at)


@dataclass
class WorkerStatus:
    """As its worker sends it. A reader gets the last four fields too."""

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
    id: str = ""
    seen_at: float = 0.0
    silent_at: float = 0.0
    is_explained: bool = False  # its end is recorded as a restart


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
    for worker in workers:
        for queue in worker.queues:
            load = loads[queue]
            load.workers += 1
            load.busy += worker.busy
            known = load.slots is not None and worker.slots is not None
            load.slots = (load.slots or 0) + (worker.slots or 0) if known else None
            for job_class, count in worker.busy_classes.items():
                load.busy_classes[job_class] += count
        for queue, held in worker.held.items():
            loads[queue].held.append(Waiting(*held))
    return loads


def add_up(parts: Sequence[Waiting]) -> Waiting:
    """The first part decides which figures are known."""
    first = parts[0]
    ages = [part.oldest_age_seconds for part in parts if part.oldest_age_seconds is not None]
    classes = sum((Counter(part.classes) for part in parts), Counter[str]())
    return Waiting(
        sum(part.depth for part in parts),
        None if first.scheduled is None else sum(part.scheduled or 0 for part in parts),
        max(ages, default=None),
        dict(classes.most_common(5)),
    )


def backlog_row(waiting: Waiting, load: QueueLoad) -> dict[str, int]:
    age_seconds = waiting.oldest_age_seconds if waiting.depth else 0
    return {
        "depth": waiting.depth + 1,
        "oldest_age_ms": 0 if age_seconds is None else round(age_seconds * 1000) + 1,
        "busy": min(load.busy, load.slots or 0),
        "slots": load.slots or 0,
    }


class LiveCommands:
    """Builds the writes. Each is safe to repeat, so it needs no guard."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._key = Keys(settings.namespace).live

    def status(
        self, status: WorkerStatus, stacks: dict[str, Any], cut_off_seconds: float, *, is_new: bool
    ) -> Dated:
        """``cut_off_seconds`` is how long the worker has been unable to write, or 0."""
        silence_seconds = _MISSING_BEATS * self._settings.flush_interval + _LATENESS_SECONDS
        listed = math.ceil(silence_seconds) + SILENT_LISTED_SECONDS
        longest = listed + round(self._settings.trend_retention)
        index, document = self._key("workers"), _dumps([*vars(status).values()][:-4])
        commands: list[Command] = []
        if is_new or cut_off_seconds:
            cut_off = math.ceil(cut_off_seconds)
            commands.append(self._run(("workers", "outage"), "join", status.id, longest, cut_off))
        if stacks:
            commands.append(("SET", self._key(f"stacks:{status.id}"), _dumps(stacks), "EX", listed))
        return lambda now: [
            ("SET", self._key(f"worker:{status.id}"), f"{now:.6f} {document}", "EX", longest),
            *commands,
            # A small sorted set parses all its scores at each ZADD, unless they are whole.
            ("ZADD", index, math.ceil(now + silence_seconds), status.id),
            ("EXPIRE", index, longest),
        ]

    def leave(self, worker_id: str) -> list[Command]:
        return [
            ("DEL", self._key(f"worker:{worker_id}")),
            ("DEL", self._key(f"stacks:{worker_id}")),
            # The documented ACL has no ZREM.
            ("ZADD", self._key("workers"), "XX", 0, worker_id),
            ("ZREMRANGEBYSCORE", self._key("workers"), 0, 0),
        ]

    def explain(self, worker_id: str) -> Command:
        return self._run(("workers", f"worker:{worker_id}"), "explain", worker_id)

    def reading(self, queue: str, waiting: Waiting) -> Command:
        digest, interval = identify(queue).digest, math.ceil(self._settings.sample_interval)
        # A backlog that nobody measures any more stays in sight, with its age.
        keep_seconds = 2 * interval + (_DAY_SECONDS if waiting.depth else SILENT_LISTED_SECONDS)
        keys = "queues", f"queue:{digest}", f"depths:{digest}"
        trend = waiting.depth, max(_TREND_SECONDS, 4 * interval), _TREND_LENGTH
        document = _dumps([queue, *waiting])
        return self._run(keys, "queue", digest, document, keep_seconds, 2 * _DAY_SECONDS, *trend)

    def claim_measuring(self, queue: str) -> Command:
        """The reply is true for one of all those who ask within a ``sample_interval``."""
        lease_ms = max(round(self._settings.sample_interval * 950), 1)
        return "SET", self._key(f"measuring:{identify(queue).digest}"), 1, "NX", "PX", lease_ms

    def ask_if_larger(self, workers: int) -> Command:
        """The reply is true if more than this many workers are alive."""
        return "ZRANGEBYSCORE", self._key("workers"), int(time.time()), "+inf", "LIMIT", workers, 1

    def _run(self, names: Sequence[str], *arguments: object) -> Command:
        return scripts.run("live", [*map(self._key, names)], *arguments)


class LiveReader:
    """Each method raises StoreError when Redis cannot be used. A damaged entry is left out."""

    def __init__(self, connection: Connection, namespace: str) -> None:
        self._connection = connection
        self._fetch, self._ask = connection.fetch, connection.pipelined
        self._key = Keys(namespace).live

    def now(self) -> float:
        """Read the clock of the server that holds these keys, if this user may."""
        [clock] = self._ask([("EVAL", "return redis.call('TIME')", 1, self._key("workers"))])
        return time.time() if isinstance(clock, Exception) else int(clock[0]) + int(clock[1]) / 1e6

    def workers(self, silent_from: float, silent_until: float = math.inf) -> Iterator[WorkerStatus]:
        """Yield the workers that went silent in this span, or will unless they are seen again."""
        listed = self._scored("workers", silent_from, silent_until)
        replies = self._get([f"worker:{worker_id}" for worker_id, _ in listed])
        # One at a time: a whole fleet's objects would set off a full collection in a worker.
        for (worker_id, silent_at), stored in zip(listed, replies, strict=True):
            try:
                seen_at, _, document = stored.partition(b" ")
                # A later release may add fields at the end.
                worker = WorkerStatus(*json.loads(document)[:12])
                worker.id, worker.silent_at = worker_id, silent_at
                worker.seen_at, worker.is_explained = float(seen_at.lstrip(b"!")), b"!" in seen_at
            except (AttributeError, TypeError, ValueError):
                continue
            yield worker

    def stacks(self, worker_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        stacks = {}
        replies = self._get([f"stacks:{each}" for each in worker_ids])
        for worker_id, stored in zip(worker_ids, replies, strict=True):
            with suppress(TypeError, ValueError):
                stacks[worker_id] = dict(json.loads(stored))
        return stacks

    def readings(self) -> list[QueueReading]:
        commands: list[Command] = []
        for digest, _ in self._scored("queues", 0, math.inf):
            commands.append(("GET", self._key(f"queue:{digest}")))
            commands.append(("ZRANGEBYSCORE", self._key(f"depths:{digest}"), 0, "+inf"))
        replies, readings = self._fetch(commands), []
        for stored, depths in zip(replies[::2], replies[1::2], strict=True):
            with suppress(AttributeError, TypeError, ValueError):
                at, _, document = stored.partition(b" ")
                queue, *waiting = json.loads(document)[:5]
                trend = [(float(at), int(depth)) for at, depth in map(bytes.split, depths)]
                readings.append(QueueReading(queue, float(at), Waiting(*waiting), trend))
        return readings

    def outage(self, now: float) -> tuple[float | None, float]:
        """Return when the latest time began and ended in which workers could not write.

        The beginning is None if only the server's own state tells of it, and the end 0 if nothing
        does. A reader cannot see an outage of the network between the workers and Redis.
        """
        key = self._key("outage")
        state, stored = self._ask([("EVAL", _SERVER_STATE, 1, key), ("GET", key)])
        uptime, refusal = (b"", b"") if isinstance(state, Exception) else state
        if any(word in refusal for word in (b"OOM", b"READONLY", b"MISCONF", b"NOREPLICAS")):
            return None, now
        restarted_at = now - int(uptime) if uptime else 0.0
        with suppress(AttributeError, ValueError):
            began_at, ended_at = map(float, stored.split())
            if ended_at >= restarted_at - 1:
                return began_at, ended_at
        return None, restarted_at

    def _get(self, names: list[str]) -> list[Any]:
        return self._connection.get_all([*map(self._key, names)], ["live"] * len(names))

    def _scored(self, name: str, low: float, high: float) -> list[tuple[str, float]]:
        [reply] = self._fetch([("ZRANGEBYSCORE", self._key(name), low, high, "WITHSCORES")])
        return scored(reply)


def _dumps(document: object) -> str:
    return json.dumps(document, separators=(",", ":"))
