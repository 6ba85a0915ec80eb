"""Runs, held in memory until the heartbeat takes them.

A run is one atomic ``list.extend`` with no lock. Long lists are folded into a row for each minute
by sort and bisect, which costs far less than counting run by run.
"""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable

from histostore.buckets import ROUNDING_EDGES_SECONDS, bucket_of
from histostore.storage.tables import JOBS

# Each run takes two places in a list: when it ended, and its value.
FOLD_LENGTH = 512

SparseRow = dict[int, int]
_FIELD = JOBS.positions
_NO_ROWS: dict[int, SparseRow] = {}


def _summarise_times(seconds: list[float]) -> SparseRow:
    seconds.sort()
    row = {
        _FIELD["total_us"]: round(sum(seconds) * 1e6),
        _FIELD["longest_us"]: round(seconds[-1] * 1e6),
    }
    counted, last_bucket = 0, bucket_of(seconds[-1])
    for bucket in range(bucket_of(seconds[0]), last_bucket):
        below = bisect_left(seconds, ROUNDING_EDGES_SECONDS[bucket], counted)
        if below > counted:
            row[bucket], counted = below - counted, below
    row[last_bucket] = len(seconds) - counted
    return row


_SUMMARISERS: dict[str, Callable[[list[float]], SparseRow]] = {
    "times": _summarise_times,
    "failures": lambda runs: {_FIELD["failures"]: len(runs)},
    "retries": lambda runs: {_FIELD["retries"]: len(runs)},
    "waits": lambda seconds: {
        _FIELD["wait_count"]: len(seconds),
        _FIELD["wait_us"]: round(sum(seconds) * 1e6),
    },
    "cpu": lambda seconds: {
        _FIELD["cpu_count"]: len(seconds),
        _FIELD["cpu_us"]: round(sum(seconds) * 1e6),
    },
    "cpu_runs": lambda seconds: {_FIELD["cpu_run_us"]: round(sum(seconds) * 1e6)},
    "peaks": lambda sizes: {_FIELD["peak_bytes"]: round(max(sizes)) + 1},
    "growth": lambda sizes: {_FIELD["heap_bytes"]: round(sum(sizes)), _FIELD["heap_measured"]: 1},
}


def _by_minute(pairs: list[float]) -> dict[int, list[float]]:
    instants, values = pairs[0::2], pairs[1::2]
    # They are nearly in order, and then sorting is cheaper than min() and max().
    in_order = sorted(instants)
    first_minute = int(in_order[0] // 60)
    if first_minute == in_order[-1] // 60:
        return {first_minute * 60: values}
    groups = defaultdict(list)
    for at, value in zip(instants, values, strict=True):
        groups[int(at // 60) * 60].append(value)
    return groups


class Series:
    """The unsent runs of one job class and queue, as flat lists of ``at, value`` pairs."""

    __slots__ = (*_SUMMARISERS, "_lock", "_rows", "_version")

    def __init__(self) -> None:
        self.times: list[float] = []
        self.failures: list[float] = []
        self.retries: list[float] = []
        self.waits: list[float] = []
        self.cpu: list[float] = []
        self.cpu_runs: list[float] = []
        self.peaks: list[float] = []
        self.growth: list[float] = []
        self._rows: dict[int, SparseRow] = {}
        self._version = 0
        self._lock = threading.RLock()

    def fold(self) -> None:
        for name, summarise in _SUMMARISERS.items():
            column = getattr(self, name)
            while column and not self._try_fold(column, summarise):
                pass

    def _try_fold(self, column: list[float], summarise: Callable[[list[float]], SparseRow]) -> bool:
        # The work is done on copies, with no lock held. So a signal handler that records or
        # flushes never waits for the code it interrupted, and an exception loses nothing.
        version = self._version
        pairs = column[:]
        length = len(pairs)
        if not length:
            return True
        rows = {}
        for minute, values in _by_minute(pairs).items():
            rows[minute] = row = summarise(values)
            if held := self._rows.get(minute):
                JOBS.merge(row, held.copy())  # the heartbeat may have just taken it
        if_stale_or_current = (slice(0), _NO_ROWS), (slice(length), rows)
        # No call and no `if` in here: those are where CPython runs a signal handler.
        with self._lock:
            is_current = version == self._version
            folded, new_rows = if_stale_or_current[is_current]
            del column[folded]
            self._rows |= new_rows
            self._version += is_current
        return is_current

    def take_rows(self) -> dict[int, SparseRow]:
        """Hand over all that was recorded, by the start of its minute."""
        self.fold()
        with self._lock:
            rows, self._rows = self._rows, {}
            self._version += 1
        return rows

    def count_runs(self) -> int:
        self.fold()
        return sum(count_runs(row) for row in self._rows.copy().values())


def count_runs(row: SparseRow) -> int:
    """Add up the buckets, failures and retries, which come first in a row."""
    return sum(count for position, count in row.items() if position <= _FIELD["retries"])


# By queue, then by job class: two lookups of cached string hashes beat building a tuple.
SERIES: dict[str, dict[str, Series]] = {}


class _BackgroundWork:
    """Lets the heap sampler see that one of our own threads allocated during a job."""

    def __init__(self) -> None:
        self.epoch = 0
        self.active = 0
        self.first_send_epoch = 0  # connecting imports and keeps some 200 KB

    def __enter__(self) -> None:
        self.active += 1
        self.epoch += 1

    def __exit__(self, *error: object) -> None:
        self.epoch += 1
        self.active -= 1


background = _BackgroundWork()
