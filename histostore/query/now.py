"""What is happening now: workers, their running jobs, and the backlog of each queue."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from typing import Any

from histostore.query.errors import Frame, frame
from histostore.query.results import Document, instant, make
from histostore.storage.read.live import LiveReader
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.replies import load_json
from histostore.storage.schema.live import (
    SILENT_LISTED_SECONDS,
    QueueLoad,
    QueueReading,
    RunningJob,
    Waiting,
    WorkerStatus,
    queue_loads,
)
from histostore.storage.schema.work import WorkSummary

MAX_RUNNING = 200
MAX_STACKS = 50
_MAX_HOLDERS = 5


@dataclass(frozen=True, kw_only=True)
class LastRun(Document):
    job_class: str
    queue: str
    job_id: str | None


@dataclass(frozen=True, kw_only=True)
class Worker(Document):
    """``slots`` is None where no integration tells it. ``last_running`` is a silent worker's.

    ``busy`` is None where the worker cannot see its pool's processes. ``is_stopping`` says that
    it has been asked to stop.
    """

    name: str
    host: str
    pid: int
    queues: tuple[str, ...]
    release: str | None
    started_at: datetime
    seen_at: datetime
    state: str
    slots: int | None
    busy: int | None
    last_running: tuple[LastRun, ...]
    is_stopping: bool = False
    executions: int | None = None
    failures: int | None = None
    retries: int | None = None
    mean_seconds: float | None = None
    last_run_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class Running(Document):
    """``location`` is the innermost frame of the stack in the application's own code."""

    job_class: str
    queue: str
    job_id: str | None
    worker: str
    pid: int
    started_at: datetime
    age_seconds: float
    stack: tuple[Frame, ...] | None
    location: Frame | None
    frames_left_out: int
    tenant: str | None = None


@dataclass(frozen=True, kw_only=True)
class Holder(Document):
    """A worker that has taken due jobs from the broker and not started them."""

    worker: str
    state: str
    jobs: int
    oldest_age_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class QueueNow(Document):
    """``slots``, ``busy`` and ``busy_classes`` are those of the workers that serve it.

    ``stranded`` jobs, due or not, were taken by a worker that has died, and are not in ``depth``.
    ``rate_limits`` counts the jobs that each limit holds back. ``holders`` has the oldest first.
    """

    queue: str
    depth: int | None = None
    scheduled: int | None = None
    oldest_age_seconds: float | None = None
    workers: int
    drain_seconds: float | None = None
    measured_at: datetime | None = None
    is_stale: bool = False
    slots: int | None
    busy: int | None
    busy_classes: Mapping[str, int]
    waiting_classes: Mapping[str, int]
    stranded: int | None = None
    rate_limits: Mapping[str, int] = field(default_factory=dict)
    holders: tuple[Holder, ...] = ()


@dataclass(frozen=True, kw_only=True)
class NowReport(Document):
    """``at`` is by Redis's clock, like every instant in the report.

    ``store_outage`` says that workers may be silent only because Redis did not take their writes.
    """

    at: datetime
    queues: tuple[QueueNow, ...]
    running: tuple[Running, ...]
    running_left_out: int
    workers: tuple[Worker, ...]
    store_outage: bool
    warnings: tuple[str, ...]


def read_now(snapshot: Snapshot) -> NowReport:
    reader = snapshot.live
    now = reader.now()
    statuses = list(reader.workers(now - SILENT_LISTED_SECONDS, loads=load_json))
    alive = [status for status in statuses if status.silent_at > now]
    running = _running(reader, alive, now)
    total = sum(len(status.running) + status.unlisted_runs for status in alive)
    left_out = total - len(running)
    cut_off = _cut_off(reader, statuses, now)
    warnings = []
    if cut_off:
        warnings.append("Redis has not been taking writes, so a silent worker may be alive.")
    blind = [status for status in alive if not status.is_busy_known]
    if blind:
        warnings.append(
            f"What {blind[0].name}{f' and {len(blind) - 1:,} more' if blind[1:] else ''} runs is "
            "not known: journals cannot be written there. Set TMPDIR to a folder with room."
        )
    if left_out:
        warnings.append(f"The list of running jobs is cut: it has {len(running):,} of {total:,}.")

    loads, readings = queue_loads(alive), {each.queue: each for each in reader.readings()}
    names = {*loads, *readings, *(queue for status in statuses for queue in status.queues)}
    unseen = {queue for status in blind for queue in status.queues}
    held = _held(reader, [each for each in statuses if each.id not in cut_off], readings, now)
    queues = [
        _queue(name, loads[name], readings.get(name), held[name], name in unseen, now)
        for name in names
    ]
    queues.sort(key=lambda q: (-(q.oldest_age_seconds or 0), -(q.depth or 0), q.queue))
    warnings += [
        f"The queue {name} is measured in two places, {' and '.join(places[:2])}, so its depth is "
        "that of only one. Give each application its own namespace or its own queue names."
        for name, places in sorted(reader.places(now).items())
        if len(places) > 1
    ][:3]
    workers = [_worker(status, now) for status in statuses]
    return NowReport(
        at=instant(now),
        queues=tuple(queues),
        running=running,
        running_left_out=left_out,
        workers=tuple(sorted(workers, key=lambda w: (w.state == "alive", w.name, w.pid))),
        store_outage=bool(cut_off),
        warnings=tuple(warnings),
    )


