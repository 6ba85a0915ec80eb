"""Each class's sums in each step, as matrices. Steps get longer with distance from a focus."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from histostore.buckets import BUCKET_COUNT, FAST_BUCKETS, FINE_EDGES_SECONDS, SLOW_BUCKETS
from histostore.detect.numbers import TAIL_FACTOR
from histostore.query.summaries import JOB_CLASS, errors_in, number_names
from histostore.storage.connection import Connection, batched
from histostore.storage.read.attachments import LastRuns, last_runs
from histostore.storage.read.index import Named
from histostore.storage.read.rows import Rows
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.job_tables import EXPECTED, EXPECTED_LOGS, FAST, LOGGED, SKIPS, SLOW
from histostore.storage.schema.tables import HOURS, JOBS, MINUTES, TEN_MINUTES, Tier

Floats = NDArray[np.floating[Any]]

# So many classes' pasts are in memory at once, however many there are.
_CLASSES_PER_PART = 100
# Up to this many classes cost so little to read that nothing of them is kept between checks.
FEW_CLASSES = 20
# Runs seldom arrive an hour late, so a reader keeps older steps, for ten minutes at most.
_SETTLED_SECONDS, _KEPT_SECONDS = 3600, 600
# About so many classes fit. A read of more would only take the room of those that are read often.
_KEPT_BYTES, _KEPT_CLASSES = 16_000_000, 600

COLUMNS = (
    *("successes", "seconds", "logs", "squares", "tail"),
    *("errors", "failures", "expected", "polls", "skipped"),
    *("logged", "expected_logs", "watched"),
    *("cpu_runs", "cpu_seconds", "wait_runs", "wait_seconds"),
)

_EDGES = np.log(FINE_EDGES_SECONDS)
_LOGS = np.array([_EDGES[0] - 0.2, *(_EDGES[1:] + _EDGES[:-1]) / 2, _EDGES[-1] + 0.2], np.float32)
_PER_RUN = np.array([np.ones_like(_LOGS), _LOGS, _LOGS**2, np.exp(_LOGS)])
_COARSE = slice(FAST_BUCKETS[-1], SLOW_BUCKETS[0] + 1)


class Stretch(NamedTuple):
    """Whole steps of one tier, from `start` up to `stop`."""

    tier: Tier
    start: int
    stop: int


Plan = Sequence[Stretch]


@dataclass(frozen=True)
class Sums:
    """Each column has a row for each name, and a sum for each step between `edges`."""

    names: Sequence[str]
    edges: Floats
    columns: dict[str, Floats]

    def __getitem__(self, column: str) -> Floats:
        return self.columns[column]

    def total(self, *columns: str) -> Floats:
        return reduce(np.add, map(self.columns.__getitem__, columns))

    @cached_property
    def runs(self) -> Floats:
        """Every sign that work was sent, whatever became of it."""
        return self.total("successes", "errors", "expected", "skipped")

    def mean_seconds(self, steps: slice) -> float:
        return float(self["seconds"][steps].sum() / max(self["successes"][steps].sum(), 1))

    def of(self, row: int) -> Sums:
        """Return one class, whose columns have one dimension."""
        columns = {name: values[row] for name, values in self.columns.items()}
        return Sums([self.names[row]], self.edges, columns)


class _Past(NamedTuple):
    """One class's sums in a stretch, for those `columns` that are not all zero."""

    stretch: Stretch
    columns: NDArray[np.intp]
    values: Floats


@dataclass
class _Pasts:
    version: object
    by_class: dict[tuple[int, str], _Past] = field(default_factory=dict)  # and length of step
    size_bytes: int = 0


_pasts_by_reader: WeakKeyDictionary[Connection, _Pasts] = WeakKeyDictionary()


