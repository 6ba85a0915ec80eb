"""``histostore top``: a table of job classes or queues."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import click
from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from histostore.cli import options
from histostore.cli.terminal import (
    Document,
    console,
    print_data,
    print_json,
    print_warnings,
    warn,
)
from histostore.cli.windows import describe_window, no_runs
from histostore.errors import QueryError, StoreError
from histostore.names import printable
from histostore.query.columns import (
    COLUMNS,
    QUEUE_FIGURES,
    Column,
    F,
    class_columns,
    terminal_columns,
    value_of,
)
from histostore.query.results import COST_FIGURES, JobsReport, QueuesReport
from histostore.settings import parse_duration

if TYPE_CHECKING:
    from histostore import Metrics

# In a narrow terminal whole columns go, in this order, so that no figure is ever cut short.
_FIRST_TO_HIDE = ("failed", "total", "successes", "max", "cpu%", "p99", "wait", "retries", "p50",
                  "cpu", "growth", "peak", "mean", "skipped", "failures", "runs", "p95",
                  "busy")  # fmt: skip
_NAME_WIDTH_WORTH_KEEPING = 36
_COLUMN_GAP = 2


@dataclass(frozen=True)
class _Listing:
    """Which list of a document is shown, and how."""

    list_key: str
    name_key: str
    columns: list[Column]
    sort_column: Column | None  # None sorts by name
    reverse: bool
    limit: int | None

    def rows(self, document: Document) -> list[Document]:
        return self.ordered(document[self.list_key])

    def ordered(self, rows: Sequence[F]) -> list[F]:
        if self.sort_column is not None:
            return self.sort_column.ordered(rows, descending=not self.reverse)[: self.limit]
        by_name = sorted(rows, key=lambda row: value_of(row, self.name_key).casefold())
        return by_name[:: -1 if self.reverse else 1][: self.limit]

    def arranged(self, document: Document) -> Document:
        return {**document, self.list_key: self.rows(document)}

    def render(self, document: Document, width: int) -> RenderableType:
        rows = self.rows(document)
        if not rows:
            return Text(
                no_runs(
                    document, "runs", "" if document["kept_since"] else "Try a longer --period."
                )
            )
        names = [printable(row[self.name_key]) for row in rows]
        name_width = min(max(map(cell_len, [self.name_key, *names])), _NAME_WIDTH_WORTH_KEEPING)
        has_skips = any(row["skipped"] for row in rows)
        wanted = [
            c for c in self.columns if c.figure != "skipped" or has_skips or c is self.sort_column
        ]
        columns = self._columns_that_fit(wanted, rows, width - name_width)

        # Laid out here, because rich's Table takes two milliseconds for each row.
        cells = [
            [cell.rjust(size) for cell in (column.short, *(column.text(r, "-") for r in rows))]
            for column, size in columns.items()
        ]
        figures = ["".join(line) for line in zip(*cells, strict=True)] or [""] * (len(rows) + 1)
        names.insert(0, self.name_key.replace("_", " "))
        name_width = max(2, min(max(map(cell_len, names)), width - len(figures[0])))
        lines = []
        for name, line in zip(names, figures, strict=True):
            first, *rest = chop_cells(name, name_width)
            lines += [set_cell_size(first, name_width) + line, *rest]
        heading = Text(lines[0], style="bold")
        if self.sort_column is not None:
            heading.highlight_regex(
                f"(?<= ){re.escape(self.sort_column.short)}(?= |$)", "underline"
            )
        table = Group(heading, Text("\n".join(lines[1:]), no_wrap=True))

        footer = f"{len(rows)} of {len(document[self.list_key])}, {describe_window(document)}"
        if hidden := [column.short for column in wanted if column not in columns]:
            footer += f"\nToo narrow for: {', '.join(hidden)}"
        return Group(table, Text(footer, style="dim"))

    def _columns_that_fit(
        self, columns: list[Column], rows: list[Document], width: int
    ) -> dict[Column, int]:
        widths = {
            column: _COLUMN_GAP + max(len(column.short), *(len(column.text(r, "-")) for r in rows))
            for column in columns
        }
        others = [column for column in columns if column is not self.sort_column]
        for column in sorted(others, key=lambda each: _FIRST_TO_HIDE.index(each.short)):
            if sum(widths.values()) > width:
                del widths[column]
        return widths


def _sort_column(typed: str, insights: bool, by_queue: bool) -> Column | None:
    """Accept a column's heading, here or on the page, or its JSON key."""
    wanted = typed.strip().lower().replace("-", "_").replace(" ", "_")
    if wanted in ("name", "job_class", "class", "queue"):
        return None
    for column in COLUMNS.values():
        if wanted in (
            column.short,
            column.figure,
            column.heading.lower().replace(" ", "_") or None,
        ):
            if column.figure in COST_FIGURES and not insights:
                raise QueryError(f"Sorting by {column.short} needs HISTOSTORE_INSIGHTS=true.")
            if column.figure in QUEUE_FIGURES and not by_queue:
                raise QueryError(f"Sorting by {column.short} needs --by-queue.")
            return column
    headings = ", ".join(column.short for column in class_columns(insights))
    raise QueryError(f"There is no column {typed!r}. Sort by one of: name, {headings}.")


