"""``histostore top``: a table of job classes or queues."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from histostore.cli.options import LIMIT, QUEUE, query, window
from histostore.cli.terminal import Form
from histostore.settings import parse_duration

if TYPE_CHECKING:
    from histostore import Metrics


@query(*window(), QUEUE, LIMIT)
@click.option("-q", "--filter", "text", metavar="TEXT", help="Only classes with this in the name.")
@click.option("--by-queue", is_flag=True, help="List queues instead of classes.")
@click.option("--sort", metavar="COLUMN", default="busy", help="A heading or a JSON key, or name.")
@click.option("--reverse", is_flag=True, help="Smallest first.")
@click.option("--watch", is_flag=True, help="Refresh until Ctrl-C.")
@click.option("--interval", metavar="DURATION", default="5s", help="For --watch.  [default: 5s]")
def top(metrics: Metrics, form: Form, watch: bool, interval: str, **given: Any) -> None:
    """List job classes, the busiest first."""
    if given["by_queue"] and (given["queue"] or given["text"]):
        raise click.UsageError("--by-queue lists every queue; leave out --queue and --filter.")
    if watch and form.is_csv:
        raise click.UsageError("--csv prints one table; leave out --watch.")
    from histostore.cli.top_table import Listing

    listing = Listing(metrics, **given)
    if watch:
        listing.keep_showing(parse_duration(interval, "--interval"), form.is_json)
    if not form.print(listing.arranged(report := listing.read())):
        listing.print(report)
