"""Merge job rows into groups, and compute each group's figures."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histostore.buckets import BUCKET_COUNT, FAST_BUCKETS, SLOW_BUCKETS, UPPER_EDGES_SECONDS
from histostore.query.formats import CoarseEstimate
from histostore.query.percentiles import BOUNDS_US, FINE_BOUNDS_US, estimate_seconds
from histostore.storage.read.index import Named
from histostore.storage.read.rows import Integers, Rows
from histostore.storage.read.snapshot import Select, Snapshot, every
from histostore.storage.schema import job_tables
from histostore.storage.schema.job_tables import DETAILS, FAST, SKIPS, SLOW
from histostore.storage.schema.tables import JOBS, Tier

JOB_CLASS, QUEUE = 0, 1  # positions in the names of a series

_MICROSECONDS = 1e6
_MAXIMA = {field.name for field in JOBS.fields if field.merge == "max"}
# The columns that other tables add to a group, and their fields.
_DETAIL_COLUMNS = {
    job_tables.ERRORS: {"error_count": "count", "failed_us": "run_us"},
    job_tables.EXPECTED: {"expected_failures": "failures", "expected_retries": "retries"},
    job_tables.LOGGED: {"logged_errors": "count"},
    job_tables.NESTED: {"nested_us": "total_us", "nested_failed_us": "failed_us"},
}
# Each end bucket, the column that divides it, and the fine buckets in that column.
_ENDS = ((0, FAST.code, FAST_BUCKETS), (BUCKET_COUNT - 1, SLOW.code, SLOW_BUCKETS))
_WIDTHS = {"histograms": [BUCKET_COUNT]} | {name: [len(buckets)] for _, name, buckets in _ENDS}


@dataclass(frozen=True)
class Groups:
    """Merged rows: one entry in each array for each distinct key, keys ascending.

    Rows that were read with their details add the columns of ``_ENDS`` and ``_DETAIL_COLUMNS``.
    Older workers write none of these. A column that is absent reads as zeros.
    """

    keys: Integers
    columns: dict[str, Integers]

    def __getitem__(self, name: str) -> Integers:
        if name in self.columns:
            return self.columns[name]
        return np.zeros((len(self.keys), *_WIDTHS.get(name, ())), np.int64)

    @property
    def histograms(self) -> Integers:
        return self["histograms"]

    def fine_histograms(self) -> Integers:
        """Return the counts by ``FINE_EDGES_SECONDS``, which lack the ends of older workers."""
        return np.hstack([self[FAST.code], self.histograms[:, 1:-1], self[SLOW.code]])

    def listed_histograms(self) -> list[tuple[tuple[int, ...], tuple[int, ...] | None]]:
        """Return each group's histogram, and its fine one if that holds every run."""
        both = zip(self.histograms.tolist(), self.fine_histograms().tolist(), strict=True)
        return [((*own,), (*fine,) if sum(fine) >= sum(own) else None) for own, fine in both]

    def _whole_fine_histograms(self) -> Integers:
        """Let the runs that have a fine bucket stand for those of older workers too."""
        counts = self.fine_histograms()
        for end, _, buckets in _ENDS:
            cumulative = counts[:, buckets].cumsum(axis=1)
            scaled = cumulative * (self.histograms[:, [end]] / cumulative[:, -1:].clip(1))
            scaled[:, -1] = self.histograms[:, end]
            counts[:, buckets] = np.diff(np.rint(scaled), prepend=0)
        return counts

    def percentile_seconds(self, *percents: int) -> NDArray[Any]:
        """For each percent, return each group's estimate, or None if it has no success."""
        sizes = self["longest_us"], self["total_us"]
        fine = estimate_seconds(self._whole_fine_histograms(), percents, FINE_BOUNDS_US, *sizes)
        figures = _measured(fine, self.histograms.sum(axis=1) > 0)
        no_fast, no_slow = (
            (self.histograms[:, end] > 0) & ~self[name].any(axis=1) for end, name, _ in _ENDS
        )
        if (no_fast | no_slow).any():
            coarse = estimate_seconds(self.histograms, percents, BOUNDS_US, *sizes)
            is_small = no_fast & (coarse < UPPER_EDGES_SECONDS[0])
            is_large = no_slow & (coarse >= UPPER_EDGES_SECONDS[-1])
            figures[is_small] = np.array([*map(CoarseEstimate, coarse[is_small])], object)
            figures[is_large] = coarse[is_large]
        return figures

    def figures(self, insights: bool, *, across_classes: bool = False) -> list[dict[str, Any]]:
        """Return the keywords of a `Summary` for each group.

        Across classes, the time of a run inside another is in the outer run's already.
        """
        successes, errors = self.histograms.sum(axis=1), self["failures"] + self["retries"]
        are_errors_timed = (self["error_count"] > 0) | (errors == 0)
        total_us = self["total_us"] - self["nested_us"] * across_classes
        failed_us = self["failed_us"] - self["nested_failed_us"] * across_classes
        p50, p95, p99 = self.percentile_seconds(50, 95, 99)
        figures = {
            "executions": successes + errors,
            "successes": successes,
            "failures": self["failures"],
            "retries": self["retries"],
            "expected_failures": self["expected_failures"],
            "expected_retries": self["expected_retries"],
            "logged_errors": self["logged_errors"],
            "skipped": self["skipped"],
            "busy_seconds": (total_us + failed_us) / _MICROSECONDS,
            "total_seconds": total_us / _MICROSECONDS,
            "failed_seconds": _measured(failed_us / _MICROSECONDS, are_errors_timed),
            "nested_seconds": (self["nested_us"] + self["nested_failed_us"]) / _MICROSECONDS,
            "mean_seconds": _ratio(self["total_us"], successes * _MICROSECONDS),
            "max_seconds": _measured(self["longest_us"] / _MICROSECONDS, successes > 0),
            **{"p50_seconds": p50, "p95_seconds": p95, "p99_seconds": p99},
            "mean_wait_seconds": _ratio(self["wait_us"], self["wait_count"] * _MICROSECONDS),
            "failure_rate": _ratio(errors, successes + errors),
            "_insights": np.full(len(self.keys), insights),
        }
        if insights:
            figures |= {
                "mean_cpu_seconds": _ratio(self["cpu_us"], self["cpu_count"] * _MICROSECONDS),
                "cpu_share": _ratio(self["cpu_us"], self["cpu_run_us"]),
                # Peaks are stored one too high, so that zero can mean "not measured".
                "peak_memory_bytes": _measured(self["peak_bytes"] - 1, self["peak_bytes"] > 0),
                "heap_growth_bytes": _measured(self["heap_bytes"], self["heap_measured"] > 0),
            }
        by_group = zip(*(values.tolist() for values in figures.values()), strict=True)
        return [dict(zip(figures, values, strict=True)) for values in by_group]


