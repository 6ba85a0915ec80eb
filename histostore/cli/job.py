"""``histostore job``: one class's figures and histogram."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from histostore.cli import options
from histostore.cli.terminal import (
    NEW_LINE,
    Cell,
    Form,
    console,
    format_instant,
    format_window,
    no_runs,
    print_table,
    say,
)
from histostore.errors import NotFoundError
from histostore.query import formats

if TYPE_CHECKING:
    from histostore import Metrics

_MAX_BAR_WIDTH = 50
_WIDTH_BESIDE_BARS = 32
_MAX_SUGGESTIONS = 3


@click.command()
@click.argument("name")
@options.window_options()
@options.queue_option
@options.query_options
def job(metrics: Metrics, form: Form, name: str, queue: str | None, **when: str | None) -> None:
    """Draw the histogram of one job class."""
    from histostore.query.columns import terminal_columns

    report = metrics.job(name, queue=queue, **when)
    if form.print(report):
        return
    if not (report.executions or report.skipped):
        known = [entry.job_class for entry in metrics.jobs(**when).jobs]
        raise NotFoundError(no_runs(report, f"runs of {name!r}", _remedy(name, queue, known)))
    title = name if queue is None else f"{name} in queue {queue}"
    say((title, "bold"), f", {format_window(report)}", NEW_LINE)
    columns = terminal_columns(metrics.settings.insights)
    print_table(",", [[(c.short, "dim"), c.text(report, formats.NOT_MEASURED)] for c in columns])
    say()
    if any(report.histogram):
        _print_histogram(report.fine_histogram or report.histogram)
    else:
        say("No histogram: only successful runs are timed.")
    slowest = [
        [formats.duration(run.seconds), run.job_id, run.outcome, format_instant(run.at), run.worker]
        for run in report.slowest
        if run.job_id
    ]
    if slowest:
        say()
        print_table("slowest, job id, outcome, ended, worker", slowest)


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


def _print_histogram(counts: Sequence[int]) -> None:
    output, labels = console(), formats.bucket_labels(counts)
    bar_width = max(1, min(_MAX_BAR_WIDTH, output.width - _WIDTH_BESIDE_BARS))
    block = "#" if output.options.ascii_only else "█"
    filled = [bucket for bucket, count in enumerate(counts) if count]
    rows: list[list[Cell]] = []
    for bucket in range(filled[0], filled[-1] + 1):
        count = counts[bucket]
        # One slow run among a million still gets a bar.
        bar = block * (max(1, round(bar_width * count / max(counts))) if count else 0)
        rows.append([labels[bucket], f"{count:,}", f"{count / sum(counts):.1%}", (bar, "cyan")])
    print_table(">run time, >runs, >share,", rows)
