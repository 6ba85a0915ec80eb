"""The table that ``histostore top`` prints, or keeps redrawing."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import click
from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from histostore import Metrics
from histostore.cli.stopping import StopRequest
from histostore.cli.terminal import console, format_window, no_runs, print_json, warn
from histostore.errors import QueryError, StoreError
from histostore.names import printable
from histostore.query.columns import COLUMNS, QUEUE_FIGURES, Column, class_columns, terminal_columns
from histostore.query.results import COST_FIGURES, Report, Summary

# In a narrow terminal whole columns go, in this order, so that no figure is ever cut short.
_FIRST_TO_HIDE = ("failed", "total", "successes", "max", "cpu%", "p99", "wait", "retries", "p50",
                  "cpu", "growth", "peak", "mean", "skipped", "failures", "runs", "p95",
                  "busy")  # fmt: skip
_NAME_WIDTH_WORTH_KEEPING = 36
_COLUMN_GAP = 2


class Listing:
    """Which list is read, and how it is shown. The arguments are the command's."""

    def __init__(self, metrics: Metrics, by_queue: bool, sort: str, **given: Any) -> None:
        when = {name: given[name] for name in ("period", "start", "end")}
        self.read: Callable[[], Report] = partial(metrics.queues, **when)
        if not by_queue:
            self.read = partial(metrics.jobs, q=given["text"], queue=given["queue"], **when)
        self.by_queue, self.reverse, self.limit = by_queue, given["reverse"], given["limit"]
        self.insights = metrics.contents(**when).insights
        self.sort_column = _column_named(sort, self.insights, by_queue)  # None sorts by name
        self._list_key, self._output = "queues" if by_queue else "jobs", console()

    def _name_of(self, row: Any) -> str:
        return str(row.queue if self.by_queue else row.job_class)

    def _rows(self, report: Report) -> list[Summary]:
        rows = getattr(report, self._list_key)
        if self.sort_column is not None:
            return self.sort_column.ordered(rows, descending=not self.reverse)[: self.limit]
        by_name = sorted(rows, key=lambda row: self._name_of(row).casefold(), reverse=self.reverse)
        return by_name[: self.limit]

    def arranged(self, report: Report) -> Report:
        rows: dict[str, Any] = {self._list_key: tuple(self._rows(report))}
        return replace(report, **rows)

    def _render(self, report: Report) -> RenderableType:
        if not (rows := self._rows(report)):
            remedy = "" if report.kept_since else "Try a longer --period."
            return Text(no_runs(report, "runs", remedy))
        names = ["queue" if self.by_queue else "job class"]
        names += [printable(self._name_of(row)) for row in rows]
        has_skips = any(row.skipped for row in rows)
        wanted = [c for c in terminal_columns(self.insights) if c.figure != "skipped" or has_skips]
        if self.sort_column and self.sort_column not in wanted:
            wanted.append(self.sort_column)
        cells = {c: [c.short, *(c.text(row, "-") for row in rows)] for c in wanted}
        widths = {column: _COLUMN_GAP + max(map(len, own)) for column, own in cells.items()}
        width, longest_name = self._output.width, max(map(cell_len, names))
        others = [column for column in wanted if column is not self.sort_column]
        for column in sorted(others, key=lambda each: _FIRST_TO_HIDE.index(each.short)):
            if sum(widths.values()) > width - min(longest_name, _NAME_WIDTH_WORTH_KEEPING):
                del widths[column]

        # Laid out here, because rich's Table takes two milliseconds for each row.
        name_width = max(2, min(longest_name, width - sum(widths.values())))
        lines = []
        for place, name in enumerate(names):
            first, *rest = chop_cells(name, name_width)
            figures = "".join(cells[column][place].rjust(size) for column, size in widths.items())
            lines += [set_cell_size(first, name_width) + figures, *rest]
        heading = Text(lines[0], style="bold")
        if sorted_by := self.sort_column:
            heading.highlight_regex(f"(?<= ){re.escape(sorted_by.short)}(?= |$)", "underline")
        footer = f"{len(rows)} of {len(getattr(report, self._list_key))}, {format_window(report)}"
        if hidden := [each.short for each in wanted if each not in widths]:
            footer += f"\nToo narrow for: {', '.join(hidden)}"
        return Group(heading, Text("\n".join(lines[1:]), no_wrap=True), Text(footer, style="dim"))

    def print(self, report: Report) -> None:
        self._output.print(self._render(report))

    def keep_showing(self, interval_seconds: float, as_json: bool) -> NoReturn:
        """Redraw a terminal in place; append to anything else."""
        in_place = self._output.is_terminal and not self._output.is_dumb_terminal and not as_json
        report = self.read()  # A wrong URL fails at once. Only later outages are waited out.
        screen = Live(console=self._output, screen=True, auto_refresh=False)
        trouble: list[str] = []
        stop = StopRequest()  # A KeyboardInterrupt is lost if it falls into a finalizer.
        try:
            while True:
                if in_place:
                    lines = [
                        Text(printable(each), "yellow") for each in (*trouble, *report.warnings)
                    ]
                    screen.start()
                    screen.update(Group(*lines, self._render(report)), refresh=True)
                elif trouble:
                    warn(*trouble)
                elif as_json:
                    print_json(self.arranged(report), indent=None)
                else:
                    warn(*report.warnings)
                    self._output.print(self._render(report), "")
                if stop.wait(interval_seconds):
                    raise click.Abort
                try:
                    report, trouble = self.read(), []
                except StoreError as error:
                    trouble = [str(error)]
        finally:
            screen.stop()


def _column_named(typed: str, insights: bool, by_queue: bool) -> Column | None:
    """Accept a column's heading, here or on the page, or its JSON key."""
    wanted = typed.strip().lower().replace("-", "_").replace(" ", "_")
    if wanted in ("name", "job_class", "class", "queue"):
        return None
    for column in COLUMNS.values():
        heading = column.heading.lower().replace(" ", "_")
        if wanted in (column.short, column.figure, heading or None):
            if column.figure in COST_FIGURES and not insights:
                raise QueryError(f"Sorting by {column.short} needs HISTOSTORE_INSIGHTS=true.")
            if column.figure in QUEUE_FIGURES and not by_queue:
                raise QueryError(f"Sorting by {column.short} needs --by-queue.")
            return column
    headings = ", ".join(column.short for column in class_columns(insights))
    raise QueryError(f"There is no column {typed!r}. Sort by one of: name, {headings}.")