def _watch(
    read: Callable[[], Document], listing: _Listing, interval_seconds: float, as_json: bool
) -> NoReturn:
    """Redraw a terminal in place; append to anything else."""
    output = console()
    in_place = output.is_terminal and not output.is_dumb_terminal and not as_json
    document = read()  # A wrong URL fails at once. Only later outages are waited out.
    screen = Live(console=output, screen=True, auto_refresh=False)
    trouble: list[str] = []
    try:
        while True:
            if in_place:
                notices = [*trouble, *document["warnings"]]
                lines = [Text(printable(notice), style="yellow") for notice in notices]
                screen.start()
                screen.update(Group(*lines, listing.render(document, output.width)), refresh=True)
            elif trouble:
                warn(trouble[0])
            elif as_json:
                print_json(listing.arranged(document), indent=None)
            else:
                print_warnings(document)
                output.print(listing.render(document, output.width), "")
            time.sleep(interval_seconds)
            try:
                document, trouble = read(), []
            except StoreError as error:
                trouble = [str(error)]
    finally:
        screen.stop()


@click.command()
@options.period_option
@options.start_option
@options.end_option
@options.queue_option
@click.option("-q", "--filter", "text", metavar="TEXT", help="Only classes with this in the name.")
@click.option("--by-queue", is_flag=True, help="List queues instead of classes.")
@click.option(
    "--sort",
    metavar="COLUMN",
    default="busy",
    show_default=True,
    help=f"One of: name, {', '.join(column.short for column in COLUMNS.values())}.",
)
@click.option("--reverse", is_flag=True, help="Smallest first.")
@click.option("-n", "--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N.")
@click.option("--watch", is_flag=True, help="Refresh until Ctrl-C.")
@click.option(
    "--interval", metavar="DURATION", default="5s", show_default=True, help="For --watch."
)
@options.format_options
@options.metrics_options
def top(
    metrics: Metrics,
    queue: str | None,
    text: str | None,
    by_queue: bool,
    sort: str,
    reverse: bool,
    limit: int | None,
    watch: bool,
    interval: str,
    form: str | None,
    **when: str | None,
) -> None:
    """List job classes, the busiest first."""
    if by_queue and (queue or text):
        raise click.UsageError("--by-queue lists every queue; leave out --queue and --filter.")
    if watch and form == "csv":
        raise click.UsageError("--csv prints one table; leave out --watch.")
    insights = metrics.contents(**when).insights
    sort_column = _sort_column(sort, insights, by_queue)
    columns = terminal_columns(insights)
    listing = _Listing(
        list_key="queues" if by_queue else "jobs",
        name_key="queue" if by_queue else "job_class",
        columns=[*dict.fromkeys([*columns, sort_column or columns[0]])],
        sort_column=sort_column,
        reverse=reverse,
        limit=limit,
    )

    def read() -> JobsReport | QueuesReport:
        return metrics.queues(**when) if by_queue else metrics.jobs(q=text, queue=queue, **when)

    if watch:
        seconds = parse_duration(interval, "--interval")
        _watch(lambda: read().to_dict(), listing, seconds, form == "json")
    report = read()
    rows: Any = {listing.list_key: tuple(listing.ordered(getattr(report, listing.list_key)))}
    if not print_data(replace(report, **rows), form):
        output = console()
        output.print(listing.render(report.to_dict(), output.width))
