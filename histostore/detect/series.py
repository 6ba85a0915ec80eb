"""Each class's sums in each step, as matrices. Steps get longer with distance from a focus."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from histostore.buckets import BUCKET_COUNT, FAST_BUCKETS, FINE_EDGES_SECONDS, SLOW_BUCKETS
from histostore.detect.numbers import TAIL_FACTOR
from histostore.query.summaries import JOB_CLASS
from histostore.storage.read.index import Index
from histostore.storage.read.rows import Rows
from histostore.storage.read.single_runs import LastRuns
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.job_tables import EXPECTED, FAST, LOGGED, SKIPS, SLOW
from histostore.storage.schema.tables import HOURS, JOBS, MINUTES, TEN_MINUTES, Table, Tier

Floats = NDArray[np.floating[Any]]

# So many classes' pasts are in memory at once, however many there are.
CLASSES_PER_PART = 200

_EDGES = np.log(FINE_EDGES_SECONDS)
_LOGS = np.array([_EDGES[0] - 0.2, *(_EDGES[1:] + _EDGES[:-1]) / 2, _EDGES[-1] + 0.2], np.float32)
_PER_RUN = np.array([np.ones_like(_LOGS), _LOGS, _LOGS**2, np.exp(_LOGS)]).T
_COARSE = slice(FAST_BUCKETS[-1], SLOW_BUCKETS[0] + 1)


class Stretch(NamedTuple):
    """Whole steps of one tier, from `start` up to `stop`."""

    tier: Tier
    start: int
    stop: int


Plan = Sequence[Stretch]


@dataclass(frozen=True)
class Series:
    """Each column has a row for each name, and a sum for each step between `edges`."""

    names: Sequence[str]
    edges: Floats
    columns: dict[str, Floats]

    def __getitem__(self, column: str) -> Floats:
        return self.columns[column]

    def total(self, *columns: str) -> Floats:
        return np.asarray(sum(self.columns[column] for column in columns))

    @property
    def runs(self) -> Floats:
        """Every sign that work was sent, whatever became of it."""
        return self.total("successes", "errors", "expected", "skipped")

    def mean_seconds(self, steps: slice) -> float:
        return float(self["seconds"][steps].sum() / max(self["successes"][steps].sum(), 1))

    def of(self, row: int) -> Series:
        """Return one class, whose columns have one dimension."""
        columns = {name: values[row] for name, values in self.columns.items()}
        return replace(self, names=[self.names[row]], columns=columns)


@dataclass
class Source:
    """Reads series from the store, and notes the warnings that it meets."""

    store: Snapshot
    warnings: dict[str, None] = field(default_factory=dict)

    @cached_property
    def last(self) -> dict[str, LastRuns]:
        return self.store.runs.last()

    @cached_property
    def _last_ended_at(self) -> dict[str, float]:
        return {
            name: max(success or 0, failure or 0) for name, (success, failure) in self.last.items()
        }

    @cached_property
    def _skips(self) -> Index:
        return self.store.index(SKIPS, 0)

    @cached_property
    def last_by_series(self) -> dict[tuple[str, ...], float]:
        """When each class last ran on each queue. A retry or a skip is known only by its minute."""
        found: dict[tuple[str, ...], float] = {}
        for series, minute in (*self.store.index(JOBS, 0).items(), *self._skips.items()):
            at = self._last_ended_at.get(series.names[JOB_CLASS], 0)
            at = at if 0 <= at - minute < 60 else min(minute + 59, self.store.now)
            found[series.names] = max(found.get(series.names, 0), at)
        return found

    @cached_property
    def last_run_at(self) -> dict[str, float]:
        found = dict(self._last_ended_at)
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

    def parts(self, plan: Plan, names: Sequence[str]) -> Iterator[Series]:
        for first in range(0, len(names), CLASSES_PER_PART):
            yield self.read(plan, names[first : first + CLASSES_PER_PART])

    def read(self, plan: Plan, names: Sequence[str], *, is_fine: bool = True) -> Series:
        """Add up each class's queues. The finer buckets of very short and long runs cost more."""
        edges = edges_of(plan)
        numbers = {name: number for number, name in enumerate(names)}
        shape = len(names), len(edges) - 1
        columns: dict[str, Floats] = defaultdict(lambda: np.zeros(shape, np.float32))
        tables: list[tuple[Table, tuple[Table, ...]]] = [
            (JOBS, (EXPECTED, LOGGED, *(FAST, SLOW) * is_fine))
        ]
        tables += [(SKIPS, ())] * any(each.names[JOB_CLASS] in numbers for each in self._skips)
        for tier, start, stop in plan if names else ():
            for table, details in tables:
                for rows in self.store.read_parts(
                    table, tier, start, stop - 1, lambda each: each[JOB_CLASS] in numbers, details
                ):
                    classes = np.array([numbers[each[JOB_CLASS]] for each in rows.names], int)
                    cells = classes[rows.series] * shape[1] + edges.searchsorted(rows.at)
                    sums = _sums(rows) if table is JOBS else {"skipped": rows.column("skipped")}
                    for name, values in sums.items():
                        if values.any():
                            np.add.at(columns[name].ravel(), cells, values.astype(np.float32))
                self.warnings.update(dict.fromkeys(rows.problems))
        # Released workers do not notice what is logged, so their steps tell nothing of it.
        is_watched = edges[:-1] > self.store.state.released_write_at
        columns["watched"] = columns["successes"] * is_watched
        columns["logged"] *= is_watched
        return Series(names, edges, {name: columns[name] for name in COLUMNS})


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


