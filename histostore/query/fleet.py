"""The fleet's memory and CPU, step by step: in total and for each supervisor."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histostore.query.results import Document, Report, instant, make
from histostore.query.window import Window
from histostore.storage.read.index import Named
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema import fleet_tables
from histostore.storage.schema.fleet_tables import FLEET, SAMPLE_EVENTS, Sample, usage_rows
from histostore.storage.schema.tables import HOURS, OTHER, TREND_MINUTES, Tier

# A grid has a line for each minute, or each hour, and a column for each field of FLEET.
Grid = NDArray[np.int64]

_IS_MAXIMUM = np.array([field.merge == "max" for field in FLEET.fields])
_LONGEST_VALIDITY_SECONDS = 2 * 3600
# The rest add up under (other), since each has a point for every step.
SUPERVISORS_LISTED = 100


@dataclass(frozen=True, kw_only=True)
class FleetPoint(Document):
    """Means over one step. A step without a sample has None throughout."""

    at: datetime
    memory_bytes: int | None
    cpu_cores: float | None
    supervisor_memory_bytes: int | None
    workers: float | None


@dataclass(frozen=True, kw_only=True)
class LatestUsage(Document):
    """The latest samples of a supervisor's running reporters, added up."""

    supervisor: str
    memory_bytes: int
    cpu_cores: float
    supervisor_memory_bytes: int | None
    workers: float


@dataclass(frozen=True, kw_only=True)
class SupervisorUsage(Document):
    """``state`` is as of now, whatever the window: ``running``, with its ``current`` usage; or
    ``stopped`` or ``silent``, ``since`` its last sample."""

    supervisor: str
    state: str
    since: datetime | None
    current: LatestUsage | None
    points: tuple[FleetPoint, ...]


@dataclass(frozen=True, kw_only=True)
class FleetReport(Report):
    points: tuple[FleetPoint, ...]
    supervisors: tuple[SupervisorUsage, ...]


