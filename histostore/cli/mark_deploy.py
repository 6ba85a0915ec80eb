"""``histostore mark-deploy``."""

import click

import histostore
from histostore.cli import options
from histostore.cli.terminal import format_destination, warn
from histostore.names import printable
from histostore.settings import Settings


@click.command("mark-deploy")
@click.argument("label", nargs=-1, metavar="[LABEL]")
@options.writer_options
def mark_deploy(settings: Settings, label: tuple[str, ...]) -> None:
    """Mark a deploy on every chart.

    The default LABEL is the short hash and subject of the current git commit.
    """
    if not settings.enabled:
        warn("No deploy was marked, because HISTOSTORE_ENABLED is off.")
        return
    marked = histostore.mark_deploy(" ".join(label) if label else None)
    click.echo(f'Marked deploy "{printable(marked)}" in {format_destination(settings)}.')
