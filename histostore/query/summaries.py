"""Merge job rows into groups, and compute each group's figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histostore.buckets import BUCKET_COUNT, FAST_BUCKETS, SLOW_BUCKETS, UPPER_EDGES_SECONDS
from histostore.query.formats import CoarseEstimate
from histostore.query.percentiles import (
    BOUNDS_US,
    FINE_BOUNDS_US,
    estimate_seconds,
)
from histostore.storage.read.rows import Rows
from histostore.storage.schema.job_tables import ERRORS, EXPECTED, FAST, LOGGED, NESTED, SLOW
from histostore.storage.schema.tables import JOBS

Integers = NDArray[np.int64]

JOB_CLASS, QUEUE = 0, 1  # positions in the names of a series

_MICROSECONDS = 1e6
_MAXIMA = {field.name for field in JOBS.fields if field.merge == "max"}
# The columns that other tables add to a group, and their fields.
_DETAIL_COLUMNS = {
    ERRORS: {"error_count": "count", "failed_us": "run_us"},
    EXPECTED: {"expected_failures": "failures", "expected_retries": "retries"},
    LOGGED: {"logged_errors": "count"},
    NESTED: {"nested_us": "total_us", "nested_failed_us": "failed_us"},
}
# Each end bucket, the column that divides it, and the fine buckets in that column.
_ENDS = ((0, "fast", FAST_BUCKETS), (BUCKET_COUNT - 1, "slow", SLOW_BUCKETS))


@dataclass(frozen=True)
class Groups:
    """Merged rows: one entry in each array for each distinct key, keys ascending.

    Rows that were read with their details add the columns ``fast`` and ``slow``, which divide the
    end buckets, and those of ``_DETAIL_COLUMNS``. Older workers write none of these.
    """

    keys: Integers
    histograms: Integers
    columns: dict[str, Integers]

    def _detail(self, name: str, *width: int) -> Integers:
        return self.columns.get(name, np.zeros((len(self.keys), *width), np.int64))

    def fine_histograms(self) -> Integers:
        """Return the counts by ``FINE_EDGES_SECONDS``. They are whole only where `is_fine`."""
        fast, slow = (self._detail(name, len(buckets)) for _, name, buckets in _ENDS)
        return np.hstack([fast, self.histograms[:, 1:-1], slow])

    def is_fine(self) -> NDArray[np.bool_]:
        """Return whether the fine buckets hold every run, for each group."""
        return np.asarray(self.fine_histograms().sum(axis=1) >= self.histograms.sum(axis=1))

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
        sizes = self.columns["longest_us"], self.columns["total_us"]
        fine = estimate_seconds(self._whole_fine_histograms(), percents, FINE_BOUNDS_US, *sizes)
        figures = _measured(fine, self.histograms.sum(axis=1) > 0)
        no_fast, no_slow = (
            (self.histograms[:, end] > 0) & ~self._detail(name, len(buckets)).any(axis=1)
            for end, name, buckets in _ENDS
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
        column = self.columns
        successes = self.histograms.sum(axis=1)
        timed = successes > 0
        longest_us = column["longest_us"]
        failures_are_timed = (self._detail("error_count") > 0) | (
            column["failures"] + column["retries"] == 0
        )
        nested_us, nested_failed_us = self._detail("nested_us"), self._detail("nested_failed_us")
        total_us = column["total_us"] - nested_us * across_classes
        failed_us = self._detail("failed_us") - nested_failed_us * across_classes
        errors = column["failures"] + column["retries"]
        figures = {
            "executions": successes + errors,
            "failure_rate": _ratio(errors, successes + errors),
            "successes": successes,
            "failures": column["failures"],
            "retries": column["retries"],
            "expected_failures": self._detail("expected_failures"),
            "expected_retries": self._detail("expected_retries"),
            "logged_errors": self._detail("logged_errors"),
            "busy_seconds": (total_us + failed_us) / _MICROSECONDS,
            "total_seconds": total_us / _MICROSECONDS,
            "failed_seconds": _measured(failed_us / _MICROSECONDS, failures_are_timed),
            "nested_seconds": (nested_us + nested_failed_us) / _MICROSECONDS,
            "mean_seconds": _ratio(column["total_us"], successes * _MICROSECONDS),
            "max_seconds": _measured(longest_us / _MICROSECONDS, timed),
            "mean_wait_seconds": _ratio(column["wait_us"], column["wait_count"] * _MICROSECONDS),
            "_insights": np.full(len(self.keys), insights),
        }
        if "skipped" in column:
            figures["skipped"] = column["skipped"]
        percentiles = ("p50_seconds", "p95_seconds", "p99_seconds")
        figures.update(zip(percentiles, self.percentile_seconds(50, 95, 99), strict=True))
        if insights:
            figures |= {
                "mean_cpu_seconds": _ratio(column["cpu_us"], column["cpu_count"] * _MICROSECONDS),
                "cpu_share": _ratio(column["cpu_us"], column["cpu_run_us"]),
                # Peaks are stored one too high, so that zero can mean "not measured".
                "peak_memory_bytes": _measured(column["peak_bytes"] - 1, column["peak_bytes"] > 0),
                "heap_growth_bytes": _measured(column["heap_bytes"], column["heap_measured"] > 0),
            }
        by_group = zip(*(values.tolist() for values in figures.values()), strict=True)
        return [dict(zip(figures, values, strict=True)) for values in by_group]


def group(rows: Rows, keys: Integers) -> Groups:
    """Merge the rows that share a key. `keys` has one integer for each row."""
    columns = {field.name: rows.column(field.name) for field in JOBS.fields[BUCKET_COUNT:]}
    columns["histograms"] = rows.columns("bucket_0", BUCKET_COUNT)
    distinct, merged = merge_by_key(keys, columns)
    for table, (detail, matches) in rows.details.items():
        if table in _DETAIL_COLUMNS:
            added = {name: detail.column(field) for name, field in _DETAIL_COLUMNS[table].items()}
        else:
            added = {
                {FAST: "fast", SLOW: "slow"}[table]: detail.columns("bucket_0", len(table.fields))
            }
        places = np.where(matches < 0, -1, np.searchsorted(distinct, keys[matches]))
        places, sums = merge_by_key(places, added)
        for name, values in sums.items():
            merged[name] = np.zeros((len(distinct), *values.shape[1:]), np.int64)
            merged[name][places[places >= 0]] = values[places >= 0]
    return Groups(distinct, merged.pop("histograms"), merged)


def combine(parts: Sequence[Groups]) -> Groups:
    """Merge the groups that share a key, within the parts and across them."""
    columns = {
        name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns
    }
    columns["histograms"] = np.concatenate([part.histograms for part in parts])
    distinct, merged = merge_by_key(np.concatenate([part.keys for part in parts]), columns)
    return Groups(distinct, merged.pop("histograms"), merged)


def with_skips(groups: Groups, keys: Integers, skipped: Integers) -> Groups:
    """Add the column ``skipped``. A key that has only skips gets a group with no runs."""
    every_key = np.union1d(groups.keys, keys)
    places = np.searchsorted(every_key, groups.keys)

    def spread(values: Integers) -> Integers:
        wider = np.zeros((len(every_key), *values.shape[1:]), np.int64)
        wider[places] = values
        return wider

    columns = {name: spread(values) for name, values in groups.columns.items()}
    columns["skipped"] = np.zeros(len(every_key), np.int64)
    np.add.at(columns["skipped"], np.searchsorted(every_key, keys), skipped)
    return Groups(every_key, spread(groups.histograms), columns)


def merge_by_key(
    keys: Integers, columns: dict[str, Integers]
) -> tuple[Integers, dict[str, Integers]]:
    """Return the distinct keys, and each column merged as the job row's field of its name is."""
    in_order = bool((keys[1:] >= keys[:-1]).all())
    # A slice spares a copy of every column in the usual case of rows grouped by series.
    order = slice(None) if in_order else np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
    if len(starts) == len(keys):
        return keys, {name: values[order].astype(np.int64) for name, values in columns.items()}
    return keys[starts], {
        name: (np.maximum if name in _MAXIMA else np.add).reduceat(
            values[order], starts, axis=0, dtype=np.int64
        )
        for name, values in columns.items()
    }


def name_keys(rows: Rows, position: int) -> tuple[list[str], Integers]:
    """Return the distinct classes or queues, and each row's index into them."""
    numbers: dict[str, int] = {}
    keys = number_names(rows, position, numbers)
    return list(numbers), keys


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
