"""``histostore report``: a period beside the one before it, on a screen or in a message."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import urlencode

import click
from rich.table import Table
from rich.text import Text

from histostore.alerting.targets import AppriseTarget, split_urls
from histostore.cli import options
from histostore.cli.terminal import console, format_window, print_data
from histostore.errors import QueryError
from histostore.names import printable
from histostore.settings import Settings

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.detect.period_report import PeriodReport

_LISTED = 4


@click.command()
@click.option("--period", metavar="DURATION", help="The length of each period.  [default: 7d]")
@options.start_option
@options.end_option
@click.option(
    "--notify",
    metavar="URL",
    multiple=True,
    help="Send it to this Apprise URL instead of printing it. May be repeated.",
)
@options.format_options
@options.table_option
@options.metrics_options
def report(
    metrics: Metrics,
    notify: tuple[str, ...],
    form: str | None,
    table: str | None,
    **when: str | None,
) -> None:
    """Say what changed since the period before: by default, this week against the last."""
    urls = enumerate(split_urls(notify), 1)
    targets = [AppriseTarget(url, place, metrics.settings) for place, url in urls]
    if notify and not targets:
        raise QueryError("--notify is empty.")
    for target in targets:
        if target.takes_one_at_a_time:
            raise QueryError(f"{target.name} would page someone. Send reports to chat or mail.")
    found = metrics.report(**when)
    if not print_data(found, form, table) and not targets:
        _print(found)
    if failed := [each.name for each in targets if not _send(each, found, metrics.settings)]:
        raise click.ClickException(f"The report could not be sent to {', '.join(failed)}.")


def _print(found: PeriodReport) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for heading, lines in found.sections(_LISTED):
        if lines:
            grid.add_row(heading, Text("\n".join(printable(line.text) for line in lines)))
    output = console()
    output.print(f"{format_window(found.to_dict())}, against the period before", style="bold")
    output.print(grid)
    for note in found.notes:
        output.print(note, style="dim")


def _send(target: AppriseTarget, found: PeriodReport, settings: Settings) -> bool:
    lines = [*found.notes, *found.warnings[:2]]
    for heading, own in found.sections(_LISTED):
        texts = [line.text for line in own]
        lines += [f"{heading}: {texts[0]}"] if len(texts) == 1 else []
        lines += [f"{heading}:", *(f"• {text}" for text in texts)] if len(texts) > 1 else []
    when = urlencode({name: found.to_dict()[name] for name in ("start", "end")})
    link = settings.public_url and f"{settings.public_url}/report?{when}"
    title = f"histostore ({settings.namespace}): {found.start:%b %d} to {found.end:%b %d}"
    return target.send_lines(title, lines, link)
