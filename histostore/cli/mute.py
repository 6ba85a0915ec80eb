"""``histostore mute`` and ``unmute``."""

from datetime import datetime, timezone

import click

from histostore import mutes
from histostore.cli import options
from histostore.cli.terminal import format_destination, format_instant
from histostore.names import printable
from histostore.settings import Settings


@click.command()
@click.argument("pattern", required=False)
@click.option("--for", "duration", metavar="DURATION", help="How long, such as 2h. At most 90d.")
@click.option("--reason", metavar="TEXT", help="Shown beside the mute.")
@click.option("--list", "is_listing", is_flag=True, help="List the mutes in force.")
@options.writer_options
def mute(
    settings: Settings,
    pattern: str | None,
    duration: str | None,
    reason: str | None,
    is_listing: bool,
) -> None:
    """Keep problems from paging, for a while.

    PATTERN is KIND:SUBJECT, as in 'failing:billing.*', or a kind, or '*' for everything.
    """
    if is_listing:
        for each in (found := mutes.list_mutes()):
            until = format_instant(datetime.fromtimestamp(each.until, timezone.utc))
            click.echo(printable(f"{each.pattern}  until {until}  {each.reason or ''}".strip()))
        if not found:
            click.echo(f"Nothing is muted in {format_destination(settings)}.")
    elif pattern is None or duration is None:
        raise click.UsageError("Give a PATTERN and --for DURATION, as every mute ends; or --list.")
    else:
        until = format_instant(mutes.mute(pattern, duration, reason=reason))
        click.echo(f"Muted {printable(pattern)} until {until}.")


@click.command()
@click.argument("pattern")
@options.writer_options
def unmute(settings: Settings, pattern: str) -> None:
    """End the mute that has this PATTERN."""
    mutes.unmute(pattern)
    click.echo(f"Unmuted {printable(pattern)}.")