def read_vanished(snapshot: Snapshot, start: float, end: float) -> tuple[Worker, ...]:
    """Return the workers that went silent with runs and whose end is not recorded, newest first."""
    reader = snapshot.live
    now = reader.now()
    statuses = list(reader.workers(start, loads=load_json))
    cut_off = _cut_off(reader, statuses, now)
    return tuple(
        _worker(status, now)
        for status in reversed(statuses)
        if status.silent_at <= now and status.seen_at <= end
        if status.running and not status.is_explained and status.id not in cut_off
    )


def _cut_off(reader: LiveReader, statuses: list[WorkerStatus], now: float) -> set[str]:
    """Find the silent workers that were alive when an outage began, and have had no time since."""
    silent = [status for status in statuses if status.silent_at <= now]
    if not silent:
        return set()
    began_at, ended_at = reader.outage(now)
    began_at = began_at or max(status.seen_at for status in statuses)
    return {
        status.id
        for status in silent
        if began_at <= status.silent_at
        and status.seen_at <= ended_at
        and now < ended_at + status.silent_at - status.seen_at
    }


def _worker(status: WorkerStatus, now: float) -> Worker:
    is_alive, work = status.silent_at > now, WorkSummary.of(status.work)
    last_runs = status.running if status.last_runs is None else status.last_runs
    last_runs = () if is_alive else last_runs
    idle_seconds = work and work.idle_seconds
    facts = {
        "name": status.name,
        "host": status.host,
        "pid": status.pid,
        "queues": tuple(status.queues),
        "release": status.release,
        "started_at": _before(status, status.uptime_seconds),
        "seen_at": instant(status.seen_at),
        "state": "alive" if is_alive else "silent",
        "slots": status.slots,
        "busy": (status.busy if status.is_busy_known else None) if is_alive else 0,
        "last_running": (*[LastRun(job_class=r[0], queue=r[1], job_id=r[2]) for r in last_runs],),
        "is_stopping": status.is_stopping,
        "executions": work and work.executions,
        "failures": work and work.failures,
        "retries": work and work.retries,
        "mean_seconds": work and work.mean_seconds,
        "last_run_at": None if idle_seconds is None else _before(status, idle_seconds),
    }
    return make(Worker, facts)


def _before(status: WorkerStatus, seconds: Any) -> datetime:
    return instant(round((status.seen_at - seconds) * 1000) / 1000)


def _running(reader: LiveReader, alive: list[WorkerStatus], now: float) -> tuple[Running, ...]:
    """List the oldest runs and, whatever its place, the oldest of each class."""
    # Three lists, since a tuple for each run would keep the garbage collector busy.
    runs = [run for status in alive for run in status.running]
    owners = [status for status in alive for _ in status.running]
    starts = [status.seen_at - run[4] for status in alive for run in status.running]
    listed: list[tuple[float, RunningJob, WorkerStatus]] = []
    classes = set()
    for n in sorted(range(len(runs)), key=starts.__getitem__):
        if len(listed) < MAX_RUNNING or runs[n][0] not in classes:
            listed.append((starts[n], RunningJob(*runs[n][:7]), owners[n]))
            classes.add(runs[n][0])
    with_stack = [(run, status) for _, run, status in listed if run.stack_key][:MAX_STACKS]
    stored = reader.stacks(list({status.id for _, status in with_stack}))
    stacks = {id(run): stored.get(s.id, {}).get(run.stack_key or "") for run, s in with_stack}
    return tuple(
        Running(
            job_class=run.job_class,
            queue=run.queue,
            job_id=run.job_id,
            worker=status.name,
            pid=run.pid,
            tenant=run.tenant,
            started_at=_before(status, run.age_seconds),
            age_seconds=round(max(now - started_at, 0), 3),
            **_stack(stacks.get(id(run))),
        )
        for started_at, run, status in listed
    )


