"""Sums up a journal's records, into rows for each series and minute."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from marshal import loads
from operator import itemgetter, length_hint
from struct import Struct
from typing import Any, NamedTuple
from zlib import crc32

from histostore.buckets import (
    FAST_BUCKETS,
    FINE_ROUNDING_EDGES_SECONDS,
    ROUNDING_EDGES_SECONDS,
    SLOW_BUCKETS,
)
from histostore.journal.errors import Failure, Kind, clean
from histostore.journal.layout import Names
from histostore.journal.records import HEAD, LENGTH_MASK, NUMBER_MASK, Details
from histostore.journal.work import Work
from histostore.storage.schema.job_tables import (
    ERROR_LINES,
    ERRORS,
    EXPECTED,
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
from histostore.storage.schema.lines import FAILED_RUNS, MAX_FAILED_RUNS, PLACES, FailedRun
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
_HEAD_WITHOUT_START = Struct("=Q8xdd")
_OTHER_KIND = (OTHER, "", "")


class _Failed(NamedTuple):
    at: float
    seconds: float
    outcome: str
    job_id: str | None
    failure: Failure
    tenant: str | None


class _Runs:
    """The runs of one series in one minute. Only a success feeds time, histogram and cost."""

    def __init__(self) -> None:
        self.scheduled: list[tuple[float, float, Details]] = []
        self.times: list[float] = []
        self.last_success_at = 0.0
        self.failed: list[_Failed] = []
        self.logged: list[_Failed] = []
        self.places: Tally = {}
        self.waits: list[float] = []
        self.slowest: tuple[float, float, str, str, str | None] | None = None
        self.sums: dict[tuple[Table, str], float] = defaultdict(float)
        self.of_tenants: list[tuple[str, str, float]] = []
        self.cpu_count, self.cpu_seconds, self.cpu_run_seconds, self.peak_bytes = 0, 0.0, 0.0, -1

    def add(self, seconds: float, at: float, details: Details) -> None:
        outcome, wait, cpu, peak, growth, job_id, failure, is_step, tenant, logged = details[:10]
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
            if logged is not None:
                self.logged.append(
                    _Failed(at, seconds, outcome, job_id, Failure._make(logged[:6]), tenant)
                )
        elif failure is not None:
            self.failed.append(
                _Failed(at, seconds, outcome, job_id, Failure._make(failure[:6]), tenant)
            )
        else:
            if outcome == "skipped":
                self.sums[SKIPS, "skipped"] += 1
            elif len(details) > 10:
                add_tally(self.places, details[10])
            return
        if wait is not None:
            self.waits.append(wait)
        if tenant is not None:
            self.of_tenants.append((tenant, outcome, seconds))
        if is_step:
            self.sums[NESTED, "failed_us" if failure else "total_us"] += seconds * 1e6
        if (job_id is not None or failure) and (not self.slowest or seconds > self.slowest[0]):
            self.slowest = seconds, at, outcome, job_id or "", tenant

    def rows(self, worker_name: str, stacks: Mapping[int, bytes]) -> Rows:
        rows: Rows = defaultdict(dict)
        if self.times:
            _add_successes(rows, self.times, self.last_success_at)
        if self.failed:
            _add_failures(rows, self.failed, worker_name, stacks)
        if self.logged:
            _add_errors(rows, LOGGED, self.logged, worker_name, stacks)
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

    def count_in(self, work: Work, job_class: str, queue: str) -> None:
        """Call it after `rows`, which sorts the times."""
        if at := max([self.last_success_at, *(run.at for run in self.failed)]):
            failures = sum(run.outcome == "failure" for run in self.failed)
            errors = sum(not run.failure.is_expected for run in self.failed)
            counts = failures, len(self.failed) - failures, errors
            work.add(series_key(job_class, queue), at, self.times, *counts)


def summarise(
    chunks: Iterable[bytes], names: Mapping[int, Names], worker_name: str, work: Work | None = None
) -> list[Row | Event]:
    """Runs whose name a full folder kept out of the journal are counted as dropped."""
    items: list[Row | Event] = []
    worker_name = clean(worker_name)
    minutes = _group(chunks, {number for number, each in dict(names).items() if each[2]})
    failed = (run for each in minutes.values() for runs in each.values() for run in runs.failed)
    stacks = {
        crc32(stack): stack for run in failed if isinstance(stack := run.failure.stack, bytes)
    }
    for minute, by_number in minutes.items():
        by_number.pop(0, None)  # the part of a ring that was never written
        for number, runs in by_number.items():
            job_class, queue, schedule = names.get(number, (OTHER, OTHER, None))
            own = [
                Row(
                    table, (queue,) if table is WAITS else (job_class, queue, *more), minute, values
                )
                for (table, more), values in runs.rows(worker_name, stacks).items()
            ]
            if work is not None:
                runs.count_in(work, job_class, queue)
            items += own if number in names else [drop_row(runs_in(own), minute)]
            items += (_end_of(job_class, *run).to_event(schedule or "") for run in runs.scheduled)
        if any(runs.slowest for runs in by_number.values()):
            items.append(Event(WORKER_NAMES, minute, worker_name))
    return items


def _end_of(job_class: str, seconds: float, at: float, details: Details) -> ScheduledRun:
    outcome, wait, _, _, _, job_id, failure = details[:7]
    is_expected = bool(failure) and Failure._make(failure[:6]).is_expected
    facts = at - seconds, wait, job_id, outcome, seconds, is_expected
    return ScheduledRun(*facts, job_class=job_class)


def _group(chunks: Iterable[bytes], scheduled: set[int]) -> dict[int, dict[int, _Runs]]:
    minutes: dict[int, dict[int, _Runs]] = defaultdict(lambda: defaultdict(_Runs))
    start, end, head_bytes = 0.0, 0.0, HEAD.size
    for chunk in chunks:
        heads: Iterator[Any] = _HEAD_WITHOUT_START.iter_unpack(chunk)
        for key, seconds, at in heads:
            if not start <= at < end:
                start = at // 60 * 60
                end, by_number = start + 60, minutes[int(start)]
            if key <= NUMBER_MASK:
                runs = by_number[key]
                runs.times.append(seconds)
                if at > runs.last_success_at:
                    runs.last_success_at = at
            else:
                number, length = key & NUMBER_MASK, key >> 16 & LENGTH_MASK
                offset = len(chunk) - length_hint(heads) * head_bytes
                details = loads(chunk[offset : offset + length * head_bytes])
                next(islice(heads, length - 1, None))  # which skips the details
                by_number[number].add(seconds, at, details)
                if number in scheduled and details[0]:
                    by_number[number].scheduled.append((seconds, at, details))
    return minutes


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
    return Row(DROPS, (), int(at // 60) * 60, _row(DROPS, runs=runs))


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


def _microseconds(seconds: Iterable[float]) -> int:
    return round(sum(seconds) * 1e6)


def _add_successes(rows: Rows, seconds: list[float], last_at: float) -> None:
    seconds.sort()
    rows[JOBS, ()] = row = _histogram(seconds, ROUNDING_EDGES_SECONDS)
    if fast_runs := row.get(0):
        rows[FAST, ()] = _histogram(seconds[:fast_runs], _FAST_EDGES)
    if slow_runs := row.get(len(ROUNDING_EDGES_SECONDS)):
        rows[SLOW, ()] = _histogram(seconds[-slow_runs:], _SLOW_EDGES)
    row[_FIELD["total_us"]] = _microseconds(seconds)
    row[_FIELD["longest_us"]] = round(seconds[-1] * 1e6)
    row[_FIELD["last_success"]] = pack_instant(last_at)


def _add_failures(
    rows: Rows, runs: list[_Failed], worker_name: str, stacks: Mapping[int, bytes]
) -> None:
    for table, own in (JOBS, runs), (EXPECTED, [run for run in runs if run.failure.is_expected]):
        if own:
            failures = sum(run.outcome == "failure" for run in own)
            rows[table, ()] |= _row(table, failures=failures, retries=len(own) - failures)
    if failed_at := [r.at for r in runs if r.outcome == "failure" and not r.failure.is_expected]:
        rows[JOBS, ()] |= _row(JOBS, last_failure=pack_instant(max(failed_at)))
    _add_errors(rows, ERRORS, runs, worker_name, stacks)
    latest = (
        FailedRun(
            round(run.at * 1000),
            round(run.seconds * 1e6),
            run.outcome,
            run.job_id or "",
            worker_name,
            run.failure.kind[0],
            run.tenant or "",
        )
        for run in sorted(runs, key=itemgetter(0))[-MAX_FAILED_RUNS:]
    )
    rows[FAILED_RUNS, ()] = {1: [[*run] for run in latest]}


def _add_errors(
    rows: Rows, table: Table, runs: list[_Failed], worker_name: str, stacks: Mapping[int, bytes]
) -> None:
    by_kind: dict[Kind, list[_Failed]] = {}
    for run in runs:
        has_room = run.failure.kind in by_kind or len(by_kind) < MAX_ERROR_KINDS
        by_kind.setdefault(run.failure.kind if has_room else _OTHER_KIND, []).append(run)
    for kind, own in by_kind.items():
        own.sort(key=itemgetter(0))
        at, _, _, job_id, (_, message, line, stack, is_expected, _), tenant = own[-1]
        packed = stacks.get(stack) if isinstance(stack, int) else stack
        frames = loads(packed) if packed else ()
        example = Example(at, job_id, worker_name, message, line, frames, is_expected, tenant)
        for job_line, count in Counter(run.failure.job_line for run in own).items():
            if job_line and kind is not _OTHER_KIND:
                rows[ERROR_LINES, (*kind, str(job_line))] = _row(ERROR_LINES, count=count)
        rows[table, kind] = _row(
            table,
            count=len(own),
            run_us=_microseconds(run.seconds for run in own),
            first_to_end=600 - int(own[0].at % 600),
            start_to_last=int(at % 600),
            example=example.pack(),
        )


def _add_waits(rows: Rows, seconds: list[float]) -> None:
    seconds.sort()
    total_us = _microseconds(seconds)
    rows[JOBS, ()] |= _row(JOBS, wait_count=len(seconds), wait_us=total_us)
    rows[WAITS, ()] = _histogram(seconds, FINE_ROUNDING_EDGES_SECONDS)
    rows[WAITS, ()] |= _row(WAITS, total_us=total_us, longest_us=round(seconds[-1] * 1e6))
