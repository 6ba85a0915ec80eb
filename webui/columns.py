"""The figures of a summary as table columns: heading, meaning and format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from histostore.query.formats import count, duration, percentile, share, size
from histostore.query.results import COST_FIGURES, Summary

S = TypeVar("S", bound=Summary)


@dataclass(frozen=True)
class Column:
    figure: str
    heading: str
    meaning: str
    format: Callable[[Any], str]

    def value(self, summary: Summary) -> Any:
        return getattr(summary, self.figure, None)

    def text(self, summary: Summary) -> str:
        return self.format(self.value(summary))


_ESTIMATE = "of successful runs took at most this long; an estimate inside a bucket"
COLUMNS = {
    column.figure: column
    for column in (
        Column("successes", "Successes", "Runs that succeeded", count),
        Column("failures", "Failures", "Runs that failed for good", count),
        Column("retries", "Retries", "Attempts that ended and will run again", count),
        Column("skipped", "Skipped", "Jobs that never ran: expired, revoked or the like", count),
        Column("failure_rate", "Failure rate", "Failures and retries over all runs", share),
        Column("total_seconds", "Total", "Time spent in successful runs", duration),
        Column("failed_seconds", "Failed time", "Time spent in failures and retries", duration),
        Column("mean_seconds", "Mean", "Total time over successes", duration),
        Column("p50_seconds", "p50", f"Half {_ESTIMATE}", percentile),
        Column("p95_seconds", "p95", f"95% {_ESTIMATE}", percentile),
        Column("p99_seconds", "p99", f"99% {_ESTIMATE}", percentile),
        Column("max_seconds", "Longest", "The longest successful run", duration),
        Column("mean_wait_seconds", "Wait", "Mean time in the queue", duration),
        Column(
            "p50_wait_seconds", "p50 wait", "Half of the runs waited at most this long", duration
        ),
        Column(
            "p95_wait_seconds", "p95 wait", "95% of the runs waited at most this long", duration
        ),
        Column("max_wait_seconds", "Longest wait", "The longest time in the queue", duration),
        Column("mean_cpu_seconds", "CPU", "Mean CPU time of a run", duration),
        Column("cpu_share", "CPU share", "CPU over run time: high computes, low waits", share),
        Column("peak_memory_bytes", "Peak memory", "The worker's highest during a run", size),
        Column("heap_growth_bytes", "Heap growth", "Left allocated by all runs; sampled", size),
    )
}


_QUEUE_FIGURES = ("p50_wait_seconds", "p95_wait_seconds", "max_wait_seconds")


def visible_columns(insights: bool) -> list[Column]:
    """Return the figures of a class."""
    hidden = (*_QUEUE_FIGURES, *(() if insights else COST_FIGURES))
    return [each for each in COLUMNS.values() if each.figure not in hidden]


def table_columns(insights: bool, field: str, summaries: Sequence[Summary]) -> list[Column]:
    """Return as many as a table has room for. A queue's waits take the place of its cost."""
    shown = visible_columns(insights and field != "queue")
    shown += [COLUMNS[figure] for figure in _QUEUE_FIGURES if field == "queue"]
    hidden = ["failed_seconds", "max_seconds"]
    if not any(each.skipped for each in summaries):
        hidden.append("skipped")
    return [each for each in shown if each.figure not in hidden]


def cells(summary: Summary, columns: Sequence[Column]) -> list[tuple[str, Any, str, int]]:
    """Return each (figure, value, text, span). Unmeasured neighbours share one cell."""
    row: list[tuple[str, Any, str, int]] = []
    for column in columns:
        value = column.value(summary)
        span = row.pop()[-1] + 1 if value is None and row and row[-1][1] is None else 1
        row.append((column.figure, value, column.format(value), span))
    return row


def ordered(summaries: Sequence[S], sort: str, name_field: str) -> list[S]:
    """Sort by a figure or by "name"; a leading minus reverses. What was not measured goes last."""
    figure, descending = sort.removeprefix("-"), sort.startswith("-")
    if figure == "name":
        return sorted(
            summaries, key=lambda each: getattr(each, name_field).casefold(), reverse=descending
        )
    value = COLUMNS[figure].value
    measured = [each for each in summaries if value(each) is not None]
    unmeasured = [each for each in summaries if value(each) is None]
    return sorted(measured, key=value, reverse=descending) + unmeasured


def leaders(summaries: Sequence[S], figure: str, limit: int) -> list[S]:
    """Return those with the most of a figure, leaving out any that has none of it."""
    value = COLUMNS[figure].value
    having = [each for each in summaries if (value(each) or 0) > 0]
    return sorted(having, key=value, reverse=True)[:limit]
