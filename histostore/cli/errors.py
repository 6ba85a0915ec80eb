"""``histostore errors``: failures and retries by exception and place."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import click
from rich.text import Text

from histostore.cli import options
from histostore.cli.terminal import console, print_data
from histostore.cli.windows import describe_window, no_runs
from histostore.names import printable
from histostore.query import formats

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.query.errors import ErrorSummary

_LISTED_BY_DEFAULT = 20


@click.command()
@click.argument("job_class", metavar="[CLASS]", required=False)
@options.period_option
@options.start_option
@options.end_option
@options.queue_option
@click.option("--stack", is_flag=True, help="Show each example's stack.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"Only the first N.  [default: {_LISTED_BY_DEFAULT}; all with --json or --csv]",
)
@options.format_options
@options.metrics_options
def errors(
    metrics: Metrics,
    job_class: str | None,
    period: str | None,
    start: str | None,
    end: str | None,
    queue: str | None,
    stack: bool,
    limit: int | None,
    form: str | None,
) -> None:
    """List errors, most frequent first."""
    report = metrics.errors(job_class, queue=queue, period=period, start=start, end=end)
    listed = report.errors[: limit or (None if form else _LISTED_BY_DEFAULT)]
    if print_data(replace(report, errors=listed), form):
        return
    output, document = console(), replace(report, errors=()).to_dict()
    if not listed:
        whose = f" of {printable(job_class)}" if job_class else ""
        output.print(no_runs(document, f"failure or retry{whose}"))
        return
    for error in listed:
        name = printable(error.title)
        heading = f"{formats.count(error.count):>7}  {name}"
        output.print(Text.assemble((heading, "bold"), f"  {printable(error.job_class)}"))
        for line in _details(error, stack):
            output.print(f"{'':9}{printable(line)}", soft_wrap=True)
    footer = f"{len(listed)} of {len(report.errors):,}, {describe_window(document)}"
    output.print(footer, style="dim")


def _details(error: ErrorSummary, with_stack: bool) -> list[str]:
    lines = [error.where] if error.where else []
    if example := error.example:
        whose = f"job {example.job_id}" if example.job_id else "no job id"
        whose += f", tenant {example.tenant}" if example.tenant else ""
        lines.append(f"latest {example.at:%Y-%m-%d %H:%M:%S} UTC on {example.worker}, {whose}")
        lines += [example.message] if example.message else []
        lines += [f"  {formats.location(frame)}" for frame in example.stack or () if with_stack]
    return lines
