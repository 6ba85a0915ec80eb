"""The commands that change the store: ``mark-deploy``, ``mute``, ``unmute`` and ``clear``."""

from contextlib import suppress

import click

import histostore
from histostore import mutes
from histostore.cli.options import command, configure_writer
from histostore.cli.terminal import format_destination, format_instant, tell, warn
from histostore.query.results import instant
from histostore.settings import Settings, for_reader
from histostore.storage.read.store import Store


@command(configure_writer)
@click.argument("label", nargs=-1, metavar="[LABEL]")
def mark_deploy(settings: Settings, label: tuple[str, ...]) -> None:
    """Mark a deploy on every chart.

    The default LABEL is the short hash and subject of the current git commit.
    """
    if not settings.enabled:
        return warn("No deploy was marked, because HISTOSTORE_ENABLED is off.")
    marked = histostore.mark_deploy(" ".join(label) if label else None)
    tell(f'Marked deploy "{marked}" in {format_destination(settings)}.')


@command(configure_writer)
@click.argument("pattern", required=False)
@click.option("--for", "duration", metavar="DURATION", help="How long, such as 2h. At most 90d.")
@click.option("--reason", metavar="TEXT", help="Shown beside the mute.")
@click.option("--list", "is_listing", is_flag=True, help="List the mutes in force.")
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
            until = format_instant(instant(each.until))
            tell(f"{each.pattern}  until {until}  {each.reason or ''}".strip())
        if not found:
            tell(f"Nothing is muted in {format_destination(settings)}.")
    elif not (pattern and duration):
        raise click.UsageError("Give a PATTERN and --for DURATION, as every mute ends; or --list.")
    else:
        until = format_instant(mutes.mute(pattern, duration, reason=reason))
        tell(f"Muted {pattern} until {until}.")


@command(configure_writer)
@click.argument("pattern")
def unmute(settings: Settings, pattern: str) -> None:
    """End the mute that has this PATTERN."""
    mutes.unmute(pattern)
    tell(f"Unmuted {pattern}.")


@command(for_reader)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def clear(settings: Settings, yes: bool) -> None:
    """Delete everything stored in one namespace."""
    store, destination = Store(settings), format_destination(settings)
    store.ping()
    with suppress(click.Abort):  # which is also what a script with no input gets
        yes = yes or click.confirm(f"Delete all metrics and deploy marks in {destination}?")
    if not yes:
        raise click.ClickException("Nothing was deleted. To skip the question, pass --yes.")
    tell(f"Deleted {store.clear():,} keys from {destination}.")
