"""The commands that look into a class: ``job``, ``errors``, ``profile``, ``runs``, ``tenants``."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from histostore.cli.options import ANY_CLASS, LIMIT, QUEUE, query, window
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
    from histostore.query.errors import ErrorSummary

_LISTED = 20
_MAX_BAR_WIDTH = 50
_WIDTH_BESIDE_BARS = 32


@query(*window(), QUEUE)
@click.argument("name")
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
    # People skip the module, so the last part of a name stands for it too.
    spellings = {s.casefold(): each for each in known for s in (re.split("[.:/]", each)[-1], each)}
    if near := difflib.get_close_matches(name.strip().casefold(), spellings, 1):
        return f"Did you mean {spellings[near[0]]!r}?"
    return "Try a longer --period, or list the classes with 'histostore top'."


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


@query(ANY_CLASS, *window(), QUEUE, LIMIT)
@click.option("--stack", is_flag=True, help="Show each example's stack.")
def errors(metrics: Metrics, form: Form, stack: bool, limit: int | None, **query: Any) -> None:
    """List errors, most frequent first: 20 by default, or all with --json or --csv."""
    report = metrics.errors(**query)
    listed = report.errors[: limit or (None if form.is_data else _LISTED)]
    if form.print(replace(report, errors=listed)):
        return
    if not listed:
        whose = f" of {query['job_class']}" if query["job_class"] else ""
        return say(no_runs(report, f"failure or retry{whose}"))
    for error in listed:
        say((f"{error.count:>7,}  {error.title}", "bold"), f"  {error.job_class}")
        for line in _details(error, stack):
            say(f"{'':9}{line}")
    say((f"{len(listed)} of {len(report.errors):,}, {format_window(report)}", "dim"))


def _details(error: ErrorSummary, with_stack: bool) -> list[str]:
    lines = [error.where] if error.where else []
    if example := error.example:
        whose = f"job {example.job_id}" if example.job_id else "no job id"
        whose += f", tenant {example.tenant}" if example.tenant else ""
        lines.append(f"latest {example.at:%Y-%m-%d %H:%M:%S} UTC on {example.worker}, {whose}")
        lines += [example.message] if example.message else []
        lines += [f"  {formats.location(frame)}" for frame in example.stack or () if with_stack]
    return lines


@query(*window(), QUEUE)
@click.argument("job_class", metavar="CLASS")
def profile(metrics: Metrics, job_class: str, form: Form, **query: Any) -> None:
    """Show the lines at which a class spends its time, largest first."""
    report = metrics.profile(job_class, **query)
    if form.print(report):
        return
    rows = [
        (
            f"{each.share:.0%}",
            formats.duration(each.seconds_per_run) if each.seconds_per_run else None,
            each.where,
            formats.location(each.via) if each.via and each.via != each.location else "",
        )
        for each in report.places
    ]
    print_table(">Share, >A run, Place, Called from", rows)
    say((f"{report.samples:,} samples, {format_window(report)}", "dim"))


@query(ANY_CLASS, *window(), QUEUE)
@click.option("--id", "job_id", metavar="ID", help="Find this job's attempts, however old.")
def runs(metrics: Metrics, job_class: str | None, form: Form, **query: Any) -> None:
    """List running jobs, the slowest runs and the latest failures, newest first."""
    report = metrics.runs(job_class, **query)
    if form.print(report):
        return
    rows = [
        (
            *(f"{run.at:%m-%d %H:%M:%S}", run.outcome, formats.duration(run.seconds)),
            *(run.job_class, run.job_id, run.worker, run.error_type or ""),
        )
        for run in report.runs
    ]
    print_table("UTC, Outcome, >Time, Class, Id, Worker, Error", rows, _LISTED)
    if query["job_id"] and not rows:
        say(f"{query['job_id']} is not among the runs that are kept.")
    since = report.kept_since or report.start
    say((f"{report.kept} Searched since {formats.moment(since)}.", "dim"))


@query(ANY_CLASS, *window(), QUEUE, LIMIT)
def tenants(metrics: Metrics, form: Form, limit: int | None, **query: Any) -> None:
    """List the heaviest tenants, most time first."""
    from histostore.query.columns import COLUMNS
    from histostore.query.tenants import FIGURES

    report = metrics.tenants(**query)
    listed = report.tenants[:limit]
    if form.print(replace(report, tenants=listed)):
        return
    if not listed:
        return say(no_runs(report, "runs with a tenant", "Record them with tenant=."))
    columns = [COLUMNS[figure] for figure in FIGURES]
    rows = [[each.tenant, *(column.text(each) for column in columns)] for each in listed]
    print_table(", >".join(["tenant", *(column.short for column in columns)]), rows)
    say((format_window(report), "dim"))
