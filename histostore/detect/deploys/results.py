"""What a deploy comparison returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from histostore.buckets import FINE_EDGES_SECONDS
from histostore.query.errors import Frame
from histostore.query.profile import Place
from histostore.query.results import Deploy, Document, Report, Summary

Verdict = Literal["regressed", "improved", "unchanged", "not_enough_data"]
NoticeKind = Literal[
    "between_marks", "failed", "stopped", "renamed", "fewer_runs", "more_runs", "waiting",
    "expected", "faster", "slower", "restored", "warm_up",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Cause(Document):
    """The error that grew most. It `is_new` if no run that is kept had it before the deploy."""

    error_type: str
    location: Frame | None
    is_new: bool

    @property
    def text(self) -> str:
        where = f" in {self.location.function} ({self.location.file})" if self.location else ""
        return f"{self.error_type}{where}{', new since the deploy' if self.is_new else ''}"


@dataclass(frozen=True, kw_only=True)
class Change(Document):
    """A figure that moved. `metric` names it as a summary does, or is ``failure_rate``."""

    metric: str
    before: float
    after: float
    text: str
    verdict: Literal["regressed", "improved"]
    error: Cause | None = None
    place: Place | None = None  # the one that grew most, in a class that is slower
    signal: str | None = None
    began_at: datetime | None = None
    ended_at: datetime | None = None
    ended_by: str | None = None  # the label of the deploy that rolled it back or fixed it

    @property
    def cause_text(self) -> str:
        return cause.text if (cause := self.error or self.place) else ""


@dataclass(frozen=True, kw_only=True)
class JobComparison(Document):
    """One class on both sides of a deploy. Its changes are listed worst first."""

    job_class: str
    verdict: Verdict
    changes: tuple[Change, ...]
    before: Summary
    after: Summary
    before_histogram: tuple[int, ...]
    after_histogram: tuple[int, ...]
    before_fine_histogram: tuple[int, ...] | None = None
    after_fine_histogram: tuple[int, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Notice(Document):
    """Something that deserves a look and changes no verdict."""

    kind: NoticeKind
    job_class: str
    text: str


@dataclass(frozen=True, kw_only=True)
class CompareReport(Report):
    """What a deploy changed, worst class first.

    The earlier span runs from `start` to `before_end` and the later from `after_start` to `end`.
    `verdict` is the first class's, or ``not_enough_data`` while a rise may be warm-up. Classes
    that `appeared` or `vanished` are in `jobs` too. `together_with` has the marks that lie too
    near to be told apart from `deploy`, and `not_run_since` the rare classes still to be judged.
    """

    deploy: Deploy
    verdict: Verdict
    before_end: datetime
    after_start: datetime
    span_seconds: int
    bucket_edges_seconds: tuple[float, ...]
    fine_bucket_edges_seconds: tuple[float, ...] = FINE_EDGES_SECONDS
    jobs: tuple[JobComparison, ...] = ()
    appeared: tuple[str, ...] = ()
    vanished: tuple[str, ...] = ()
    together_with: tuple[Deploy, ...] = ()
    notices: tuple[Notice, ...] = ()
    not_run_since: tuple[str, ...] = ()

    def with_changes(self, revise: Callable[[CompareReport, Change], Change]) -> CompareReport:
        jobs = list(self.jobs)
        for place, job in enumerate(jobs):
            if job.changes:
                jobs[place] = replace(job, changes=tuple(revise(self, c) for c in job.changes))
        return replace(self, jobs=tuple(jobs)) if self.jobs else self


@dataclass(frozen=True, kw_only=True)
class ClassChange(Change):
    """A change with its class. A regression is `standing` until the class is as it was."""

    job_class: str
    standing: bool = False


@dataclass(frozen=True, kw_only=True)
class DeployVerdict(Document):
    """A comparison in brief. `verdict` is None until it has been worked out."""

    deploy: Deploy
    verdict: Verdict | None
    together_with: tuple[Deploy, ...] = ()
    changes: tuple[ClassChange, ...] = ()
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True, kw_only=True)
class VerdictsReport(Document):
    """Newest first. A search cannot match the classes of deploys that are `not_judged` yet."""

    verdicts: tuple[DeployVerdict, ...]
    not_judged: int = 0
