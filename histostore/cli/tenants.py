"""``histostore tenants``."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import click
from rich.table import Table

from histostore.cli import options
from histostore.cli.terminal import console, print_data
from histostore.cli.windows import describe_window, no_runs
from histostore.names import printable
from histostore.query.columns import COLUMNS

if TYPE_CHECKING:
    from histostore import Metrics


@click.command()
@click.argument("job_class", metavar="[CLASS]", required=False)
@options.period_option
@options.start_option
@options.end_option
@options.queue_option
@click.option("-n", "--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N.")
@options.format_options
@options.metrics_options
def tenants(
    metrics: Metrics,
    job_class: str | None,
    limit: int | None,
    form: str | None,
    **query: str | None,
) -> None:
    """List the heaviest tenants, most time first."""
    from histostore.query.tenants import FIGURES

    report = metrics.tenants(job_class, **query)
    listed = report.tenants[:limit]
    if print_data(replace(report, tenants=listed), form):
        return
    output, document = console(), report.to_dict()
    if not listed:
        output.print(no_runs(document, "runs with a tenant", "Record them with tenant=."))
        return
    table = Table(box=None, pad_edge=False)
    table.add_column("tenant", overflow="fold")
    for figure in FIGURES:
        table.add_column(COLUMNS[figure].short, justify="right", no_wrap=True)
    for each in listed:
        table.add_row(printable(each.tenant), *(COLUMNS[figure].text(each) for figure in FIGURES))
    output.print(table)
    output.print(describe_window(document), style="dim")
