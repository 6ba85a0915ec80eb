"""Each queue's depth and oldest age, its arrivals and finishes, and its slots, step by step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from histostore.query.results import Document, Report, instant
from histostore.query.summaries import (
    QUEUE,
    Groups,
    combine,
    errors_in,
    merge_by_key,
    number_names,
    successes_in,
)
from histostore.query.window import Window
from histostore.storage.read.index import Named
from histostore.storage.read.rows import Rows
from histostore.storage.read.snapshot import Snapshot, every
from histostore.storage.schema.job_tables import ERRORS, NESTED
from histostore.storage.schema.live import BACKLOG, DEPTH_BITS, LEVELS
from histostore.storage.schema.tables import JOBS, Table

# Over how long a queue's rates are taken, and the slots that it needs.
RECENT_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class BacklogPoint(Document):
    """The step's greatest depth, age and slots, and its mean share of busy slots.

    ``arrived`` is the attempts that ``finished``, and the growth of the queue. ``slots_needed``
    is how many slots they would keep busy; the step in progress has none.
    """

    at: datetime
    depth: int
    oldest_age_seconds: float | None
    busy_share: float | None
    arrived: int | None = None
    finished: int = 0
    slots: int | None = None
    slots_needed: float | None = None


@dataclass(frozen=True, kw_only=True)
class QueueBacklog(Document):
    """A step in which nobody measured the queue has no point.

    The rates are over the period's last five minutes of whole steps, or over one longer step.
    ``drain_seconds`` is when ``last_depth`` would be gone at those rates.
    """

    queue: str
    points: tuple[BacklogPoint, ...]
    last_depth: int | None = None
    arrived_per_minute: float | None = None
    finished_per_minute: float | None = None
    slots_needed: float | None = None
    drain_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class BacklogReport(Report):
    queues: tuple[QueueBacklog, ...]


class _Work(NamedTuple):
    runs: int = 0
    seconds: float = 0.0  # of the runs that finished, whenever they began
    busy_seconds: float = 0.0  # of all runs, within the step

    def slots_needed(self, growth: int, whole: _Work, step_seconds: int) -> float | None:
        """A waiting job is taken to be as long as those that finished, or those of `whole`."""
        runs, seconds, _ = self if self.runs else whole
        if growth > 0 and not runs:
            return None
        return round(max(self.busy_seconds + growth * seconds / max(runs, 1), 0) / step_seconds, 3)


def read_backlog(snapshot: Snapshot, window: Window, queue: str | None) -> BacklogReport:
    select = every if queue is None else Named([queue])
    rows = window.read(snapshot, BACKLOG, select)
    with_step_before = replace(window, start=window.start - window.step_seconds)
    levels = dict(_by_step(with_step_before.read(snapshot, LEVELS, select), LEVELS, window))
    work = _read_work(snapshot, window, {name for (name,) in rows.names})
    queues = tuple(
        _queue(name, steps, levels.get(name, {}), work[name], window)
        for name, steps in _by_step(rows, BACKLOG, window)
    )
    return BacklogReport(queues=queues, **window.header(rows.warnings))


def _by_step(rows: Rows, table: Table, window: Window) -> Iterator[tuple[str, dict[int, Any]]]:
    step_at = rows.at - (rows.at - window.start) % window.step_seconds
    starts = np.flatnonzero(np.diff(step_at, prepend=-1) | np.diff(rows.series, prepend=-1))
    merged = [
        (np.maximum if field.merge == "max" else np.add).reduceat(rows.column(field.name), starts)
        for field in table.fields
    ]
    steps: list[dict[int, Any]] = [{} for _ in rows.names]
    columns = [column.tolist() for column in (rows.series[starts], step_at[starts], *merged)]
    for series, at, *values in zip(*columns, strict=True):
        steps[series][at] = values
    return zip((name for (name,) in rows.names), steps, strict=True)


def _read_work(snapshot: Snapshot, window: Window, queues: set[str]) -> dict[str, dict[int, _Work]]:
    numbers, steps = {name: number for number, name in enumerate(queues)}, window.steps
    details, parts = (ERRORS, NESTED), [_spread(window, *_running(snapshot, numbers))]
    for rows in snapshot.read_parts(JOBS, *window.span, lambda n: n[QUEUE] in queues, details):
        # A run inside another has the other's slot.
        slot_us = rows.column("total_us") + rows.added(ERRORS, "run_us")
        slot_us -= rows.added(NESTED, "total_us") + rows.added(NESTED, "failed_us")
        queue, runs = number_names(rows, QUEUE, numbers), successes_in(rows) + errors_in(rows)
        cells = queue * len(steps) + (rows.at - window.start) // window.step_seconds
        # A row tells only in which step its runs ended. The longest may be unlike the others.
        ends = (rows.at + np.minimum(rows.at + window.tier.step_seconds, window.now)) / 2
        longest_us, busy_us = np.minimum(rows.column("longest_us"), slot_us), slot_us.copy()
        for us, count in (longest_us, runs > 0), (slot_us - longest_us, runs - (longest_us > 0)):
            seconds = us / 1e6 / np.maximum(count, 1)
            long = np.flatnonzero(seconds > ends - rows.at)
            busy_us[long] -= us[long]
            parts.append(_spread(window, queue[long], ends[long], seconds[long], count[long]))
        parts.append(merge_by_key(cells, {"runs": runs, "us": slot_us, "busy_us": busy_us}))
    sums, names = combine(parts), list(numbers)
    work: dict[str, dict[int, _Work]] = defaultdict(dict)
    columns = sums.keys, sums["runs"], sums["us"] / 1e6, sums["busy_us"] / 1e6
    for cell, *values in zip(*(each.tolist() for each in columns), strict=True):
        work[names[cell // len(steps)]][steps[cell % len(steps)]] = _Work(*values)
    return work


def _running(snapshot: Snapshot, numbers: dict[str, int]) -> Any:
    """Return the runs in progress, as `_spread` takes them."""
    spans = []
    for worker in snapshot.live.workers(snapshot.now):
        own = [(queue, age_seconds, 1) for _, queue, _, _, age_seconds, *_ in worker.running]
        # A large pool lists only its oldest runs.
        own += [(queue, age / 2, worker.unlisted_runs) for queue, age, _ in own[-1:]]
        spans += [(numbers[q], worker.seen_at, *more) for q, *more in own if q in numbers]
    return np.array(spans).reshape(-1, 4).T


def _spread(window: Window, queues: Any, ends: Any, seconds: Any, runs: Any) -> Groups:
    """Give each step its part of runs that lasted these `seconds`, up to these `ends`."""
    ends, step_count = (ends - window.start) / window.step_seconds, len(window.steps)
    starts = np.maximum(ends - seconds / window.step_seconds, 0)
    counts = np.maximum(np.ceil(np.minimum(ends, step_count)) - starts // 1, 0).astype(int)
    each = np.repeat(np.arange(len(counts)), counts)
    step = starts[each] // 1 + np.arange(len(each)) - (counts.cumsum() - counts)[each]
    share = np.minimum(ends[each], step + 1) - np.maximum(starts[each], step)
    busy_us = (share * runs[each] * window.step_seconds * 1e6).astype(np.int64)
    return merge_by_key((queues[each] * step_count + step).astype(np.int64), {"busy_us": busy_us})


def _total(parts: Any) -> _Work:
    return _Work(*map(sum, zip(*parts, strict=True)))


def _queue(
    name: str, steps: dict[int, Any], levels: dict[int, Any], work: dict[int, _Work], window: Window
) -> QueueBacklog:
    depths = {at: level[0] % 2**DEPTH_BITS - 1 for at, level in levels.items()}
    step_seconds, whole = window.step_seconds, _total(work.values())
    points, growths = [], {}
    for at, (depth, age_ms, busy, slots) in steps.items():
        done, arrived, needed = work.get(at, _Work()), None, None
        if at in depths and at - step_seconds in depths:
            growth = depths[at] - depths[at - step_seconds]
            arrived = max(done.runs + growth, 0)
            if at + step_seconds <= window.now:
                growths[at], needed = growth, done.slots_needed(growth, whole, step_seconds)
        points.append(
            BacklogPoint(
                at=instant(at),
                depth=depth - 1,
                oldest_age_seconds=(age_ms - 1) / 1000 if age_ms else None,
                busy_share=round(busy / slots, 4) if slots else None,
                arrived=arrived,
                finished=done.runs,
                slots=levels[at][1] - 1 if at in levels and levels[at][1] else None,
                slots_needed=needed,
            )
        )
    recent_from = min(window.stop, window.now) // step_seconds * step_seconds - RECENT_SECONDS
    growths = {at: growth for at, growth in growths.items() if at + step_seconds > recent_from}
    depth = depths[max(depths)] if depths else None
    if not growths or depth is None:
        return QueueBacklog(queue=name, points=tuple(points), last_depth=depth)
    growth, seconds = sum(growths.values()), len(growths) * step_seconds
    done = _total(work.get(at, _Work()) for at in growths)
    return QueueBacklog(
        queue=name,
        points=tuple(points),
        last_depth=depth,
        arrived_per_minute=round(max(done.runs + growth, 0) * 60 / seconds, 3),
        finished_per_minute=round(done.runs * 60 / seconds, 3),
        slots_needed=done.slots_needed(growth, whole, seconds),
        drain_seconds=round(depth * seconds / -growth, 1) if growth < 0 < depth else None,
    )
