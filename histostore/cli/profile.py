"""``histostore profile``: where a class's time goes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from histostore.cli import options
from histostore.cli.tables import print_table
from histostore.cli.terminal import console, format_window, print_data
from histostore.names import printable
from histostore.query import formats

if TYPE_CHECKING:
    from histostore import Metrics


@click.command()
@click.argument("job_class", metavar="CLASS")
@options.period_option
@options.start_option
@options.end_option
@options.queue_option
@options.format_options
@options.metrics_options
def profile(metrics: Metrics, job_class: str, form: str | None, **query: Any) -> None:
    """Show the lines at which a class spends its time, largest first."""
    report = metrics.profile(job_class, **query)
    if print_data(report, form):
        return
    rows = [
        (
            f"{each.share:.0%}",
            formats.duration(each.seconds_per_run) if each.seconds_per_run else "-",
            printable(each.where),
            printable(formats.location(each.via)) if each.via and each.via != each.location else "",
        )
        for each in report.places
    ]
    print_table(">Share >A_run Place Called_from", rows, len(rows))
    footer = f"{report.samples:,} samples, {format_window(report.to_dict())}."
    console().print(" ".join([footer, *report.notes]), style="dim")
