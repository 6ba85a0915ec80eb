"""The figures of a summary, for pages and the terminal: what each is called, and how it reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from histostore.query.formats import count, duration, percentile, share, size
from histostore.query.results import COST_FIGURES, Document

D = TypeVar("D", bound=Document)


@dataclass(frozen=True)
class Column:
    """`short` is for the terminal and `heading` for pages, which leave out a column with none."""

    figure: str
    heading: str
    short: str
    format: Callable[[Any], str]
    meaning: str

    def value(self, summary: Document) -> Any:
        return getattr(summary, self.figure, None)

    def text(self, summary: Document, absent: str | None = None) -> str:
        value = self.value(summary)
        return absent if value is None and absent else self.format(value)

    def ordered(self, summaries: Sequence[D], *, descending: bool) -> list[D]:
        """What was not measured goes last."""
        measured = [each for each in summaries if self.value(each) is not None]
        unmeasured = [each for each in summaries if self.value(each) is None]
        return sorted(measured, key=self.value, reverse=descending) + unmeasured


_ESTIMATE = "of successful runs took at most this long; an estimate inside a bucket"
_WAITED = "of the runs waited at most this long"
_TABLE = (
    ("executions", "", "runs", count, "Successes, failures and retries"),
    ("successes", "Successes", "successes", count, "Runs that succeeded"),
    ("failures", "Failures", "failures", count, "Runs that failed for good"),
    ("retries", "Retries", "retries", count, "Attempts that ended and will run again"),
    ("skipped", "Skipped", "skipped", count, "Jobs that never ran: expired, revoked or the like"),
    ("failure_rate", "Failure rate", "fail%", share, "Failures and retries over all runs"),
    ("busy_seconds", "Busy", "busy", duration, "Time spent in all runs, failed ones too"),
    ("total_seconds", "Total", "total", duration, "Time spent in successful runs"),
    ("failed_seconds", "Failed time", "failed", duration, "Time spent in failures and retries"),
    ("mean_seconds", "Mean", "mean", duration, "Total time over successes"),
    ("p50_seconds", "p50", "p50", percentile, f"Half {_ESTIMATE}"),
    ("p95_seconds", "p95", "p95", percentile, f"95% {_ESTIMATE}"),
    ("p99_seconds", "p99", "p99", percentile, f"99% {_ESTIMATE}"),
    ("max_seconds", "Longest", "max", duration, "The longest successful run"),
    ("mean_wait_seconds", "Wait", "wait", duration, "Mean time in the queue"),
    ("p50_wait_seconds", "p50 wait", "p50_wait", duration, f"Half {_WAITED}"),
    ("p95_wait_seconds", "p95 wait", "p95_wait", duration, f"95% {_WAITED}"),
    ("max_wait_seconds", "Longest wait", "max_wait", duration, "The longest time in the queue"),
    ("mean_cpu_seconds", "CPU", "cpu", duration, "Mean CPU time of a run"),
    ("cpu_share", "CPU share", "cpu%", share, "CPU over run time: high computes, low waits"),
    ("peak_memory_bytes", "Peak memory", "peak", size, "The worker's highest during a run"),
    ("heap_growth_bytes", "Heap growth", "growth", size, "Left allocated by all runs; sampled"),
)
COLUMNS = {row[0]: Column(*row) for row in _TABLE}
QUEUE_FIGURES = ("p50_wait_seconds", "p95_wait_seconds", "max_wait_seconds")


def class_columns(insights: bool) -> list[Column]:
    hidden = (*QUEUE_FIGURES, *(() if insights else COST_FIGURES))
    return [each for each in COLUMNS.values() if each.figure not in hidden]


def terminal_columns(insights: bool) -> list[Column]:
    """The failure rate is shown only where it orders the rows."""
    return [each for each in class_columns(insights) if each.figure != "failure_rate"]