@dataclass
class Source:
    """Reads sums from the store, and notes the warnings that it meets."""

    store: Snapshot
    warnings: dict[str, None] = field(default_factory=dict)

    @cached_property
    def last(self) -> dict[str, LastRuns]:
        return last_runs(self.store)

    @cached_property
    def last_by_series(self) -> dict[tuple[str, ...], float]:
        """When each class last ran on each queue. A retry or a skip is known only by its minute."""
        found: dict[tuple[str, ...], float] = {}
        for table in (JOBS, SKIPS):
            for series, minute in self.store.index(table, 0).items():
                at = self.last.get(series.names[JOB_CLASS], LastRuns()).ended_at
                at = at if 0 <= at - minute < 60 else min(minute + 59, self.store.now)
                found[series.names] = max(found.get(series.names, 0), at)
        return found

    @cached_property
    def queues_of(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for job_class, queue in sorted(self.last_by_series):
            found[job_class].append(queue)
        return found

    @cached_property
    def last_run_at(self) -> dict[str, float]:
        found = {name: last.ended_at for name, last in self.last.items()}
        for names, at in self.last_by_series.items():
            found[names[JOB_CLASS]] = max(found.get(names[JOB_CLASS], 0), at)
        return dict(sorted(found.items()))

    def plan(self, start: float, stop: float, until: float = 0) -> list[Stretch]:
        """Plan the finest steps kept from `start` to `stop`, the past before, and on `until`."""
        hours, tens, minutes = map(self.store.kept_since, (HOURS, TEN_MINUTES, MINUTES))
        now = self.store.now
        end = min(stop, now) // 60 * 60 + 60
        fine_start = min(max(start // 600, math.ceil(minutes / 600)) * 600, _up(end, 600))
        fine_stop = end if stop >= now else min(_up(end, 600), now // 60 * 60 + 60)
        tens_start = min(_up(tens, 3600), min(max(start, tens), fine_start - 600) // 3600 * 3600)
        stretches = (
            (HOURS, _up(hours, 3600), tens_start),
            (TEN_MINUTES, tens_start, fine_start),
            (MINUTES, fine_start, fine_stop),
            (TEN_MINUTES, _up(fine_stop, 600), _up(min(until, now), 600)),
        )
        return [Stretch(tier, int(a), int(b)) for tier, a, b in stretches if a < b]

    def parts(self, plan: Plan, names: Sequence[str]) -> Iterator[Sums]:
        read = self.read_whole if len(names) <= _KEPT_CLASSES else self.read
        return (read(plan, some) for some in batched(names, _CLASSES_PER_PART))

    def read(self, plan: Plan, names: Sequence[str], *, is_fine: bool = True) -> Sums:
        """Add up each class's queues. The finer buckets of very short and long runs cost more."""
        return self._as_sums(self._from_rows(plan, plan, names, is_fine), plan, names)

    def read_whole(self, plan: Plan, names: Sequence[str]) -> Sums:
        """Likewise for a plan with the whole past, which the reader keeps for its next reads."""
        if len(self.last_run_at) <= FEW_CLASSES:
            return self.read(plan, names)
        version = self.store.now // _KEPT_SECONDS, self.store.state.first_at
        pasts = _pasts_by_reader.get(self.store.connection)
        if not pasts or pasts.version != version:
            pasts = _pasts_by_reader[self.store.connection] = _Pasts(version)
        settled = int(self.store.now - _SETTLED_SECONDS) // 600 * 600
        old = [each for each in within(plan, 0, settled) if each.tier is not MINUTES]
        fresh = [each for each in plan if each.tier is MINUTES]
        fresh += [each for each in within(plan, settled) if each.tier is not MINUTES]
        values, edges = self._from_rows(plan, fresh, names), edges_of(plan)
        for tier, start, stop in old:
            # Each deploy's plan ends elsewhere, so all settled steps of ten minutes are read.
            whole = Stretch(tier, start, stop if tier is HOURS else settled)
            first, count = edges.searchsorted(start), (stop - start) // tier.step_seconds
            for row, past in enumerate(self._recall(pasts, whole, stop, names)):
                skipped = (start - past.stretch.start) // tier.step_seconds
                own = past.values[:, skipped : skipped + count]
                values[past.columns, row, first : first + count] = own
        return self._as_sums(values, plan, names)

    def _recall(
        self, pasts: _Pasts, whole: Stretch, stop: int, names: Sequence[str]
    ) -> list[_Past]:
        """Return each class's past from the stretch's start until `stop` at least."""
        step, found = whole.tier.step_seconds, {}
        for name in names:
            past = pasts.by_class.get((step, name))
            if past and past.stretch.start <= whole.start and stop <= past.stretch.stop:
                found[name] = past
        missing = [name for name in names if name not in found]
        values = self._from_rows([whole], [whole], missing)
        for row, name in enumerate(missing):
            columns = np.flatnonzero(values[:, row].any(axis=1))
            found[name] = past = _Past(whole, columns, values[columns, row])
            # What has a warning is read again, so that the warning is given again.
            if pasts.size_bytes < _KEPT_BYTES and not self.warnings:
                pasts.by_class[step, name] = past
                pasts.size_bytes += past.values.nbytes
        return [found[name] for name in names]

    def _from_rows(
        self, plan: Plan, stretches: Plan, names: Sequence[str], is_fine: bool = True
    ) -> Floats:
        """Return the plan's sums by column, class and step, with only these stretches filled."""
        edges, numbers = edges_of(plan), {name: number for number, name in enumerate(names)}
        values = np.zeros((len(COLUMNS), len(names), len(edges) - 1), np.float32)

        def add(rows: Rows, sums: dict[str, NDArray[Any]]) -> None:
            cells = number_names(rows, JOB_CLASS, numbers) * values.shape[2]
            cells += edges.searchsorted(rows.at)
            for name, own in sums.items():
                if own.any():
                    np.add.at(values[COLUMNS.index(name)].ravel(), cells, own.astype(np.float32))
            self.warnings.update(dict.fromkeys(rows.warnings))

        select, details = Named(names), (EXPECTED, LOGGED, EXPECTED_LOGS, *(FAST, SLOW) * is_fine)
        for tier, start, stop in stretches if names else ():
            for rows in self.store.read_parts(JOBS, tier, start, stop - 1, select, details):
                add(rows, _sums(rows))
            if self.store.index(SKIPS, start, select):
                rows = self.store.read(SKIPS, tier, start, stop - 1, select)
                add(rows, {"skipped": rows.column("skipped")})
        return values

    def _as_sums(self, values: Floats, plan: Plan, names: Sequence[str]) -> Sums:
        columns, edges = dict(zip(COLUMNS, values, strict=True)), edges_of(plan)
        # Released workers do not notice what is logged, so their steps tell nothing of it.
        first = edges.searchsorted(self.store.state.released_write_at, "right")
        columns["watched"][:, first:] = columns["successes"][:, first:]
        columns["logged"][:, :first] = columns["expected_logs"][:, :first] = 0
        return Sums(names, edges, columns)


def within(plan: Plan, start: float, stop: float = math.inf) -> list[Stretch]:
    """Keep the steps that hold any of this time."""
    cut = (
        (tier, max(a, start // tier.step_seconds * tier.step_seconds), min(b, stop))
        for tier, a, b in plan
    )
    return [Stretch(tier, int(a), _up(b, tier.step_seconds)) for tier, a, b in cut if a < b]


def edges_of(plan: Plan) -> Floats:
    starts = (np.arange(start, stop, tier.step_seconds) for tier, start, stop in plan)
    return np.concatenate([*starts, [plan[-1].stop]]).astype(float)


def _up(at: float, step_seconds: int) -> int:
    return math.ceil(at / step_seconds) * step_seconds


def _sums(rows: Rows) -> dict[str, NDArray[Any]]:
    """`errors` and `failures` leave out what is `expected`, of which `polls` are the retries."""
    histograms = np.zeros((len(rows), len(_LOGS)), np.float32)
    histograms[:, _COARSE] = rows.columns("bucket_0", BUCKET_COUNT)
    # Runs that have a finer bucket move there from the end bucket.
    for table, buckets, end in ((FAST, FAST_BUCKETS, -1), (SLOW, SLOW_BUCKETS, 0)):
        if table in rows.details:
            counts = rows.added_columns(table)
            histograms[:, buckets[end]] -= counts.sum(axis=1)
            histograms[:, buckets.start : buckets.stop] += counts
    expected_failures, polls = rows.added(EXPECTED, "failures"), rows.added(EXPECTED, "retries")
    return {
        **time_sums(histograms, rows.column("total_us") / 1e6),
        "errors": (errors_in(rows) - expected_failures - polls).clip(0),
        "failures": (rows.column("failures") - expected_failures).clip(0),
        "expected": expected_failures + polls,
        "logged": rows.added(LOGGED, "count"),
        "expected_logs": rows.added(EXPECTED_LOGS, "count"),
        "polls": polls,
        "cpu_runs": rows.column("cpu_count"),
        "cpu_seconds": rows.column("cpu_us") / 1e6,
        "wait_runs": rows.column("wait_count"),
        "wait_seconds": rows.column("wait_us") / 1e6,
    }


def time_sums(histograms: Floats, seconds: Floats) -> dict[str, Floats]:
    """Sum the logarithms of each step's run times, and their squares about the step's mean."""
    # No matrix product: that wakes the threads of BLAS, which then spin on every core.
    runs, logs, squares, implied = np.einsum("ij,kj->ki", histograms, _PER_RUN)
    mean = logs / runs.clip(1)
    # A run is set against the others of its step, so that a slow minute makes no tail.
    tail_from = mean + math.log(TAIL_FACTOR) * (runs - 1) / runs.clip(1) + 0.01
    return {
        "successes": runs,
        "seconds": seconds,
        # The exact total says where in their buckets the runs lie.
        "logs": logs + runs * np.log(seconds.clip(1e-6) / implied.clip(1e-6)),
        "squares": (squares - logs * mean).clip(0),
        "tail": np.einsum("ij,ij->i", histograms, tail_from.astype(np.float32)[:, None] < _LOGS),
    }