# One group, with the key 0.
NO_RUNS = Groups(np.zeros(1, np.int64), {})


def read_groups(
    snapshot: Snapshot,
    spans: Iterable[tuple[Tier, float, float]],
    select: Select,
    keys_of: Callable[[Rows], Integers],
    *,
    sums_only: bool = False,
) -> tuple[Groups, list[str]]:
    """Merge by key the runs and skips of these tiers, starts and ends. Return the warnings too."""
    parts, warnings = [Groups(np.zeros(0, np.int64), {})], []
    for span in spans:
        # Each part shrinks to its groups before the next is fetched, so memory stays flat.
        for rows in snapshot.read_parts(JOBS, *span, select, DETAILS, sums_only=sums_only):
            parts.append(group(rows, keys_of(rows)))
        skips = snapshot.read(SKIPS, *span, select, sums_only=sums_only)
        parts.append(Groups(keys_of(skips), {"skipped": skips.column("skipped")}))
        warnings += rows.warnings + skips.warnings
    return combine(parts), warnings


def selecting(job_class: str | None, queue: str | None = None) -> Select:
    """Choose the series of one class and one queue. None stands for any."""
    if queue is None:
        return every if job_class is None else Named([job_class])
    return lambda names: job_class in (None, names[JOB_CLASS]) and queue == names[QUEUE]


def successes_in(rows: Rows) -> Integers:
    return np.asarray(rows.columns("bucket_0", BUCKET_COUNT).sum(axis=1, dtype=np.int64))


def errors_in(rows: Rows) -> Integers:
    return rows.column("failures") + rows.column("retries")


def group(rows: Rows, keys: Integers) -> Groups:
    """Merge the rows that share a key. `keys` has one integer for each row."""
    columns = {field.name: rows.column(field.name) for field in JOBS.fields[BUCKET_COUNT:]}
    columns["histograms"] = rows.columns("bucket_0", BUCKET_COUNT)
    for table in rows.details:
        if fields := _DETAIL_COLUMNS.get(table):
            columns |= {name: rows.added(table, field) for name, field in fields.items()}
        else:
            columns[table.code] = rows.added_columns(table)
    return merge_by_key(keys, columns)


def combine(parts: Sequence[Groups]) -> Groups:
    """Merge the groups that share a key, within the parts and across them."""
    names = {name for part in parts for name in part.columns}
    columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
    return merge_by_key(np.concatenate([part.keys for part in parts]), columns)


def merge_by_key(keys: Integers, columns: dict[str, Integers]) -> Groups:
    """Merge each column as the job row's field of its name is."""
    in_order = bool((keys[1:] >= keys[:-1]).all())
    # A slice spares a copy of every column in the usual case of rows grouped by series.
    order = slice(None) if in_order else np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    merged = {}
    for name, values in columns.items():
        merge = np.maximum if name in _MAXIMA else np.add
        merged[name] = merge.reduceat(values[order], starts, axis=0, dtype=np.int64)
    return Groups(keys[order][starts], merged)


def number_names(rows: Rows, position: int, numbers: dict[str, int]) -> Integers:
    """Return the number of each row's class or queue, adding the new ones to `numbers`."""
    of_series = [numbers.setdefault(names[position], len(numbers)) for names in rows.names]
    return np.array(of_series, dtype=np.int64)[rows.series]


def _measured(values: NDArray[Any], known: NDArray[np.bool_]) -> NDArray[Any]:
    figures = values.astype(object)
    figures[..., ~known] = None
    return figures


def _ratio(amounts: Integers, divisors: NDArray[Any]) -> NDArray[Any]:
    return _measured(amounts / np.maximum(divisors, 1), divisors > 0)
