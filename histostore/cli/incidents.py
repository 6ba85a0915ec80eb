"""``histostore incidents``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click
from rich.table import Table
from rich.text import Text

from histostore.cli import options
from histostore.cli.terminal import console, print_data
from histostore.names import printable
from histostore.query.formats import span

if TYPE_CHECKING:
    from histostore import Metrics


@click.command()
@click.option(
    "--period", metavar="DURATION", help="How far to look back, up to 90d.  [default: 24h]"
)
@options.start_option
@options.end_option
@options.format_options
@options.metrics_options
def incidents(metrics: Metrics, form: str | None, **when: str | None) -> None:
    """List what has gone wrong, newest first."""
    report = metrics.incidents(**when)
    if print_data(report, form):
        return
    table = Table(box=None, pad_edge=False)
    for heading in ("Began (UTC)", "Lasted", "Ending", "Kind", "What", "Id"):
        table.add_column(heading, overflow="fold")
    for each in report.incidents:
        lasted = span(max(((each.ended_at or report.end) - each.began_at).total_seconds(), 1))
        ending = Text(each.ending or "open", "" if each.ending else "bold red")
        table.add_row(
            f"{each.began_at:%b %d, %H:%M}",
            lasted,
            ending,
            each.kind,
            printable(each.text),
            each.id,
        )
    console().print(table if report.incidents else "No incident is recorded in this period.")
    for gap in report.unchecked[-5:]:
        click.echo(
            f"Nobody was checking from {gap.start:%b %d, %H:%M} to {gap.end:%b %d, %H:%M} UTC."
        )
