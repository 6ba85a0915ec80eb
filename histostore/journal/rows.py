"""Sums up a journal's records, into rows for each series and minute."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from marshal import loads
from operator import length_hint
from typing import Any
from zlib import crc32

from histostore.buckets import (
    FAST_BUCKETS,
    FINE_ROUNDING_EDGES_SECONDS,
    ROUNDING_EDGES_SECONDS,
    SLOW_BUCKETS,
)
from histostore.journal.errors import Kind, clean
from histostore.journal.layout import Names
from histostore.journal.records import HEAD_BYTES, Details, unpack
from histostore.journal.work import Work
from histostore.storage.schema.job_tables import (
    ERROR_LINES,
    ERRORS,
    EXPECTED,
    EXPECTED_LOGS,
    FAST,
    LOGGED,
    MAX_ERROR_KINDS,
    NESTED,
    SKIPS,
    SLOW,
    WAITS,
    WORKER_NAMES,
    Example,
    SlowRun,
    pack_instant,
    worker_digest,
)
from histostore.storage.schema.lines import FAILED_RUNS, MAX_FAILED_RUNS, PLACES
from histostore.storage.schema.schedules import ScheduledRun
from histostore.storage.schema.tables import DROPS, JOBS, OTHER, Event, SparseRow, Table
from histostore.storage.schema.tallies import Tally, add_tally
from histostore.storage.schema.tenants import TENANTS, tally
from histostore.storage.schema.work import series_key
from histostore.storage.write.batches import Row

# By table, and by the names that it adds to the class and queue.
Rows = dict[tuple[Table, tuple[str, ...]], SparseRow]

_FIELD = JOBS.positions
_FAST_EDGES = FINE_ROUNDING_EDGES_SECONDS[: FAST_BUCKETS[-1]]
_SLOW_EDGES = FINE_ROUNDING_EDGES_SECONDS[SLOW_BUCKETS[0] :]
_OTHER_KIND = (OTHER, "", "")
_COUNTED_IN = {"failure": "failures", "retry": "retries"}
_FAILED = [(table, field) for table in (JOBS, EXPECTED) for field in _COUNTED_IN.values()]


class _Errors:
    """Those of one kind. The latest is the example."""

    def __init__(self) -> None:
        self.first_at, self.last_at, self.seconds = math.inf, 0.0, 0.0
        self.by_job_line: dict[int | None, int] = {}
        self.latest: tuple[Any, ...] = ()

    def row(self, table: Table, worker_name: str, stacks: Mapping[int, bytes]) -> SparseRow:
        job_id, failure, tenant = self.latest
        _, message, line, stack, is_expected = failure[:5]
        packed = stacks.get(stack) if isinstance(stack, int) else stack
        frames, at = loads(packed) if packed else (), self.last_at
        example = Example(at, job_id, worker_name, message, line, frames, is_expected, tenant)
        return _row(
            table,
            count=sum(self.by_job_line.values()),
            run_us=round(self.seconds * 1e6),
            first_to_end=600 - int(self.first_at % 600),
            start_to_last=int(at % 600),
            example=example.pack(),
        )


class _Runs:
    """The runs of one series in one minute. Only a success feeds time, histogram and cost."""

    def __init__(self, stacks: dict[int, bytes]) -> None:
        self.stacks = stacks
        # An array, since a list's floats would be scattered over memory, and slow to sort.
        self.times = array("d")
        self.last_success_at = 0.0
        self.last_failure_at = 0.0
        # The end, seconds, outcome, job id, error's type and tenant of the latest of them.
        self.latest: list[tuple[float, float, str, str, str, str]] = []
        self.errors: dict[Table, dict[Kind, _Errors]] = {ERRORS: {}, LOGGED: {}}
        self.places: Tally = {}
        self.waits: list[float] = []
        self.slowest: tuple[float, float, str, str, str | None] | None = None
        self.sums: dict[tuple[Table, str], float] = defaultdict(float)
        self.of_tenants: list[tuple[str, str, float]] = []
        self.cpu_count, self.cpu_seconds, self.cpu_run_seconds, self.peak_bytes = 0, 0.0, 0.0, -1

    def add(self, outcome: Any, seconds: float, at: float, details: Details) -> None:
        wait, job_id, tenant, error, cpu, peak, is_step, growth, places = details
        if growth is not None:
            self.sums[JOBS, "heap_bytes"] += growth
            self.sums[JOBS, "heap_measured"] = 1
        if outcome == "success":
            self.times.append(seconds)
            if at > self.last_success_at:
                self.last_success_at = at
            if cpu is not None:
                self.cpu_count += 1
                self.cpu_seconds += cpu
                self.cpu_run_seconds += seconds
            if peak is not None and peak > self.peak_bytes:
                self.peak_bytes = peak
            if error is not None:
                if error[4]:
                    self.sums[EXPECTED_LOGS, "count"] += 1
                else:
                    self._add_error(LOGGED, seconds, at, (job_id, error, tenant))
                error = None
        elif error is not None:
            self._add_error(ERRORS, seconds, at, (job_id, error, tenant))
            self.sums[JOBS, _COUNTED_IN[outcome]] += 1
            if error[4]:
                self.sums[EXPECTED, _COUNTED_IN[outcome]] += 1
            elif outcome == "failure" and at > self.last_failure_at:
                self.last_failure_at = at
            self.latest.append((at, seconds, outcome, job_id or "", error[0][0], tenant or ""))
            if len(self.latest) > 1.5 * MAX_FAILED_RUNS:
                self.latest = sorted(self.latest)[-MAX_FAILED_RUNS:]
        else:
            if outcome == "skipped":
                self.sums[SKIPS, "skipped"] += 1
            add_tally(self.places, places or {})
            return
        if wait is not None:
            self.waits.append(wait)
        if tenant is not None:
            self.of_tenants.append((tenant, outcome, seconds))
        if is_step:
            self.sums[NESTED, "failed_us" if error else "total_us"] += seconds * 1e6
        if (job_id is not None or error) and (not self.slowest or seconds > self.slowest[0]):
            self.slowest = seconds, at, outcome, job_id or "", tenant

    def _add_error(self, table: Table, seconds: float, at: float, run: tuple[Any, ...]) -> None:
        kinds, (kind, _, _, stack, _, job_line) = self.errors[table], run[1][:6]
        if type(stack) is bytes:
            self.stacks[crc32(stack)] = stack
        if (own := kinds.get(kind)) is None:
            own = kinds.setdefault(kind if len(kinds) < MAX_ERROR_KINDS else _OTHER_KIND, _Errors())
        own.seconds += seconds
        own.by_job_line[job_line] = own.by_job_line.get(job_line, 0) + 1
        if at < own.first_at:
            own.first_at = at
        if at >= own.last_at:
            own.last_at, own.latest = at, run

    def rows(self, worker_name: str, work: Work, key: int) -> Rows:
        """Also count the runs in `work`, under this key."""
        rows: Rows = defaultdict(dict)
        if times := self.times.tolist():
            times.sort()
            _add_successes(rows, times, self.last_success_at)
        if self.latest:
            self._add_failures(rows, worker_name)
        if at := max(self.last_success_at, self.latest[-1][0] if self.latest else 0):
            failures, retries, *expected = (int(self.sums.get(each, 0)) for each in _FAILED)
            work.add(key, at, times, failures, retries, failures + retries - sum(expected))
        for table, kinds in self.errors.items():
            for kind, own in kinds.items():
                rows[table, kind] = own.row(table, worker_name, self.stacks)
                for line, count in own.by_job_line.items():
                    if line and kind is not _OTHER_KIND:
                        rows[ERROR_LINES, (*kind, str(line))] = _row(ERROR_LINES, count=count)
        if self.places:
            rows[PLACES, ()] = PLACES.row(self.places)
        if self.waits:
            _add_waits(rows, self.waits)
        if self.of_tenants:
            rows[TENANTS, ()] = tally(self.of_tenants)
        if self.cpu_count:
            cpu_us, run_us = round(self.cpu_seconds * 1e6), round(self.cpu_run_seconds * 1e6)
            rows[JOBS, ()] |= _row(JOBS, cpu_count=self.cpu_count, cpu_us=cpu_us, cpu_run_us=run_us)
        if self.peak_bytes >= 0:
            rows[JOBS, ()] |= _row(JOBS, peak_bytes=round(self.peak_bytes) + 1)
        if self.slowest:
            slowest = SlowRun(*self.slowest[:3], worker_digest(worker_name), *self.slowest[3:])
            rows[JOBS, ()] |= _row(JOBS, slowest=slowest.pack())
        for (table, field), amount in self.sums.items():
            rows[table, ()][table.positions[field]] = round(amount)
        return rows

    def _add_failures(self, rows: Rows, worker_name: str) -> None:
        if self.last_failure_at:
            rows[JOBS, ()] |= _row(JOBS, last_failure=pack_instant(self.last_failure_at))
        self.latest.sort()
        latest = [  # as the fields of a FailedRun
            [round(at * 1000), round(seconds * 1e6), outcome, job_id, worker_name, kind, tenant]
            for at, seconds, outcome, job_id, kind, tenant in self.latest[-MAX_FAILED_RUNS:]
        ]
        rows[FAILED_RUNS, ()] = {1: latest}


def summarise(
    chunks: Iterable[bytes], names: Mapping[int, Names], worker_name: str, work: Work | None = None
) -> list[Row | Event]:
    """Runs whose name a full folder kept out of the journal are counted as dropped."""
    items: list[Row | Event] = []
    stacks: dict[int, bytes] = {}
    minutes: dict[float, dict[int, _Runs]] = defaultdict(lambda: defaultdict(lambda: _Runs(stacks)))
    scheduled = {number: each for number, each in dict(names).items() if each[2]}
    worker_name, plain, start, end = clean(worker_name), [], 0.0, 0.0
    for heads, detailed in map(unpack, chunks):
        plain.append(memoryview(heads))
        for number, outcome, seconds, at, details in detailed:
            if at >= end or at < start:
                start, by_number = at // 60 * 60, minutes[at // 60]
                end = start + 60
            by_number[number].add(outcome, seconds, at, details)
            if number in scheduled and outcome:
                items.append(_end_of(scheduled[number], outcome, seconds, at, details))
    _add_plain(plain, minutes)
    for minute, by_number in minutes.items():
        by_number.pop(0, None)  # the part of a ring that was never written
        at = int(minute) * 60
        for number, runs in by_number.items():
            job_class, queue, _ = names.get(number, (OTHER, OTHER, None))
            rows = runs.rows(worker_name, work or Work(), series_key(job_class, queue))
            own = [
                Row(table, (queue,) if table is WAITS else (job_class, queue, *more), at, values)
                for (table, more), values in rows.items()
            ]
            items += own if number in names else [drop_row(runs_in(own), at)]
        if any(runs.slowest for runs in by_number.values()):
            items.append(Event(WORKER_NAMES, at, worker_name))
    return items


def _end_of(names: Names, outcome: str, seconds: float, at: float, details: Details) -> Event:
    wait, job_id, _, error = details[:4]
    facts = at - seconds, wait, job_id, outcome, seconds, bool(error and error[4])
    return ScheduledRun(*facts, job_class=names[0]).to_event(names[2] or "")


def _add_plain(parts: list[memoryview], minutes: dict[float, dict[int, _Runs]]) -> None:
    """Add records that have no details, by columns. They are in the order of their ends."""
    times_by_minute: dict[float, dict[int, array[float]]] = defaultdict(dict)
    while parts:
        if not (heads := parts.pop()):
            continue
        doubles = heads.cast("d")
        ends, minute = doubles[3::4], doubles[3] // 60
        if len(ends) > 1 and not 0 < minute == ends[-1] // 60:
            middle = len(ends) // 2 * HEAD_BYTES
            parts += heads[:middle], heads[middle:]
            continue
        # Backwards, so that only the first run that is met of a series needs its end read.
        times, numbers = times_by_minute[minute], reversed(heads.cast("H")[::16].tolist())
        for number, seconds in zip(numbers, doubles[-2::-4], strict=False):
            try:
                times[number].append(seconds)
            except KeyError:
                runs = minutes[minute][number]
                runs.last_success_at = max(runs.last_success_at, ends[length_hint(numbers)])
                times.setdefault(number, runs.times).append(seconds)


def runs_in(items: Iterable[Row | Event]) -> int:
    """Count the runs and skips. A job row begins with its buckets, failures and retries."""
    return sum(
        count
        for item in items
        if isinstance(item, Row) and item.table in (JOBS, SKIPS)
        for position, count in item.values.items()
        if position <= _FIELD["retries"]
    )


def drop_row(runs: int, at: float) -> Row:
    return row_at(DROPS, (), at, {"runs": runs})


def row_at(table: Table, names: tuple[str, ...], at: float, values: Mapping[str, int]) -> Row:
    positions = {table.positions[name]: int(value) for name, value in values.items()}
    return Row(table, names, int(at // 60) * 60, positions)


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


def _add_successes(rows: Rows, seconds: list[float], last_at: float) -> None:
    rows[JOBS, ()] = row = _histogram(seconds, ROUNDING_EDGES_SECONDS)
    if fast_runs := row.get(0):
        rows[FAST, ()] = _histogram(seconds[:fast_runs], _FAST_EDGES)
    if slow_runs := row.get(len(ROUNDING_EDGES_SECONDS)):
        rows[SLOW, ()] = _histogram(seconds[-slow_runs:], _SLOW_EDGES)
    row[_FIELD["total_us"]] = round(sum(seconds) * 1e6)
    row[_FIELD["longest_us"]] = round(seconds[-1] * 1e6)
    row[_FIELD["last_success"]] = pack_instant(last_at)


def _add_waits(rows: Rows, seconds: list[float]) -> None:
    seconds.sort()
    total_us = round(sum(seconds) * 1e6)
    rows[JOBS, ()] |= _row(JOBS, wait_count=len(seconds), wait_us=total_us)
    rows[WAITS, ()] = _histogram(seconds, FINE_ROUNDING_EDGES_SECONDS)
    rows[WAITS, ()] |= _row(WAITS, total_us=total_us, longest_us=round(seconds[-1] * 1e6))
