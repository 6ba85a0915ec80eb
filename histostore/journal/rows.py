"""Turns one minute of one column of the buffer into rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from histostore.buckets import (
    FAST_BUCKETS,
    FINE_ROUNDING_EDGES_SECONDS,
    ROUNDING_EDGES_SECONDS,
    SLOW_BUCKETS,
)
from histostore.journal.errors import Kind
from histostore.storage.schema.job_tables import ERRORS, FAST, SKIPS, SLOW, WAITS, pack_instant
from histostore.storage.schema.tables import JOBS, SparseRow, Table

# By table, and by the names that it adds to the class and queue.
Rows = dict[tuple[Table, tuple[str, ...]], SparseRow]

_FIELD = JOBS.positions
SLOWEST = _FIELD["slowest"]
_FAST_EDGES = FINE_ROUNDING_EDGES_SECONDS[: FAST_BUCKETS[-1]]
_SLOW_EDGES = FINE_ROUNDING_EDGES_SECONDS[SLOW_BUCKETS[0] :]


def _histogram(ordered: list[float], edges: Sequence[float]) -> SparseRow:
    row, counted, last_bucket = {}, 0, bisect_right(edges, ordered[-1])
    for bucket in range(bisect_right(edges, ordered[0]), last_bucket):
        below = bisect_left(ordered, edges[bucket], counted)
        if below > counted:
            row[bucket], counted = below - counted, below
    row[last_bucket] = len(ordered) - counted
    return row


def _row(table: Table, **values: Any) -> SparseRow:
    return {table.positions[name]: value for name, value in values.items()}


def _job_row(**values: Any) -> Rows:
    return {(JOBS, ()): _row(JOBS, **values)}


def _microseconds(seconds: list[float]) -> int:
    return round(sum(seconds) * 1e6)


def _successes(seconds: list[float], last_at: float) -> Rows:
    seconds.sort()
    row = _histogram(seconds, ROUNDING_EDGES_SECONDS)
    rows: Rows = {(JOBS, ()): row}
    if fast_runs := row.get(0):
        rows[FAST, ()] = _histogram(seconds[:fast_runs], _FAST_EDGES)
    if slow_runs := row.get(len(ROUNDING_EDGES_SECONDS)):
        rows[SLOW, ()] = _histogram(seconds[-slow_runs:], _SLOW_EDGES)
    row[_FIELD["total_us"]] = _microseconds(seconds)
    row[_FIELD["longest_us"]] = round(seconds[-1] * 1e6)
    row[_FIELD["last_success"]] = pack_instant(last_at)
    return rows


def _failures(runs: list[tuple[float, float, str, Kind]], last_at: float) -> Rows:
    failed_at = [at for at, _, outcome, _ in runs if outcome == "failure"]
    rows = _job_row(failures=len(failed_at), retries=len(runs) - len(failed_at))
    if failed_at:
        rows[JOBS, ()][_FIELD["last_failure"]] = pack_instant(max(failed_at))
    by_kind: dict[Kind, list[tuple[float, float]]] = {}
    for at, seconds, _, kind in runs:
        by_kind.setdefault(kind, []).append((at, seconds))
    for kind, own in by_kind.items():
        rows[ERRORS, kind] = _row(
            ERRORS,
            count=len(own),
            run_us=_microseconds([seconds for _, seconds in own]),
            first_to_end=600 - int(min(own)[0] % 600),
            start_to_last=int(max(own)[0] % 600),
        )
    return rows


def _waits(seconds: list[float], last_at: float) -> Rows:
    seconds.sort()
    total_us = _microseconds(seconds)
    rows = _job_row(wait_count=len(seconds), wait_us=total_us)
    rows[WAITS, ()] = _histogram(seconds, FINE_ROUNDING_EDGES_SECONDS)
    rows[WAITS, ()] |= _row(WAITS, total_us=total_us, longest_us=round(seconds[-1] * 1e6))
    return rows


# For each column: its rows, given a minute's values and the last of their instants.
SUMMARISERS: dict[str, Callable[[list[Any], float], Rows]] = {
    "times": _successes,
    "failures": _failures,
    "skips": lambda skips, _: {(SKIPS, ()): _row(SKIPS, skipped=len(skips))},
    "waits": _waits,
    "longest": lambda runs, _: _job_row(slowest=max(runs)),
    "cpu": lambda seconds, _: _job_row(cpu_count=len(seconds), cpu_us=_microseconds(seconds)),
    "cpu_runs": lambda seconds, _: _job_row(cpu_run_us=_microseconds(seconds)),
    "peaks": lambda sizes, _: _job_row(peak_bytes=round(max(sizes)) + 1),
    "growth": lambda sizes, _: _job_row(heap_bytes=round(sum(sizes)), heap_measured=1),
}


def count_runs(row: SparseRow) -> int:
    """Add up a job row's buckets, failures and retries, which come first in it."""
    return sum(count for position, count in row.items() if position <= _FIELD["retries"])
