"""``histostore incidents``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from histostore.cli import options
from histostore.cli.terminal import (
    Cell,
    Form,
    print_table,
    say,
)
from histostore.query.formats import span

if TYPE_CHECKING:
    from histostore import Metrics


@click.command()
@options.window_options("24h")
@options.query_options
def incidents(metrics: Metrics, form: Form, **when: str | None) -> None:
    """List what has gone wrong, newest first."""
    report = metrics.incidents(**when)
    if form.print(report):
        return
    rows: list[list[Cell]] = [
        [
            f"{each.began_at:%b %d, %H:%M}",
            span(max(((each.ended_at or report.end) - each.began_at).total_seconds(), 1)),
            each.ending or ("open", "bold red"),
            *(each.kind, each.text, each.id),
        ]
        for each in report.incidents
    ]
    print_table("Began (UTC), Lasted, Ending, Kind, What, Id", rows)
    if not rows:
        say("No incident is recorded in this period.")
    for gap in report.unchecked[-5:]:
        say(f"Nobody was checking from {gap.start:%b %d, %H:%M} to {gap.end:%b %d, %H:%M} UTC.")
