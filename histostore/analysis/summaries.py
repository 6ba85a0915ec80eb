"""Merge job rows into groups, and work out each group's figures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histostore.buckets import BUCKET_COUNT, UPPER_EDGES_MICROSECONDS
from histostore.storage.rows import Rows
from histostore.storage.tables import JOBS

Integers = NDArray[np.int64]

JOB_CLASS, QUEUE = 0, 1  # positions in the names of a series

_MICROSECONDS = 1e6
_LOWEST_US = np.array([0, *UPPER_EDGES_MICROSECONDS])
_HIGHEST_US = np.array([*UPPER_EDGES_MICROSECONDS, np.iinfo(np.int64).max]) - 1


@dataclass(frozen=True)
class Groups:
    """Merged rows: one entry in each array for each distinct key, keys ascending."""

    keys: Integers
    histograms: Integers
    columns: dict[str, Integers]

    def figures(self, insights: bool) -> list[dict[str, Any]]:
        """Return the keywords of a `Summary` for each group."""
        column = self.columns
        successes = self.histograms.sum(axis=1)
        timed = successes > 0
        longest_us = column["longest_us"]
        figures = {
            "executions": successes + column["failures"] + column["retries"],
            "successes": successes,
            "failures": column["failures"],
            "retries": column["retries"],
            "total_seconds": column["total_us"] / _MICROSECONDS,
            "mean_seconds": _ratio(column["total_us"], successes * _MICROSECONDS),
            "max_seconds": _measured(longest_us / _MICROSECONDS, timed),
            "mean_wait_seconds": _ratio(column["wait_us"], column["wait_count"] * _MICROSECONDS),
            "_insights": np.full(len(self.keys), insights),
        }
        for percent in (50, 95, 99):
            estimates = percentile_seconds(self.histograms, longest_us, percent)
            figures[f"p{percent}_seconds"] = _measured(estimates, timed)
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
    return _merge(keys, rows.columns("bucket_0", BUCKET_COUNT), rows.column)


def combine(parts: Sequence[Groups]) -> Groups:
    """Merge the groups that share a key, within the parts and across them."""
    return _merge(
        np.concatenate([part.keys for part in parts]),
        np.concatenate([part.histograms for part in parts]),
        lambda name: np.concatenate([part.columns[name] for part in parts]),
    )


def _merge(
    keys: Integers, histograms: NDArray[np.integer[Any]], column: Callable[[str], Integers]
) -> Groups:
    in_order = bool((keys[1:] >= keys[:-1]).all())
    # A slice spares a copy of every column in the usual case of rows grouped by series.
    order = slice(None) if in_order else np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))

    def merged(values: NDArray[np.integer[Any]], merge: str) -> Integers:
        operation = np.maximum if merge == "max" else np.add
        return operation.reduceat(values[order], starts, axis=0, dtype=np.int64)

    return Groups(
        keys[starts],
        merged(histograms, "sum"),
        {
            field.name: merged(column(field.name), field.merge)
            for field in JOBS.fields
            if not field.name.startswith("bucket_")
        },
    )


def name_keys(rows: Rows, position: int) -> tuple[list[str], Integers]:
    """Return the distinct classes or queues, and each row's index into them."""
    numbers: dict[str, int] = {}
    keys = number_names(rows, position, numbers)
    return list(numbers), keys


def number_names(rows: Rows, position: int, numbers: dict[str, int]) -> Integers:
    """Return the number of each row's class or queue, adding the new ones to `numbers`."""
    of_series = [numbers.setdefault(names[position], len(numbers)) for names in rows.names]
    return np.array(of_series, dtype=np.int64)[rows.series]


def percentile_seconds(
    histograms: Integers, longest_us: Integers, percent: int
) -> NDArray[np.float64]:
    """Estimate each histogram's nearest-rank percentile, taking runs as even in their bucket.

    The estimate lies in the same bucket as the true value, and never above the longest run.
    """
    cumulative = histograms.cumsum(axis=1)
    rank = -(-cumulative[:, -1] * percent // 100)
    bucket = (cumulative < rank[:, None]).sum(axis=1)
    chosen = np.arange(len(histograms)), bucket
    count = histograms[chosen]
    place = rank - (cumulative[chosen] - count)
    lowest, highest = _LOWEST_US[bucket], np.minimum(_HIGHEST_US[bucket], longest_us)
    # n runs cut a bucket into n + 1 gaps, or n where the last of them is known: the longest.
    gaps = np.maximum(count + (longest_us > highest), 1)
    estimate_us = np.minimum(np.rint(lowest + (highest - lowest) * (place / gaps)), highest)
    return np.asarray(estimate_us / _MICROSECONDS)


def _measured(values: NDArray[Any], known: NDArray[np.bool_]) -> NDArray[Any]:
    figures = values.astype(object)
    figures[~known] = None
    return figures


def _ratio(amounts: Integers, divisors: NDArray[Any]) -> NDArray[Any]:
    return _measured(amounts / np.maximum(divisors, 1), divisors > 0)
