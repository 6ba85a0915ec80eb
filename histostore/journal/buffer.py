"""Runs, held in memory until the sender takes them.

A run is one atomic ``list.extend`` with no lock. Long lists are folded into a row for each minute
by sort and bisect, which costs far less than counting run by run.
"""

import logging
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from histostore.journal import errors
from histostore.journal.errors import Failure, Kind
from histostore.journal.rows import SLOWEST, SUMMARISERS, Rows
from histostore.names import printable
from histostore.settings import Settings, current
from histostore.storage.schema.job_tables import (
    ERRORS,
    MAX_ERROR_KINDS,
    WAITS,
    WORKER_NAMES,
    Example,
    SlowRun,
    worker_digest,
)
from histostore.storage.schema.tables import JOBS, OTHER, Event, SparseRow, Table
from histostore.storage.write.batches import Row

log = logging.getLogger("histostore")

MAX_SERIES = 2000
# Each run takes two places in a list: when it ended, and its value.
FOLD_LENGTH = 1024
_NUMBER_BYTES = 32
_OTHER_KIND = (OTHER, "", "")

# By minute, table, and the names that the table adds to the class and queue.
_HeldRows = dict[tuple[int, Table, tuple[str, ...]], SparseRow]
_NO_ROWS: _HeldRows = {}


