"""``histostore job``: one class's figures and histogram."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click
from rich.table import Table
from rich.text import Text

from histostore.cli import options
from histostore.cli.terminal import (
    Document,
    console,
    format_instant,
    print_data,
)
from histostore.cli.windows import describe_window, no_runs
from histostore.errors import NotFoundError
from histostore.names import printable
from histostore.query import formats
from histostore.query.columns import terminal_columns

if TYPE_CHECKING:
    from histostore import Metrics

_MAX_BAR_WIDTH = 50
_WIDTH_BESIDE_BARS = 32
_MAX_SUGGESTIONS = 3


@click.command()
@click.argument("name")
@options.period_option
@options.start_option
@options.end_option
@options.queue_option
@options.format_options
@options.table_option
@options.metrics_options
def job(
    metrics: Metrics,
    name: str,
    queue: str | None,
    form: str | None,
    table: str | None,
    **when: str | None,
) -> None:
    """Draw the histogram of one job class."""
    report = metrics.job(name, queue=queue, **when)
    if print_data(report, form, table):
        return
    document = report.to_dict()
    if not (document["executions"] or document["skipped"]):
        known = [entry.job_class for entry in metrics.jobs(**when).jobs]
        raise NotFoundError(no_runs(document, f"runs of {name!r}", _remedy(name, queue, known)))
    output = console()
    title = name if queue is None else f"{name} in queue {queue}"
    output.print(Text.assemble((printable(title), "bold"), f", {describe_window(document)}\n"))
    output.print(_figures(document, metrics.settings.insights), "")
    if any(document["histogram"]):
        bar_width = max(1, min(_MAX_BAR_WIDTH, output.width - _WIDTH_BESIDE_BARS))
        output.print(_histogram(document, bar_width, "#" if output.options.ascii_only else "█"))
    else:
        output.print("No histogram: only successful runs are timed.")
    if known_runs := [run for run in document["slowest"] if run["job_id"]]:
        output.print("", _slowest(known_runs))


def _remedy(name: str, queue: str | None, known: Sequence[str]) -> str:
    if name in known:
        return f"It ran, but not in queue {queue!r}: leave out --queue."
    if near := _near_names(name, known):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return "Try a longer --period, or list the classes with 'histostore top'."


def _near_names(typed: str, known: Sequence[str]) -> list[str]:
    """Rank by likeness to the whole name or to its last part, since people skip the module."""
    wanted = typed.strip().casefold()

    def likeness(name: str) -> float:
        whole = name.casefold()
        last_part = re.split(r"[.:/]", whole)[-1]
        ratio = max(difflib.SequenceMatcher(None, wanted, s).ratio() for s in (whole, last_part))
        return max(ratio, 0.8) if wanted in whole else ratio

    ranked = sorted(((likeness(name), name) for name in known), reverse=True)[:_MAX_SUGGESTIONS]
    return [name for score, name in ranked if score >= max(0.6, ranked[0][0] - 0.1)]


def _figures(document: Document, insights: bool) -> Table:
    grid = Table.grid(padding=(0, 2))
    for column in terminal_columns(insights):
        grid.add_row(Text(column.short, style="dim"), column.text(document, formats.NOT_MEASURED))
    return grid


def _slowest(runs: Sequence[Document]) -> Table:
    table = Table("slowest", "job id", "outcome", "ended", "worker", box=None, pad_edge=False)
    table.columns[1].overflow = "fold"
    for run in runs:
        cells = (run["job_id"], run["outcome"], format_instant(run["at"]), run["worker"] or "-")
        table.add_row(formats.duration(run["seconds"]), *map(printable, cells))
    return table


def _histogram(document: Document, bar_width: int, block: str) -> Table:
    counts: list[int] = document["fine_histogram"] or document["histogram"]
    labels = formats.bucket_labels(counts)
    filled = [bucket for bucket, count in enumerate(counts) if count]

    table = Table(box=None, pad_edge=False)
    for heading in ("run time", "runs", "share"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column(style="cyan", no_wrap=True)
    for bucket in range(filled[0], filled[-1] + 1):
        count = counts[bucket]
        # One slow run among a million still gets a mark.
        length = max(1, round(bar_width * count / max(counts))) if count else 0
        share = f"{count / sum(counts):.1%}"
        table.add_row(labels[bucket], formats.count(count), share, block * length)
    return table
