"""``histostore schedules``."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING

import click
from rich.table import Table
from rich.text import Text

from histostore.cli import options
from histostore.cli.terminal import console, format_destination, print_data
from histostore.names import printable

if TYPE_CHECKING:
    from histostore import Metrics

# A character for each outcome, so that the strip reads without colour too.
_MARKS = {
    "success": (".", "green"),
    "failure": ("F", "bold red"),
    "missed": ("M", "bold red"),
    "skipped": ("S", "yellow"),
    "unknown": ("?", "dim"),
}


@click.command()
@click.option("--forget", metavar="NAME", help="Remove a schedule that nothing declares any more.")
@options.format_options
@options.metrics_options
def schedules(metrics: Metrics, forget: str | None, form: str | None) -> None:
    """List the schedules, and how their latest due times went.

    Recent has the oldest first: . success, F failure, M missed, S skipped, ? unknown, > under way.
    """
    if forget is not None:
        metrics.forget_schedule(forget)
        click.echo(f'Forgot "{printable(forget)}". It returns if a process declares it again.')
        return
    report = metrics.schedules()
    if print_data(report, form):
        return
    if not report.schedules:
        click.echo(f"No schedule is declared in {format_destination(metrics.settings)}.")
    else:
        table = Table(box=None, pad_edge=False)
        for heading in ("Name", "State", "Schedule", "Last success", "Next due", "Recent"):
            table.add_column(heading, overflow="fold")
        for each in report.schedules:
            words = " ".join(filter(None, [each.schedule, each.timezone and f"({each.timezone})"]))
            marks = (_MARKS.get(due.outcome, (">", "")) for due in reversed(each.recent))
            table.add_row(
                printable(each.name),
                Text(each.state, "bold red" if each.trouble else ""),
                printable(words),
                *map(_minute, (each.last_success_at, each.next_due_at)),
                Text.assemble(*marks),
            )
        console().print(table)


def _minute(at: datetime | None) -> str:
    return f"{at:%Y-%m-%d %H:%M} UTC" if at else "-"