def _by_minute(pairs: list[Any]) -> list[tuple[float, list[Any]]]:
    """Return each minute's last instant and its values."""
    instants, values = pairs[0::2], pairs[1::2]
    # They are nearly in order, and then sorting is cheaper than min() and max().
    in_order = sorted(instants)
    if in_order[0] // 60 == in_order[-1] // 60:
        return [(in_order[-1], values)]
    groups = defaultdict(list)
    for at, value in zip(instants, values, strict=True):
        groups[at // 60].append(value)
    last_at = {at // 60: at for at in in_order}
    return [(last_at[minute], own) for minute, own in groups.items()]


class Series:
    """The unsent runs of one job class and queue, as flat lists of ``at, value`` pairs."""

    __slots__ = (
        *SUMMARISERS,
        "_examples",
        "_job_class",
        "_keeps_messages",
        "_lock",
        "_rows",
        "_slowest",
        "_version",
    )

    def __init__(self, job_class: str, keeps_messages: bool) -> None:
        self._job_class = job_class
        self._keeps_messages = keeps_messages
        self._examples: dict[Kind, tuple[float, str | None, Failure]] = {}
        # The minute and time of the longest run put in `longest`, which shorter ones need not be.
        self._slowest = (0.0, 0.0)
        self.longest: list[Any] = []
        self.times: list[float] = []
        self.failures: list[Any] = []
        self.skips: list[Any] = []
        self.waits: list[float] = []
        self.cpu: list[float] = []
        self.cpu_runs: list[float] = []
        self.peaks: list[float] = []
        self.growth: list[float] = []
        self._rows: _HeldRows = {}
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
        value: Any = seconds
        if outcome == "success":
            runs: list[Any] = self.times
            if cpu_seconds is not None:
                self.cpu.extend((at, cpu_seconds))
                self.cpu_runs.extend((at, seconds))
            if peak_bytes is not None:
                self.peaks.extend((at, peak_bytes))
        elif outcome == "skipped":
            self.skips.extend((at, None))
            if len(self.skips) > FOLD_LENGTH:
                self.fold()
            return
        else:
            runs, value = self.failures, (at, seconds, outcome, self._note_error(at, job_id, error))
        if wait_seconds is not None:
            self.waits.extend((at, wait_seconds))
        if job_id is not None or outcome != "success":
            minute, longest_seconds = self._slowest
            if seconds > longest_seconds or at // 60 != minute:
                self._slowest = at // 60, seconds
                self.longest.extend((at, (seconds, at, outcome, job_id or "")))
        runs.extend((at, value))
        if len(runs) > FOLD_LENGTH:
            self.fold()

    def _note_error(self, at: float, job_id: str | None, error: BaseException | None) -> Kind:
        failure = errors.describe(error, self._job_class, with_message=self._keeps_messages)
        kind, examples = failure.kind, self._examples
        if kind not in examples and len(examples) >= MAX_ERROR_KINDS:
            kind = _OTHER_KIND
        if at >= examples.get(kind, (0,))[0]:
            examples[kind] = at, job_id, failure
        return kind

    def add_growth(self, at: float, growth_bytes: float) -> None:
        self.growth.extend((at, growth_bytes))

    def size_bytes(self) -> int:
        """What the lists and their numbers take. The pairs of one run share their ``at``."""
        columns = [getattr(self, name) for name in SUMMARISERS]
        numbers = sum(map(len, (self.times, self.growth)))
        numbers += 3 * (len(self.failures) + len(self.longest))  # tuples, and what they hold
        numbers += sum(map(len, (self.skips, self.waits, self.cpu, self.peaks))) // 2
        numbers += 3 * sum(len(each[2].stack) for each in list(self._examples.values()))
        return sum(map(list.__sizeof__, columns)) + numbers * _NUMBER_BYTES

    def fold(self) -> None:
        for name, summarise in SUMMARISERS.items():
            column = getattr(self, name)
            while column and not self._try_fold(column, summarise):
                pass

    def _try_fold(self, column: list[Any], summarise: Callable[[list[Any], float], Rows]) -> bool:
        # The work is done on copies, with no lock held. So a signal handler that records or
        # flushes never waits for the code it interrupted, and an exception loses nothing.
        version = self._version
        pairs = column[:]
        length = len(pairs)
        if not length:
            return True
        rows = {}
        for last_at, values in _by_minute(pairs):
            for (table, names), row in summarise(values, last_at).items():
                key = int(last_at // 60) * 60, table, names
                rows[key] = row
                if held := self._rows.get(key):
                    table.merge(row, held.copy())  # the sender may have just taken it
        if_stale_or_current = (slice(0), _NO_ROWS), (slice(length), rows)
        # No call and no `if` in here: those are where CPython runs a signal handler.
        with self._lock:
            is_current = version == self._version
            folded, new_rows = if_stale_or_current[is_current]
            del column[folded]
            self._rows |= new_rows
            self._version += is_current
        return is_current

    def take_rows(self, worker_name: str) -> _HeldRows:
        """Hand over all that was recorded, with the slowest runs and the errors' examples."""
        self.fold()
        with self._lock:
            rows, self._rows = self._rows, {}
            self._version += 1
        # Copies, since a fold on another thread may be reading these rows.
        rows = {key: row.copy() for key, row in rows.items()}
        for (_, table, _), row in rows.items():
            if table is JOBS and SLOWEST in row:
                seconds, at, outcome, job_id = row[SLOWEST]
                row[SLOWEST] = SlowRun(
                    seconds, at, outcome, worker_digest(worker_name), job_id
                ).pack()
        for kind, (at, job_id, failure) in self._examples.copy().items():
            if error_row := rows.get((int(at // 60) * 60, ERRORS, kind)):
                example = Example(at, job_id and errors.clean(job_id), worker_name, *failure[1:])
                error_row[ERRORS.positions["example"]] = example.pack()
            elif at < time.time() - 600:
                self._examples.pop(kind, None)  # which makes room for new kinds
        return rows


class Buffer:
    """The unsent runs, rows and events of one process."""

    def __init__(self) -> None:
        self.worker_name = socket.gethostname()
        self._named: tuple[int, str] | None = None  # the hour for which the name was last stored
        # By queue, then by job class: two lookups of cached string hashes beat building a tuple.
        self.series: dict[str, dict[str, Series]] = {}
        self.items: deque[Row | Event] = deque()
        self._by_names: dict[tuple[str, str], Series] = {}
        self._has_warned = False

    @cached_property
    def settings(self) -> Settings:
        return current()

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
        series = self._by_names.get(names) or self._by_names.setdefault(
            names, Series(job_class, self.settings.error_messages)
        )
        self.series.setdefault(queue, {})[job_class] = series
        return series

    def take(self) -> Iterator[Row | Event]:
        """Remove and yield all that was recorded."""
        worker_name = errors.clean(self.worker_name)
        for names, series in self._by_names.copy().items():
            for (minute, table, more), values in series.take_rows(worker_name).items():
                yield Row(table, names[1:] if table is WAITS else names + more, minute, values)
                if (
                    table is JOBS
                    and SLOWEST in values
                    and self._named != (minute // 3600, worker_name)
                ):
                    self._named = minute // 3600, worker_name
                    yield Event(WORKER_NAMES, minute, worker_name)
        for _ in range(len(self.items)):
            yield self.items.popleft()

    def size_bytes(self) -> int:
        """What unsent runs take on the heap, which is no job's growth."""
        return sum(series.size_bytes() for series in list(self._by_names.values()))
