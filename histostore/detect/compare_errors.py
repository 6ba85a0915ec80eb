"""Name the error behind each failure regression."""

from collections.abc import Sequence
from dataclasses import replace

from histostore.detect.compare_results import Cause, Change, JobComparison
from histostore.detect.compare_spans import Spans
from histostore.detect.compare_verdicts import FEWEST_RUNS_TO_JUDGE
from histostore.query.errors import ErrorSummary, read_errors
from histostore.query.window import Window
from histostore.storage.read.store import Store
from histostore.storage.schema.tables import TEN_MINUTES

_CLASSES_EXPLAINED = 12


def name_errors(
    store: Store, spans: Spans, jobs: Sequence[JobComparison], now: float
) -> tuple[JobComparison, ...]:
    """Return the jobs, the first of them with an `error` on their failure regressions."""

    def explained(job: JobComparison, change: Change) -> Change:
        if (change.metric, change.verdict) != ("failure_rate", "regressed") or change.error:
            return change
        is_rare = job.after.executions < FEWEST_RUNS_TO_JUDGE
        end = min(spans.next_mark_at if is_rare else spans.end, now)
        return replace(change, error=_cause(store, job.job_class, spans.marks[0][0], end, now))

    worst = (
        replace(job, changes=tuple(explained(job, change) for change in job.changes))
        for job in jobs[:_CLASSES_EXPLAINED]
    )
    return (*worst, *jobs[_CLASSES_EXPLAINED:])


def _cause(store: Store, job_class: str, at: float, end: float, now: float) -> Cause | None:
    start = int(now - store.settings.trend_retention) // 600 * 600
    errors = read_errors(store, Window(start, end, 600, TEN_MINUTES), job_class, None).errors
    since = at // 600 * 600

    def growth(error: ErrorSummary) -> int:
        steps = ((step.at.timestamp() - since, step.count) for step in error.series)
        return sum(count if late >= 0 else -count for late, count in steps if late >= since - end)

    grown = max(errors, key=growth, default=None)
    if not grown or not grown.error_type:
        return None
    # An earlier failure of unknown type may have been this one.
    alike = (each for each in errors if each is grown or not each.error_type)
    is_new = all(each.first_at.timestamp() >= int(at) for each in alike)
    return Cause(error_type=grown.error_type, location=grown.location, is_new=is_new)
