"""``histostore report``: a period beside the one before it, on a screen or in a message."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import urlencode

import click

from histostore.cli import options
from histostore.cli.terminal import (
    Cell,
    Form,
    format_instant,
    print_table,
    say,
)
from histostore.errors import QueryError
from histostore.settings import Settings

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.alerting.targets import AppriseTarget
    from histostore.detect.period_report import PeriodReport

_LISTED = 4


@click.command()
@options.window_options("7d")
@click.option(
    "--notify",
    metavar="URL",
    multiple=True,
    help="Send it to this Apprise URL instead of printing it. May be repeated.",
)
@options.query_options
def report(metrics: Metrics, form: Form, notify: tuple[str, ...], **when: str | None) -> None:
    """Say what changed since the period before: by default, this week against the last."""
    from histostore.alerting.targets import AppriseTarget, split_urls

    urls = enumerate(split_urls(notify), 1)
    targets = [AppriseTarget(url, place, metrics.settings) for place, url in urls]
    if notify and not targets:
        raise QueryError("--notify is empty.")
    for target in targets:
        if target.takes_one_at_a_time:
            raise QueryError(f"{target.name} would page someone. Send reports to chat or mail.")
    found = metrics.report(**when)
    if not form.print(found) and not targets:
        _print(found)
    if failed := [each.name for each in targets if not _send(each, found, metrics.settings)]:
        raise click.ClickException(f"The report could not be sent to {', '.join(failed)}.")


def _print(found: PeriodReport) -> None:
    window = f"{format_instant(found.start)} to {format_instant(found.end)}"
    say((f"{window}, against the period before", "bold"))
    rows: list[list[Cell]] = [
        [("" if place else heading, "bold"), line.text]
        for heading, lines in found.sections(_LISTED)
        for place, line in enumerate(lines)
    ]
    print_table(",", rows)
    for note in found.notes:
        say((note, "dim"))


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
