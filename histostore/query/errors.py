"""Failures and retries, grouped by the exception's type and by where it was raised."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np

from histostore.query.jobs import report_header, selecting
from histostore.query.results import Document, Report, instant
from histostore.query.summaries import JOB_CLASS, Integers
from histostore.query.window import Window
from histostore.storage.read.index import Names
from histostore.storage.read.rows import Rows
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.job_tables import ERRORS, Example
from histostore.storage.schema.tables import JOBS

_NO_EXCEPTION = ("", "", "")


@dataclass(frozen=True, kw_only=True)
class Frame(Document):
    file: str
    line: int | None
    function: str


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
class ErrorSummary(Document):
    """One kind of error of one class. `example` is its latest, which may be after the window."""

    job_class: str
    error_type: str | None
    location: Frame | None
    expected: bool = False
    count: int
    first_at: datetime
    last_at: datetime
    series: tuple[ErrorStep, ...]
    example: ErrorExample | None


@dataclass(frozen=True, kw_only=True)
class ErrorsReport(Report):
    errors: tuple[ErrorSummary, ...]


@dataclass
class _Tally:
    counts: Counter[int] = field(default_factory=Counter)
    instants: list[int] = field(default_factory=list)


def read_errors(
    snapshot: Snapshot, window: Window, job_class: str | None, queue: str | None
) -> ErrorsReport:
    select = selecting(queue, lambda names: job_class in (None, names[JOB_CLASS]))
    tallies: dict[Names, _Tally] = defaultdict(_Tally)
    span = max(window.step_seconds, ERRORS.fields[-1].span_seconds)
    for jobs in snapshot.read_parts(JOBS, window.tier, window.start, window.end, select, [ERRORS]):
        errors, matches = jobs.details[ERRORS]
        counts, span_at = errors.column("count") * (matches >= 0), errors.at // span * span
        first_at = span_at + span - errors.column("first_to_end")
        _add(tallies, errors, counts, first_at, span_at + errors.column("start_to_last"))
        # Older workers count a failure without a row here. Only its step is known.
        rest = jobs.column("failures") + jobs.column("retries")
        np.subtract.at(rest, matches, counts)
        _add(tallies, jobs, rest, jobs.at, jobs.at)

    found = snapshot.runs.examples(select, window.start)
    examples = {_kind(names): each for names, each in sorted(found, key=lambda pair: pair[1].at)}
    instants = {at: instant(at) for at in window.steps}
    summaries = [
        _summary(kind, each, examples.get(kind), instants) for kind, each in sorted(tallies.items())
    ]
    return ErrorsReport(
        errors=tuple(sorted(summaries, key=lambda each: -each.count)),
        **report_header(snapshot, window, jobs.problems),
    )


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


def _summary(
    kind: Names, tally: _Tally, example: Example | None, instants: dict[int, datetime]
) -> ErrorSummary:
    job_class, error_type, file, function = kind
    line = example.line if example else None
    return ErrorSummary(
        job_class=job_class,
        error_type=error_type or None,
        location=Frame(file=file, line=line, function=function) if file else None,
        expected=bool(example and example.is_expected),
        count=tally.counts.total(),
        first_at=instant(min(tally.instants)),
        last_at=instant(max(tally.instants)),
        series=tuple(ErrorStep(at=instants[at], count=n) for at, n in sorted(tally.counts.items())),
        example=_example(example) if example else None,
    )


def _example(example: Example) -> ErrorExample:
    stack = tuple(Frame(file=file, line=line, function=name) for file, line, name in example.stack)
    return ErrorExample(
        job_id=example.job_id,
        at=instant(int(example.at)),
        worker=example.worker,
        stack=stack or None,
        message=example.message,
        tenant=example.tenant,
    )
