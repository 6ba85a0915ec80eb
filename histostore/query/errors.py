"""Failures and retries, grouped by the exception's type and by where it was raised."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, lru_cache
from itertools import starmap

import numpy as np

from histostore.query import formats
from histostore.query.jobs import report_header
from histostore.query.results import Document, Report, instant
from histostore.query.summaries import JOB_CLASS, errors_in, selecting
from histostore.query.window import Window
from histostore.storage.read.attachments import examples
from histostore.storage.read.index import Names
from histostore.storage.read.rows import Integers, Rows
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.job_tables import CAUSED_BY, ERROR_LINES, ERRORS, LOGGED, Example
from histostore.storage.schema.tables import JOBS, Table

_NO_EXCEPTION = ("", "", "")


@dataclass(frozen=True, kw_only=True)
class Frame(Document):
    file: str
    line: int | None
    function: str


@lru_cache(maxsize=4096)
def frame(file: str, line: int | None, function: str) -> Frame:
    """Stacks share most of their frames."""
    return Frame(file=file, line=line, function=function)


@dataclass(frozen=True, kw_only=True)
class ErrorExample(Document):
    job_id: str | None
    at: datetime
    worker: str
    stack: tuple[Frame, ...] | None
    message: str | None
    tenant: str | None = None


@dataclass(frozen=True, kw_only=True)
class ErrorStep(Document):
    at: datetime
    count: int


@dataclass(frozen=True, kw_only=True)
class ErrorLine(Document):
    line: int
    count: int


@dataclass(frozen=True, kw_only=True)
class ErrorSummary(Document):
    """One kind of error of one class. `example` is its latest, which may be after the window.

    `lines` are those of the job's own function. One that a success `logged` has its logger's name
    for an `error_type`.
    """

    job_class: str
    error_type: str | None
    cause_type: str | None = None
    location: Frame | None
    lines: tuple[ErrorLine, ...] = ()
    logged: bool = False
    expected: bool = False
    count: int
    first_at: datetime
    last_at: datetime
    series: tuple[ErrorStep, ...]
    example: ErrorExample | None

    @property
    def title(self) -> str:
        name = formats.error_type(self.error_type)
        if self.logged:
            return f"Logged by {name}"
        return name + (CAUSED_BY + self.cause_type if self.cause_type else "")

    @property
    def where(self) -> str:
        """Its place, and the job's own lines unless they say no more."""
        if self.location is None:
            return ""
        lines = [f"{each.line} ({each.count:,}×)" for each in self.lines]
        if not lines or [self.location.line] == [each.line for each in self.lines]:
            return formats.location(self.location)
        place = formats.location(replace(self.location, line=None) if lines[1:] else self.location)
        return f"{place}, at the job's line{'s' * (len(lines) > 1)} {', '.join(lines)}"


@dataclass(frozen=True, kw_only=True)
class ErrorsReport(Report):
    errors: tuple[ErrorSummary, ...]


@dataclass
class _Tally:
    counts: Counter[int] = field(default_factory=Counter)
    instants: list[int] = field(default_factory=list)
    lines: Counter[int] = field(default_factory=Counter)


def read_errors(
    snapshot: Snapshot, window: Window, job_class: str | None, queue: str | None
) -> ErrorsReport:
    select = selecting(job_class, queue)
    tallies = {table: defaultdict[Names, _Tally](_Tally) for table in (ERRORS, LOGGED)}
    span = max(window.step_seconds, ERRORS.fields[-1].span_seconds)
    for jobs in snapshot.read_parts(JOBS, *window.span, select, [*tallies, ERROR_LINES]):
        # Older workers count a failure without a row of its error. Only its step is known.
        _add(tallies[ERRORS], jobs, errors_in(jobs) - jobs.added(ERRORS, "count"), jobs.at, jobs.at)
        for table, (rows, matches) in jobs.details.items():
            counts = rows.column("count") * (matches >= 0)
            if table is ERROR_LINES:
                _add_lines(tallies[ERRORS], rows, counts)
            else:
                span_at = rows.at // span * span
                first_at = span_at + span - rows.column("first_to_end")
                _add(tallies[table], rows, counts, first_at, span_at + rows.column("start_to_last"))

    # Most counts are small, so hundreds of errors can share their steps.
    step, summaries = cache(lambda at, count: ErrorStep(at=instant(at), count=count)), []
    for table, own in tallies.items():
        found = examples(snapshot, table, select, window.start) if own else ()
        latest = {_kind(names): each for names, each in sorted(found, key=lambda p: p[1].at)}
        for kind, each in sorted(own.items()):
            summaries.append(_summary(table, kind, each, latest.get(kind), step))
    errors = tuple(sorted(summaries, key=lambda each: -each.count))
    return ErrorsReport(errors=errors, **report_header(snapshot, window, jobs.warnings))


def _kind(names: Names) -> Names:
    """Leave out the queue: one error in two queues is one error."""
    return (names[JOB_CLASS], *(names[2:] or _NO_EXCEPTION))


def _add(
    tallies: dict[Names, _Tally],
    rows: Rows,
    counts: Integers,
    first_at: Integers,
    last_at: Integers,
) -> None:
    counted = np.flatnonzero(counts > 0)
    for own in np.split(counted, np.flatnonzero(np.diff(rows.series[counted])) + 1):
        if len(own):
            tally = tallies[_kind(rows.names[rows.series[own[0]]])]
            tally.counts.update(dict(zip(rows.at[own].tolist(), counts[own].tolist(), strict=True)))
            tally.instants += (int(first_at[own[0]]), int(last_at[own[-1]]))


def _add_lines(tallies: dict[Names, _Tally], rows: Rows, counts: Integers) -> None:
    sums = np.bincount(rows.series, counts).tolist()
    for (*names, line), count in zip(rows.names, sums, strict=True):
        if line.isdecimal() and (tally := tallies.get(_kind(tuple(names)))):
            tally.lines[int(line)] += int(count)


def _summary(
    table: Table,
    kind: Names,
    tally: _Tally,
    example: Example | None,
    step: Callable[..., ErrorStep],
) -> ErrorSummary:
    job_class, error_type, file, function = kind
    function, _, cause_type = function.partition(CAUSED_BY)
    line = example.line if example else None
    return ErrorSummary(
        job_class=job_class,
        error_type=error_type or None,
        location=frame(file, line, function) if file else None,
        cause_type=cause_type or None,
        lines=tuple(ErrorLine(line=line, count=count) for line, count in tally.lines.most_common()),
        logged=table is LOGGED,
        expected=bool(example and example.is_expected),
        count=tally.counts.total(),
        first_at=instant(min(tally.instants)),
        last_at=instant(max(tally.instants)),
        series=tuple(starmap(step, sorted(tally.counts.items()))),
        example=_example(example) if example else None,
    )


def _example(example: Example) -> ErrorExample:
    return ErrorExample(
        job_id=example.job_id,
        at=instant(int(example.at)),
        worker=example.worker,
        stack=tuple(starmap(frame, example.stack)) or None,
        message=example.message,
        tenant=example.tenant,
    )