def read_fleet(snapshot: Snapshot, window: Window) -> FleetReport:
    tier, rows = window.tier_of(FLEET), window.read(snapshot, FLEET)
    shape = (len(window.steps) * window.step_seconds // tier.step_seconds, len(FLEET.fields))
    grids: dict[str, Grid] = defaultdict(lambda: np.zeros(shape, np.int64))
    values = np.column_stack([rows.column(field.name) for field in FLEET.fields])
    lines = (rows.at - window.start) // tier.step_seconds
    largest_first = np.argsort(-np.bincount(rows.series, values[:, 0]), kind="stable")
    unlisted = {rows.names[series][0] for series in largest_first[SUPERVISORS_LISTED:]}
    for series, (supervisor,) in enumerate(rows.names):
        own = slice(*np.searchsorted(rows.series, [series, series + 1]))
        grid = grids[OTHER if supervisor in unlisted else supervisor]
        grid[lines[own]] = _merged(grid[lines[own]], values[own])
    warnings = list(rows.warnings)
    if tier is TREND_MINUTES:
        _redo_unfinished_minutes(grids, snapshot, window, warnings)

    total = np.zeros(shape, np.int64)
    for grid in grids.values():
        total = _merged(total, grid)
    instants = [instant(at) for at in window.steps]
    states = _states(snapshot, window, set(grids))
    supervisors = tuple(
        SupervisorUsage(supervisor=name, points=_points(grid, instants, tier), **states[name])
        for name, grid in sorted(grids.items())
    )
    points = _points(total, instants, tier)
    return FleetReport(points=points, supervisors=supervisors, **window.header(warnings))


def _states(snapshot: Snapshot, window: Window, supervisors: set[str]) -> dict[str, dict[str, Any]]:
    start, now, tier = window.start, snapshot.now, window.tier_of(FLEET)
    states: dict[str, dict[str, Any]] = {
        usage.supervisor: {"state": "running", "since": None, "current": usage}
        for usage in latest_usage(snapshot)
    }
    if unlisted := [own["current"] for name, own in states.items() if name not in supervisors]:
        states[OTHER] = {"state": "running", "since": None, "current": _added(OTHER, unlisted)}
    if not (ended := supervisors - states.keys()):
        return states
    rows = snapshot.read(FLEET, tier, start, now + 60, Named(ended))
    watched_until = (rows.at + rows.column("start_to_last_ms") * _edge_ms(tier) / 1000).tolist()
    # Rows and events are in time order, so each name keeps its latest.
    last = {rows.names[n][0]: at for n, at in zip(rows.series, watched_until, strict=True)}
    stopped = {name: at for at, name in snapshot.events(fleet_tables.STOP_EVENTS, start, now + 60)}
    for name in ended:
        last_at = last.get(name, start)
        state = "stopped" if stopped.get(name, 0) >= last_at - 1 else "silent"
        states[name] = {"state": state, "since": instant(int(last_at)), "current": None}
    return states


def latest_usage(snapshot: Snapshot) -> tuple[LatestUsage, ...]:
    """Return what each supervisor uses now. One with no running reporter is absent."""
    usages = defaultdict(list)
    for sample in _latest_of_running(_samples(snapshot, snapshot.now, []), snapshot.now):
        usages[sample.supervisor].append(sample.usage)
    return tuple(_added(supervisor, each) for supervisor, each in sorted(usages.items()))


def _added(supervisor: str, usages: list[Any]) -> LatestUsage:
    return LatestUsage(
        supervisor=supervisor,
        memory_bytes=round(sum(each.memory_bytes for each in usages)),
        cpu_cores=round(sum(each.cpu_cores for each in usages), 4),
        supervisor_memory_bytes=round(sum(u.supervisor_memory_bytes or 0 for u in usages)) or None,
        workers=round(sum(each.workers for each in usages), 2),
    )


def _samples(snapshot: Snapshot, valid_at: float, warnings: list[str]) -> list[Sample]:
    samples = []
    for at, text in snapshot.events(SAMPLE_EVENTS, valid_at, valid_at + _LONGEST_VALIDITY_SECONDS):
        try:
            samples.append(Sample.parse(at, text))
        except (ValueError, TypeError):
            warnings.append("A fleet sample is damaged in Redis, so the newest step may be low.")
    return samples


def _latest_of_running(samples: list[Sample], now: float) -> list[Sample]:
    latest = {sample.reporter: sample for sample in samples}
    return [each for each in latest.values() if each.valid_until >= now and not each.is_last]


def _redo_unfinished_minutes(
    grids: dict[str, Grid], snapshot: Snapshot, window: Window, warnings: list[str]
) -> None:
    """Keep the newest step from dipping while some reporters have yet to send their share.

    Each running reporter is taken to hold its latest usage up to the newest sample of any. Those
    minutes are built from the samples alone: rows and samples are not read at one instant, and
    adding to the rows could count a span twice.
    """
    now = snapshot.now
    running = _latest_of_running(_samples(snapshot, now, warnings), now)
    if not running:
        return
    oldest_kept = now - SAMPLE_EVENTS.retention_seconds(snapshot.settings) + 60
    first_minute = int(max(min(sample.end for sample in running), oldest_kept) // 60) * 60
    if first_minute > window.last_instant:
        return
    samples = _samples(snapshot, first_minute, warnings)
    running = _latest_of_running(samples, now)
    supervisors = {sample.supervisor for sample in running}
    if len(supervisors | grids.keys()) > SUPERVISORS_LISTED:
        supervisors &= grids.keys()
    newest = min(max((sample.end for sample in samples), default=now), now)
    spans = [(sample, sample.start, min(sample.end, newest)) for sample in samples]
    spans += [(sample, sample.end, newest) for sample in running]

    since = max(first_minute, window.start)
    for supervisor in supervisors:
        grids[supervisor][(since - window.start) // 60 :] = 0
    for sample, start, end in spans:
        if sample.supervisor in supervisors:
            grid = grids[sample.supervisor]
            for at, row in usage_rows(max(start, since), end, sample.usage):
                if (minute := (at - window.start) // 60) < len(grid):
                    grid[minute] = _merged(grid[minute], [row[f.name] for f in FLEET.fields])


def _merged(one: Grid, other: Grid | list[int]) -> Grid:
    return np.where(_IS_MAXIMUM, np.maximum(one, other), one + other)


def _edge_ms(tier: Tier) -> int:
    """The unit of the first and last instants that were watched: an hour's row has seconds."""
    return 1000 if tier is HOURS else 1


def _points(grid: Grid, instants: list[datetime], tier: Tier) -> tuple[FleetPoint, ...]:
    """Divide what was held by the time that anyone watched, not by the number of reporters.

    So two hosts side by side add up, and one that takes over from another does not.
    """
    column = {field.name: grid[:, position] for position, field in enumerate(FLEET.fields)}
    edges_ms = (column["first_to_end_ms"] + column["start_to_last_ms"]) * _edge_ms(tier)
    watched = np.maximum(edges_ms - tier.step_seconds * 1000, 0)
    watched_ms = watched.reshape(len(instants), -1).sum(axis=1)

    def mean(field: str, scale: float, digits: int | None = None) -> list[Any]:
        held = column[field].reshape(len(instants), -1).sum(axis=1, dtype=np.float64) * scale
        pairs = zip(held.tolist(), watched_ms.tolist(), strict=True)
        return [round(amount / ms, digits) if ms else None for amount, ms in pairs]

    means = mean("memory_kib_ms", 1024), mean("cpu_us", 0.001, 4)
    of_supervisors = [each or None for each in mean("supervisor_kib_ms", 1024)]
    return tuple(
        make(FleetPoint, dict(zip(FleetPoint.__annotations__, values, strict=True)))
        for values in zip(instants, *means, of_supervisors, mean("worker_ms", 1, 2), strict=True)
    )
