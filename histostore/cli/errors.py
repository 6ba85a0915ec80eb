"""``histostore errors``: failures and retries by exception and place."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from histostore.cli import options
from histostore.cli.terminal import (
    Form,
    format_window,
    no_runs,
    say,
)
from histostore.query import formats

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.query.errors import ErrorSummary

_LISTED_BY_DEFAULT = 20


@click.command()
@click.argument("job_class", metavar="[CLASS]", required=False)
@options.window_options()
@options.queue_option
@click.option("--stack", is_flag=True, help="Show each example's stack.")
@options.limit_option
@options.query_options
def errors(metrics: Metrics, form: Form, stack: bool, limit: int | None, **query: Any) -> None:
    """List errors, most frequent first: 20 by default, or all with --json or --csv."""
    report = metrics.errors(**query)
    listed = report.errors[: limit or (None if form.is_data else _LISTED_BY_DEFAULT)]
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
