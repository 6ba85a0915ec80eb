"""The figures of a summary: what each is called, and how it reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from histostore.cli.terminal import Document
from histostore.query import formats


@dataclass(frozen=True)
class Column:
    heading: str
    key: str
    format: Callable[[Any], str]
    needs_insights: bool = False

    def cell(self, summary: Document, absent: str = "-") -> str:
        figure = summary.get(self.key)
        return absent if figure is None else self.format(figure)


COLUMNS = (
    Column("runs", "executions", formats.count),
    Column("successes", "successes", formats.count),
    Column("failures", "failures", formats.count),
    Column("retries", "retries", formats.count),
    Column("skipped", "skipped", formats.count),
    Column("total", "total_seconds", formats.duration),
    Column("failed", "failed_seconds", formats.duration),
    Column("mean", "mean_seconds", formats.duration),
    Column("p50", "p50_seconds", formats.percentile),
    Column("p95", "p95_seconds", formats.percentile),
    Column("p99", "p99_seconds", formats.percentile),
    Column("max", "max_seconds", formats.duration),
    Column("wait", "mean_wait_seconds", formats.duration),
    Column("cpu", "mean_cpu_seconds", formats.duration, needs_insights=True),
    Column("cpu%", "cpu_share", formats.share, needs_insights=True),
    Column("peak", "peak_memory_bytes", formats.size, needs_insights=True),
    Column("growth", "heap_growth_bytes", formats.size, needs_insights=True),
)


def available_columns(insights: bool) -> list[Column]:
    return [column for column in COLUMNS if insights or not column.needs_insights]
