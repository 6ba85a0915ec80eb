"""``histostore top``: a table of job classes or queues."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from histostore.cli import options
from histostore.cli.terminal import Form, console
from histostore.settings import parse_duration

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.query.results import Report


@click.command()
@options.window_options()
@options.queue_option
@click.option("-q", "--filter", "text", metavar="TEXT", help="Only classes with this in the name.")
@click.option("--by-queue", is_flag=True, help="List queues instead of classes.")
@click.option("--sort", metavar="COLUMN", default="busy", help="A heading or a JSON key, or name.")
@click.option("--reverse", is_flag=True, help="Smallest first.")
@options.limit_option
@click.option("--watch", is_flag=True, help="Refresh until Ctrl-C.")
@click.option("--interval", metavar="DURATION", default="5s", help="For --watch.  [default: 5s]")
@options.query_options
def top(
    metrics: Metrics,
    queue: str | None,
    text: str | None,
    by_queue: bool,
    sort: str,
    reverse: bool,
    limit: int | None,
    watch: bool,
    interval: str,
    form: Form,
    **when: str | None,
) -> None:
    """List job classes, the busiest first."""
    if by_queue and (queue or text):
        raise click.UsageError("--by-queue lists every queue; leave out --queue and --filter.")
    if watch and form.is_csv:
        raise click.UsageError("--csv prints one table; leave out --watch.")
    from histostore.cli.top_table import Listing, column_named, keep_showing

    insights = metrics.contents(**when).insights
    listing = Listing(by_queue, insights, column_named(sort, insights, by_queue), reverse, limit)

    def read() -> Report:
        return metrics.queues(**when) if by_queue else metrics.jobs(q=text, queue=queue, **when)

    if watch:
        keep_showing(read, listing, parse_duration(interval, "--interval"), form.is_json)
    if not form.print(listing.arranged(report := read())):
        output = console()
        output.print(listing.render(report, output.width))