def _stack(stored: Sequence[Any] | None) -> dict[str, Any]:
    frames, location, left_out = stored or ((), None, 0)
    return {
        "stack": tuple(map(_frame, frames)) or None,
        "location": location and _frame(location),
        "frames_left_out": left_out,
    }


def _frame(stored: Sequence[Any]) -> Frame:
    return frame(stored[0], stored[1] or None, stored[2])


_Held = list[tuple[WorkerStatus, Waiting]]


def _held(
    reader: LiveReader, listed: list[WorkerStatus], readings: dict[str, QueueReading], now: float
) -> dict[str, _Held]:
    """Find what workers hold. A dead one does while the broker has a job out since before then."""
    out_since = {
        queue: reading.measured_at - seconds
        for queue, reading in readings.items()
        if (seconds := reading.waiting.taken_seconds) is not None
    }
    earliest, unlisted_before = min(out_since.values(), default=now), now - SILENT_LISTED_SECONDS
    unlisted = reader.workers(earliest, unlisted_before) if earliest < unlisted_before else ()
    held: dict[str, _Held] = defaultdict(list)
    for status in (*listed, *unlisted):
        for queue, waiting in status.held.items():
            if status.silent_at > now or status.silent_at >= out_since.get(queue, now + 1):
                held[queue].append((status, Waiting(*waiting)))
    return held


def _holders(held: _Held, now: float) -> tuple[Holder, ...]:
    holders = [
        Holder(
            worker=status.name,
            state="alive" if status.silent_at > now else "silent",
            jobs=waiting.depth,
            oldest_age_seconds=(age := waiting.oldest_age_seconds)
            and round(age + now - status.seen_at, 3),
        )
        for status, waiting in held
        if waiting.depth
    ]
    return tuple(sorted(holders, key=lambda each: -(each.oldest_age_seconds or 0))[:_MAX_HOLDERS])


def _queue(
    name: str,
    load: QueueLoad,
    reading: QueueReading | None,
    held: _Held,
    is_unseen: bool,
    now: float,
) -> QueueNow:
    measured: dict[str, Any] = {"waiting_classes": {}}
    if reading is not None:
        measured = {
            "is_stale": now - reading.measured_at > _fresh_seconds(reading.trend),
            "depth": reading.waiting.depth,
            "scheduled": reading.waiting.scheduled,
            "oldest_age_seconds": reading.waiting.oldest_age_seconds,
            "drain_seconds": drain_seconds(reading.trend),
            "measured_at": instant(reading.measured_at),
            "waiting_classes": reading.waiting.classes,
            "rate_limits": reading.waiting.limits,
            "stranded": sum(w.depth + (w.scheduled or 0) for s, w in held if s.silent_at <= now),
        }
    return QueueNow(
        queue=name,
        workers=load.workers,
        slots=load.slots,
        busy=None if is_unseen else load.busy,
        busy_classes=dict(load.busy_classes.most_common(5)),
        holders=_holders(held, now),
        **measured,
    )


def _fresh_seconds(trend: Sequence[tuple[float, int]]) -> float:
    """Allow for three missing readings. Only their rhythm tells how often a queue is measured."""
    gaps = [3 * (later[0] - earlier[0]) + 5 for earlier, later in pairwise(trend)]
    # A long gap that has come only once was an outage.
    repeated = sorted(gaps)[-2:][:1]
    return min(max(gaps[-4:], default=60), max([60, *repeated]))


def drain_seconds(trend: Sequence[tuple[float, int]]) -> float | None:
    """Extend the later half of the depth's fall since its peak. None if it is not falling there."""
    peak = max(range(len(trend)), key=lambda n: (trend[n][1], n), default=0)
    falling = trend[peak:]
    if len(falling) < 3:
        return None  # one step down is what any steady queue shows half of the time
    later = falling[(len(falling) - 1) // 2 :]
    (earlier_at, earlier_depth), (last_at, depth) = later[0], later[-1]
    rises = sum(max(after[1] - before[1], 0) for before, after in pairwise(falling))
    if not depth or earlier_depth - depth <= rises:
        return None
    return round(depth * (last_at - earlier_at) / (earlier_depth - depth), 1)