COLUMNS = (
    *("successes", "seconds", "logs", "squares", "tail"),
    *("errors", "failures", "expected", "polls", "skipped", "logged", "watched"),
    *("cpu_runs", "cpu_seconds", "wait_runs", "wait_seconds"),
)


def _sums(rows: Rows) -> dict[str, NDArray[Any]]:
    """`errors` and `failures` leave out what is `expected`, of which `polls` are the retries."""
    histograms = np.zeros((len(rows), len(_LOGS)), np.float32)
    histograms[:, _COARSE] = rows.columns("bucket_0", BUCKET_COUNT)
    expected = np.zeros((len(rows), 2), np.int64)
    logged = np.zeros(len(rows), np.int64)
    for table, (detail, matches) in rows.details.items():
        if table is LOGGED:
            np.add.at(logged, matches, detail.column("count") * (matches >= 0))
            continue
        counts = detail.columns(table.fields[0].name, len(table.fields))[matches >= 0]
        own = matches[matches >= 0]
        if table is EXPECTED:
            expected[own] = counts
        else:
            # Runs that have a finer bucket move there from the end bucket.
            buckets, end = (FAST_BUCKETS, -1) if table is FAST else (SLOW_BUCKETS, 0)
            histograms[own, buckets[end]] -= counts.sum(axis=1)
            histograms[own, buckets.start : buckets.stop] += counts
    failures, retries = rows.column("failures"), rows.column("retries")
    return {
        **time_sums(histograms, rows.column("total_us") / 1e6),
        "errors": (failures + retries - expected.sum(axis=1)).clip(0),
        "failures": (failures - expected[:, 0]).clip(0),
        "expected": expected.sum(axis=1),
        "logged": logged,
        "polls": expected[:, 1],
        "cpu_runs": rows.column("cpu_count"),
        "cpu_seconds": rows.column("cpu_us") / 1e6,
        "wait_runs": rows.column("wait_count"),
        "wait_seconds": rows.column("wait_us") / 1e6,
    }


def time_sums(histograms: Floats, seconds: Floats) -> dict[str, Floats]:
    """Sum the logarithms of each step's run times, and their squares about the step's mean."""
    runs, logs, squares, implied = (histograms @ _PER_RUN).T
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
