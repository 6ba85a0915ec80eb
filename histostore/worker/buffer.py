"""Runs, held in memory until the sender takes them.

A run is one atomic ``list.extend`` with no lock. Long lists are folded into a row for each minute
by sort and bisect, which costs far less than counting run by run.
"""

import logging
import threading
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from histostore.buckets import ROUNDING_EDGES_SECONDS, bucket_of
from histostore.names import printable
from histostore.storage.batches import Row
from histostore.storage.tables import JOBS, Event

log = logging.getLogger("histostore")

MAX_SERIES = 2000
OTHER = "(other)"
# Each run takes two places in a list: when it ended, and its value.
FOLD_LENGTH = 512
_NUMBER_BYTES = 32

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

    def add(
        self,
        at: float,
        seconds: float,
        outcome: str,
        wait_seconds: float | None,
        cpu_seconds: float | None,
        peak_bytes: float | None,
        job_id: str | None,
        error: BaseException | None,
    ) -> None:
        """Add a run that ended at ``at``. Only a success feeds time, histogram and cost."""
        if wait_seconds is not None:
            self.waits.extend((at, wait_seconds))
        if outcome == "success":
            runs = self.times
            if cpu_seconds is not None:
                self.cpu.extend((at, cpu_seconds))
                self.cpu_runs.extend((at, seconds))
            if peak_bytes is not None:
                self.peaks.extend((at, peak_bytes))
        else:
            runs = self.failures if outcome == "failure" else self.retries
        runs.extend((at, seconds))
        if len(runs) > FOLD_LENGTH:
            self.fold()

    def add_growth(self, at: float, growth_bytes: float) -> None:
        self.growth.extend((at, growth_bytes))

    def size_bytes(self) -> int:
        """What the lists and their numbers take. The pairs of one run share their ``at``."""
        columns = [getattr(self, name) for name in _SUMMARISERS]
        numbers = sum(map(len, (self.times, self.failures, self.retries, self.growth)))
        numbers += sum(map(len, (self.waits, self.cpu, self.peaks))) // 2
        return sum(map(list.__sizeof__, columns)) + numbers * _NUMBER_BYTES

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
                JOBS.merge(row, held.copy())  # the sender may have just taken it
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


class Buffer:
    """The unsent runs, rows and events of one process."""

    def __init__(self) -> None:
        # By queue, then by job class: two lookups of cached string hashes beat building a tuple.
        self.series: dict[str, dict[str, Series]] = {}
        self.items: deque[Row | Event] = deque()
        self._by_names: dict[tuple[str, str], Series] = {}
        self._has_warned = False

    def open_series(self, job_class: str, queue: str) -> Series:
        if (job_class, queue) not in self._by_names and len(self._by_names) >= MAX_SERIES:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "histostore has seen %s pairs of job class and queue in this process. New "
                    "ones, such as %s, count under %s. Keep ids and arguments out of names.",
                    f"{MAX_SERIES:,}",
                    printable(job_class),
                    OTHER,
                )
            job_class, queue = OTHER, queue if queue in self.series else OTHER
        names = job_class, queue
        series = self._by_names.get(names) or self._by_names.setdefault(names, Series())
        self.series.setdefault(queue, {})[job_class] = series
        return series

    def take(self) -> Iterator[Row | Event]:
        """Remove and yield all that was recorded."""
        for names, series in self._by_names.copy().items():
            for minute, values in series.take_rows().items():
                yield Row(JOBS, names, minute, values)
        for _ in range(len(self.items)):
            yield self.items.popleft()

    def size_bytes(self) -> int:
        """What unsent runs take on the heap, which is no job's growth."""
        return sum(series.size_bytes() for series in list(self._by_names.values()))
