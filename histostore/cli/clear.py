"""``histostore clear``."""

import click

from histostore.cli import options
from histostore.cli.terminal import format_destination
from histostore.settings import Settings
from histostore.storage.read.store import Store


@click.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@options.connection_options
def clear(settings: Settings, yes: bool) -> None:
    """Delete everything stored in one namespace."""
    store = Store(settings)
    destination = format_destination(settings)
    if not yes:
        store.ping()
        if not _confirmed(f"Delete all metrics and deploy marks in {destination}?"):
            raise click.ClickException("Nothing was deleted. To skip the question, pass --yes.")
    click.echo(f"Deleted {store.clear():,} keys from {destination}.")


def _confirmed(question: str) -> bool:
    try:
        return click.confirm(question)
    except click.Abort:  # Also what a script with no input gets.
        click.echo()
        return False
