"""``histostore profile``: where a class's time goes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from histostore.cli import options
from histostore.cli.terminal import (
    Form,
    format_window,
    print_table,
    say,
)
from histostore.query import formats

if TYPE_CHECKING:
    from histostore import Metrics


@click.command()
@click.argument("job_class", metavar="CLASS")
@options.window_options()
@options.queue_option
@options.query_options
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
