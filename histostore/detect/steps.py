"""Each class's figures step by step, as matrices of classes by steps."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histostore.buckets import BUCKET_COUNT, FAST_BUCKETS, FINE_EDGES_SECONDS, SLOW_BUCKETS
from histostore.query.jobs import Select
from histostore.query.results import Summary
from histostore.query.summaries import JOB_CLASS, Groups, Integers, combine, group, number_names
from histostore.storage.read.store import Store
from histostore.storage.schema.job_tables import DETAILS
from histostore.storage.schema.tables import JOBS, Tier

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_EDGES = np.log(FINE_EDGES_SECONDS)
_LOG_MIDDLES = np.array([_EDGES[0] - 0.2, *(_EDGES[1:] + _EDGES[:-1]) / 2, _EDGES[-1] + 0.2])
_MIDDLES = np.exp(_LOG_MIDDLES)
_RUNS_FOR_A_SHAPE = 600
_SHIFTS = np.linspace(-6, 6, 49)
# For a usual run, another run and a shift: how far the other, shifted back, is still the slower
# (-1 to 1). The curve is soft so that runs which creep over a bucket's edge make no jump.
_SLOWER = np.tanh(
    (_LOG_MIDDLES[None, :, None] - _LOG_MIDDLES[:, None, None] - _SHIFTS[None, None, :]) / 0.5
)


class Figure(NamedTuple):
    """The logarithm of a figure in each step, and its variance by chance: infinite with no runs."""

    values: Floats
    variances: Floats


@dataclass(frozen=True)
class Steps:
    """`cells` has a group for each class and step with runs, keyed class * count + step."""

    names: list[str]
    start: int
    step_seconds: int
    count: int
    cells: Groups
    warnings: list[str]

    @classmethod
    def read(
        cls, store: Store, tier: Tier, start: float, end: float, select: Select | None = None
    ) -> Steps:
        """Read the steps that hold any of the time from `start` up to `end`, adding queues."""
        step = tier.step_seconds
        start = int(start // step) * step
        count = max(math.ceil((end - start) / step), 1)
        numbers: dict[str, int] = {}
        parts = []
        for rows in store.read_parts(JOBS, tier, start, start + count * step - 1, select, DETAILS):
            classes = number_names(rows, JOB_CLASS, numbers)
            parts.append(group(rows, classes * count + (rows.at - start) // step))
        return cls(list(numbers), start, step, count, combine(parts), rows.problems)

    def index(self, at: float) -> int:
        return int((at - self.start) // self.step_seconds)

    def matrix(self, of_cells: NDArray[np.number]) -> Floats:
        matrix = np.zeros(len(self.names) * self.count)
        matrix[self.cells.keys] = of_cells
        return matrix.reshape(len(self.names), self.count)

    def column(self, name: str) -> Floats:
        return self.matrix(self.cells.columns[name])

    @cached_property
    def successes(self) -> Floats:
        return self.matrix(self.cells.histograms.sum(axis=1))

    @cached_property
    def failed(self) -> Floats:
        """Failures and retries."""
        return self.column("failures") + self.column("retries")

    @cached_property
    def runs(self) -> Floats:
        return self.successes + self.failed

    def merged(self, span: slice) -> Groups:
        """Merge a span's steps into one group for each class that ran, keyed by its number."""
        steps = self.cells.keys % self.count
        kept = take(self.cells, (span.start <= steps) & (steps < span.stop))
        return combine([replace(kept, keys=kept.keys // self.count)])

    def by_class(self) -> dict[str, Groups]:
        """Return each class's steps with runs, keyed by their start."""
        starts = self.start + self.cells.keys % self.count * self.step_seconds
        cells = replace(self.cells, keys=starts)
        parts = (take(cells, slice(*bounds)) for bounds in pairwise(self._bounds))
        return dict(zip(self.names, parts, strict=True))

    @cached_property
    def _bounds(self) -> list[int]:
        return list(np.searchsorted(self.cells.keys, np.arange(len(self.names) + 1) * self.count))

    def _finest_histograms(self) -> Floats:
        """Use the fine buckets for each class whose steps all have them, and else the 26."""
        histograms, classes = (
            self.cells.fine_histograms().astype(float),
            self.cells.keys // self.count,
        )
        is_coarse = np.isin(classes, classes[~self.cells.is_fine()])
        histograms[is_coarse] = 0
        histograms[is_coarse, FAST_BUCKETS[-1] : SLOW_BUCKETS[0] + 1] = self.cells.histograms[
            is_coarse
        ]
        return histograms

    def time_figures(self, usual: slice) -> tuple[Figure, Figure, Figure]:
        """Return the typical run time, the mean, and the mean CPU.

        The typical time is the shift that would make a step's runs rank level with those of the
        `usual` steps (Hodges and Lehmann). Neither a long tail nor a second hump unsettles it.
        """
        histograms = self._finest_histograms()
        # A quiet class takes in earlier steps, until its shape is known.
        is_usual = np.zeros(self.successes.shape, bool)
        later_runs = self.successes[:, usual.stop - 1 :: -1].cumsum(axis=1)[:, ::-1]
        is_usual[:, : usual.stop] = later_runs - self.successes[:, : usual.stop] < _RUNS_FOR_A_SHAPE
        is_usual[:, usual] = True
        is_usual = is_usual.ravel()[self.cells.keys]
        shifts = np.zeros(len(histograms))
        rank_variances, mean_variances = np.ones((2, len(self.names)))
        for number, (first, last) in enumerate(pairwise(self._bounds)):
            own = histograms[first:last]
            shares = is_usual[first:last] @ own
            if total := shares.sum():
                shifts[first:last], rank_variances[number] = _rank_shifts(own, shares / total)
                pooled = own.sum(axis=0) / own.sum()
                mean_variances[number] = pooled @ _MIDDLES**2 / (pooled @ _MIDDLES) ** 2 - 1

        seconds = np.maximum(self.column("total_us"), 1) / 1e6
        # The exact total says where in their buckets the runs lie.
        within = np.log(seconds / np.maximum(self.matrix(histograms @ _MIDDLES), 1e-6))
        cpu_runs = self.column("cpu_count")
        cpu_seconds = np.maximum(self.column("cpu_us"), 1) / 1e6

        def figure(values: Floats, run_variances: Floats, runs: Floats) -> Figure:
            with np.errstate(divide="ignore"):
                return Figure(values, (run_variances[:, None] + 0.01) / runs)

        return (
            figure(self.matrix(shifts) + within, rank_variances, self.successes),
            figure(np.log(seconds / np.maximum(self.successes, 1)), mean_variances, self.successes),
            figure(np.log(cpu_seconds / np.maximum(cpu_runs, 1)), mean_variances, cpu_runs),
        )


def take(groups: Groups, wanted: slice | Flags) -> Groups:
    columns = {name: values[wanted] for name, values in groups.columns.items()}
    return Groups(groups.keys[wanted], groups.histograms[wanted], columns)


def runs_of(groups: Groups) -> Integers:
    failed = groups.columns["failures"] + groups.columns["retries"]
    return np.asarray(groups.histograms.sum(axis=1) + failed)


def steps_holding(runs: Integers | Floats, wanted_runs: int, fewest_steps: int) -> int:
    """How many of the first steps it takes to have this many runs."""
    return max(int(np.searchsorted(runs.cumsum(), wanted_runs)) + 1, fewest_steps)


class Side(NamedTuple):
    """Some runs of one class."""

    summary: Summary
    histogram: tuple[int, ...]
    fine_histogram: tuple[int, ...] | None = None

    @classmethod
    def each(cls, groups: Groups, insights: bool) -> dict[int, Side]:
        parts = (groups.keys, groups.histograms, groups.fine_histograms(), groups.is_fine())
        return {
            key: cls(Summary(**figures), tuple(coarse), tuple(fine) if is_fine else None)
            for figures, key, coarse, fine, is_fine in zip(
                groups.figures(insights), *(part.tolist() for part in parts), strict=True
            )
        }

    @classmethod
    def whole(cls, groups: Groups, insights: bool) -> Side:
        merged = combine([replace(groups, keys=np.zeros_like(groups.keys))])
        return cls.each(merged, insights).get(0) or cls.empty(insights)

    @classmethod
    def empty(cls, insights: bool) -> Side:
        return cls(Summary(_insights=insights), (0,) * BUCKET_COUNT)


def _rank_shifts(histograms: Floats, usual_shares: Floats) -> tuple[Floats, float]:
    """Return each histogram's shift from the usual, and the variance that one run gives it."""
    slower = (usual_shares @ _SLOWER.reshape(len(_SLOWER), -1)).reshape(len(_SLOWER), -1)
    balance = histograms @ slower
    beyond = np.clip((balance > 0).sum(axis=1), 1, len(_SHIFTS) - 1)
    each = np.arange(len(balance))
    above, below = balance[each, beyond - 1], balance[each, beyond]
    spacing, none = _SHIFTS[1] - _SHIFTS[0], len(_SHIFTS) // 2
    between = np.clip(above / np.maximum(above - below, 1e-12), 0, 1)
    slope = usual_shares @ (slower[:, none - 1] - slower[:, none + 1]) / (2 * spacing)
    return _SHIFTS[beyond - 1] + spacing * between, usual_shares @ slower[:, none] ** 2 / slope**2
