"""The figures of a summary, for pages and the terminal: what each is called, and how it reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from histostore.query.formats import count, duration, percentile, share, size
from histostore.query.results import COST_FIGURES, Document

# A summary, or its JSON document.
Figures = Document | Mapping[str, Any]
F = TypeVar("F", bound=Figures)


def value_of(summary: Figures, name: str) -> Any:
    return getattr(summary, name, None) if isinstance(summary, Document) else summary.get(name)


@dataclass(frozen=True)
class Column:
    """`short` is for the terminal and `heading` for pages, which leave out a column with none."""

    figure: str
    heading: str
    short: str
    meaning: str
    format: Callable[[Any], str]

    def value(self, summary: Figures) -> Any:
        return value_of(summary, self.figure)

    def text(self, summary: Figures, absent: str | None = None) -> str:
        value = self.value(summary)
        return absent if value is None and absent else self.format(value)

    def ordered(self, summaries: Sequence[F], *, descending: bool) -> list[F]:
        """What was not measured goes last."""
        measured = [each for each in summaries if self.value(each) is not None]
        unmeasured = [each for each in summaries if self.value(each) is None]
        return sorted(measured, key=self.value, reverse=descending) + unmeasured


_ESTIMATE = "of successful runs took at most this long; an estimate inside a bucket"
_WAITED = "of the runs waited at most this long"
COLUMNS = {
    column.figure: column
    for column in (
        Column("executions", "", "runs", "Successes, failures and retries", count),
        Column("successes", "Successes", "successes", "Runs that succeeded", count),
        Column("failures", "Failures", "failures", "Runs that failed for good", count),
        Column("retries", "Retries", "retries", "Attempts that ended and will run again", count),
        Column(
            "skipped",
            "Skipped",
            "skipped",
            "Jobs that never ran: expired, revoked or the like",
            count,
        ),
        Column(
            "failure_rate", "Failure rate", "fail%", "Failures and retries over all runs", share
        ),
        Column("busy_seconds", "Busy", "busy", "Time spent in all runs, failed ones too", duration),
        Column("total_seconds", "Total", "total", "Time spent in successful runs", duration),
        Column(
            "failed_seconds",
            "Failed time",
            "failed",
            "Time spent in failures and retries",
            duration,
        ),
        Column("mean_seconds", "Mean", "mean", "Total time over successes", duration),
        Column("p50_seconds", "p50", "p50", f"Half {_ESTIMATE}", percentile),
        Column("p95_seconds", "p95", "p95", f"95% {_ESTIMATE}", percentile),
        Column("p99_seconds", "p99", "p99", f"99% {_ESTIMATE}", percentile),
        Column("max_seconds", "Longest", "max", "The longest successful run", duration),
        Column("mean_wait_seconds", "Wait", "wait", "Mean time in the queue", duration),
        Column("p50_wait_seconds", "p50 wait", "p50_wait", f"Half {_WAITED}", duration),
        Column("p95_wait_seconds", "p95 wait", "p95_wait", f"95% {_WAITED}", duration),
        Column(
            "max_wait_seconds",
            "Longest wait",
            "max_wait",
            "The longest time in the queue",
            duration,
        ),
        Column("mean_cpu_seconds", "CPU", "cpu", "Mean CPU time of a run", duration),
        Column(
            "cpu_share", "CPU share", "cpu%", "CPU over run time: high computes, low waits", share
        ),
        Column(
            "peak_memory_bytes", "Peak memory", "peak", "The worker's highest during a run", size
        ),
        Column(
            "heap_growth_bytes",
            "Heap growth",
            "growth",
            "Left allocated by all runs; sampled",
            size,
        ),
    )
}
QUEUE_FIGURES = ("p50_wait_seconds", "p95_wait_seconds", "max_wait_seconds")


def class_columns(insights: bool) -> list[Column]:
    hidden = (*QUEUE_FIGURES, *(() if insights else COST_FIGURES))
    return [each for each in COLUMNS.values() if each.figure not in hidden]


def terminal_columns(insights: bool) -> list[Column]:
    """The failure rate is shown only where it orders the rows."""
    return [each for each in class_columns(insights) if each.figure != "failure_rate"]
