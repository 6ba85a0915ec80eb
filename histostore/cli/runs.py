"""``histostore runs``: the single runs that are kept."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from histostore.cli import options
from histostore.cli.tables import print_table
from histostore.cli.terminal import console, print_data
from histostore.names import printable
from histostore.query import formats

if TYPE_CHECKING:
    from histostore import Metrics


@click.command()
@click.argument("job_class", metavar="[CLASS]", required=False)
@click.option("--id", "job_id", metavar="ID", help="Find this job's attempts, however old.")
@options.period_option
@options.start_option
@options.end_option
@options.queue_option
@options.format_options
@options.metrics_options
def runs(metrics: Metrics, job_class: str | None, form: str | None, **query: Any) -> None:
    """List running jobs, the slowest runs and the latest failures, newest first."""
    report = metrics.runs(job_class, **query)
    if print_data(report, form):
        return
    rows = [
        (
            *(f"{run.at:%m-%d %H:%M:%S}", run.outcome, formats.duration(run.seconds)),
            *(run.job_class, run.job_id or "-", run.worker or "-", run.error_type or ""),
        )
        for run in report.runs
    ]
    print_table("UTC Outcome >Time Class Id Worker Error", [[*map(printable, r)] for r in rows])
    if query["job_id"] and not rows:
        console().print(f"{printable(query['job_id'])} is not among the runs that are kept.")
    console().print(
        f"{report.kept} Searched since {report.kept_since or report.start:%b %d, %H:%M} UTC.",
        style="dim",
    )
