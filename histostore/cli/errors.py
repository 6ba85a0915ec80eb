"""``histostore errors``: failures and retries by exception and place."""

from dataclasses import replace

import click
from rich.text import Text

from histostore import Metrics
from histostore.cli import options
from histostore.cli.terminal import console, print_json, print_warnings
from histostore.cli.windows import describe_window, no_runs
from histostore.names import printable
from histostore.query import formats
from histostore.query.errors import ErrorSummary

_LISTED_BY_DEFAULT = 20


@click.command()
@click.argument("job_class", metavar="[CLASS]", required=False)
@options.period_option
@options.end_option
@options.queue_option
@click.option("--stack", is_flag=True, help="Show each example's stack.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"Only the first N.  [default: {_LISTED_BY_DEFAULT}; all with --json]",
)
@options.json_option
@options.metrics_options
def errors(
    metrics: Metrics,
    job_class: str | None,
    period: str | None,
    end: str | None,
    queue: str | None,
    stack: bool,
    limit: int | None,
    as_json: bool,
) -> None:
    """List errors, most frequent first."""
    report = metrics.errors(job_class, queue=queue, period=period, end=end)
    listed = report.errors[: limit or (None if as_json else _LISTED_BY_DEFAULT)]
    document = replace(report, errors=listed).to_dict()
    if as_json:
        print_json(document)
        return
    print_warnings(document)
    output = console()
    if not listed:
        whose = f" of {printable(job_class)}" if job_class else ""
        output.print(no_runs(document, f"failure or retry{whose}"))
        return
    for error in listed:
        name = printable(formats.error_type(error.error_type))
        heading = f"{formats.count(error.count):>7}  {name}"
        output.print(Text.assemble((heading, "bold"), f"  {printable(error.job_class)}"))
        for line in _details(error, stack):
            output.print(f"{'':9}{printable(line)}", soft_wrap=True)
    footer = f"{len(listed)} of {len(report.errors):,}, {describe_window(document)}"
    output.print(footer, style="dim")


def _details(error: ErrorSummary, with_stack: bool) -> list[str]:
    lines = [formats.location(error.location)] if error.location else []
    if example := error.example:
        whose = f"job {example.job_id}" if example.job_id else "no job id"
        lines.append(f"latest {example.at:%Y-%m-%d %H:%M:%S} UTC on {example.worker}, {whose}")
        lines += [example.message] if example.message else []
        lines += [f"  {formats.location(frame)}" for frame in example.stack or () if with_stack]
    return lines
