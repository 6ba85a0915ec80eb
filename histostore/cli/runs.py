"""``histostore runs``: the single runs that are kept."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from histostore.cli import options
from histostore.cli.terminal import (
    Form,
    print_table,
    say,
)
from histostore.query import formats

if TYPE_CHECKING:
    from histostore import Metrics

_LISTED = 20


@click.command()
@click.argument("job_class", metavar="[CLASS]", required=False)
@click.option("--id", "job_id", metavar="ID", help="Find this job's attempts, however old.")
@options.window_options()
@options.queue_option
@options.query_options
def runs(metrics: Metrics, job_class: str | None, form: Form, **query: Any) -> None:
    """List running jobs, the slowest runs and the latest failures, newest first."""
    report = metrics.runs(job_class, **query)
    if form.print(report):
        return
    rows = [
        (
            *(f"{run.at:%m-%d %H:%M:%S}", run.outcome, formats.duration(run.seconds)),
            *(run.job_class, run.job_id, run.worker, run.error_type or ""),
        )
        for run in report.runs
    ]
    print_table("UTC, Outcome, >Time, Class, Id, Worker, Error", rows, _LISTED)
    if query["job_id"] and not rows:
        say(f"{query['job_id']} is not among the runs that are kept.")
    since = report.kept_since or report.start
    say((f"{report.kept} Searched since {since:%b %d, %H:%M} UTC.", "dim"))
