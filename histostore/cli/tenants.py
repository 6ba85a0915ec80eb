"""``histostore tenants``."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from histostore.cli import options
from histostore.cli.terminal import (
    Form,
    format_window,
    no_runs,
    print_table,
    say,
)

if TYPE_CHECKING:
    from histostore import Metrics


@click.command()
@click.argument("job_class", metavar="[CLASS]", required=False)
@options.window_options()
@options.queue_option
@options.limit_option
@options.query_options
def tenants(metrics: Metrics, form: Form, limit: int | None, **query: Any) -> None:
    """List the heaviest tenants, most time first."""
    from histostore.query.columns import COLUMNS
    from histostore.query.tenants import FIGURES

    report = metrics.tenants(**query)
    listed = report.tenants[:limit]
    if form.print(replace(report, tenants=listed)):
        return
    if not listed:
        return say(no_runs(report, "runs with a tenant", "Record them with tenant=."))
    columns = [COLUMNS[figure] for figure in FIGURES]
    rows = [[each.tenant, *(column.text(each) for column in columns)] for each in listed]
    print_table(", >".join(["tenant", *(column.short for column in columns)]), rows)
    say((format_window(report), "dim"))
