"""What a deploy comparison returns."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from histostore.analysis.results import Deploy, Document, Report, Summary

Verdict = Literal["regressed", "improved", "unchanged", "not_enough_data"]


@dataclass(frozen=True, kw_only=True)
class Change(Document):
    """A figure that moved. `metric` names it as a summary does, or is ``failure_rate``."""

    metric: str
    before: float
    after: float
    text: str
    verdict: Literal["regressed", "improved"]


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


@dataclass(frozen=True, kw_only=True)
class CompareReport(Report):
    """What a deploy changed, worst class first.

    The earlier span runs from `start` to `before_end` and the later from `after_start` to `end`.
    `verdict` is the first class's. Classes that `appeared` or `vanished` are in `jobs` too.
    """

    deploy: Deploy
    verdict: Verdict
    before_end: datetime
    after_start: datetime
    span_seconds: int
    bucket_edges_seconds: tuple[float, ...]
    jobs: tuple[JobComparison, ...]
    appeared: tuple[str, ...]
    vanished: tuple[str, ...]
