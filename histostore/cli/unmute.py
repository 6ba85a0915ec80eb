"""``histostore unmute``."""

import click

from histostore import mutes
from histostore.cli import options
from histostore.names import printable
from histostore.settings import Settings


@click.command()
@click.argument("pattern")
@options.writer_options
def unmute(settings: Settings, pattern: str) -> None:
    """End the mute that has this PATTERN."""
    mutes.unmute(pattern)
    click.echo(f"Unmuted {printable(pattern)}.")
