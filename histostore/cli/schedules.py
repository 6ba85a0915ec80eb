"""``histostore schedules``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from histostore.cli import options
from histostore.cli.terminal import (
    Cell,
    Form,
    format_destination,
    format_instant,
    print_table,
    say,
)

if TYPE_CHECKING:
    from histostore import Metrics

_LISTED = 200
# A character for each outcome, so that the strip reads without colour too.
_LETTERS = {
    "success": (".", "green"),
    "failure": ("F", "bold red"),
    "missed": ("M", "bold red"),
    "skipped": ("S", "yellow"),
    "unknown": ("?", "dim"),
}


@click.command()
@click.option("--forget", metavar="NAME", help="Remove a schedule that nothing declares any more.")
@options.query_options
def schedules(metrics: Metrics, forget: str | None, form: Form) -> None:
    """List the schedules, and how their latest due times went.

    Recent has the oldest first: . success, F failure, M missed, S skipped, ? unknown, > under way.
    """
    if forget is not None:
        metrics.forget_schedule(forget)
        return say(f'Forgot "{forget}". It returns if a process declares it again.')
    report = metrics.schedules()
    if form.print(report):
        return
    if not report.schedules:
        say(f"No schedule is declared in {format_destination(metrics.settings)}.")
    rows: list[list[Cell]] = [
        [
            each.name,
            (each.state, "bold red" if each.trouble else ""),
            " ".join(filter(None, [each.schedule, each.timezone and f"({each.timezone})"])),
            *(
                format_instant(at) if at else None
                for at in (each.last_success_at, each.next_due_at)
            ),
            [_LETTERS.get(due.outcome, ">") for due in reversed(each.recent)],
        ]
        for each in report.schedules
    ]
    print_table("Name, State, Schedule, Last success, Next due, Recent", rows, _LISTED)
