"""``histostore check``: what is wrong right now, once or for as long as it runs."""

import contextlib
import math
import time
from collections.abc import Sequence

import click
from rich.text import Text

from histostore import Metrics, StoreError
from histostore.cli import options
from histostore.cli.notify import Target
from histostore.cli.stopping import StopRequest
from histostore.cli.terminal import console, print_json, print_warnings, warn
from histostore.detect.problems.results import ProblemsReport
from histostore.names import printable
from histostore.query.formats import span
from histostore.settings import parse_duration

EXIT_PROBLEMS = 1
# A problem has ended, or Redis is down, once that has held for this many checks or this long.
_CHECKS_TO_BE_SURE, _SECONDS_TO_BE_SURE = 4, 120
_VERDICT_SECONDS = 600


@click.command()
@click.option("--every", metavar="DURATION", help="Keep checking at this interval, such as 30s.")
@click.option(
    "--notify",
    "urls",
    metavar="URL",
    multiple=True,
    envvar="HISTOSTORE_NOTIFY",
    help="An Apprise URL to tell when a problem begins and ends.  [default: HISTOSTORE_NOTIFY]",
)
@click.option("--test", "is_test", is_flag=True, help="Send a trial message, and check nothing.")
@click.argument("stray", nargs=-1, metavar="")
@options.json_option
@options.metrics_options
def check(
    metrics: Metrics,
    every: str | None,
    urls: tuple[str, ...],
    is_test: bool,
    stray: tuple[str, ...],
    as_json: bool,
) -> None:
    """Say what is wrong right now.

    Exits 0 with no problem, 1 with any, and 2 when it cannot tell.
    """
    if stray:  # Click's own message would repeat it, and it may be a secret URL.
        raise click.UsageError("check takes no arguments; give each URL its own --notify.")
    seconds = None if every is None else parse_duration(every, "--every")
    unique = dict.fromkeys(url.strip() for url in urls)
    targets = [Target(metrics._store, url, place) for place, url in enumerate(unique, 1)]
    if is_test:
        _send_trial(targets)
    elif seconds:
        _keep_checking(metrics, targets, seconds, as_json)
    else:
        report = metrics.problems()
        _print(report, as_json, indent=2)
        delivered = [target.announce(report, quiet_seconds=0) for target in targets]
        if report.problems:
            raise click.exceptions.Exit(EXIT_PROBLEMS)
        if not report.has_recent_data:
            raise click.ClickException(report.text)
        if not all(delivered):
            raise click.ClickException("A message was not delivered; the next check tries again.")


def _send_trial(targets: Sequence[Target]) -> None:
    if not targets:
        raise click.UsageError("--test needs --notify URL.")
    failed = [each.name for each in targets if not each.send([("Test", "this target works", "")])]
    if failed:
        raise click.ClickException(f"The trial message did not reach {', '.join(failed)}.")
    click.echo("Sent a trial message to each target.")


def _keep_checking(
    metrics: Metrics, targets: Sequence[Target], seconds: float, as_json: bool
) -> None:
    stop = StopRequest()
    sure_seconds = min(_CHECKS_TO_BE_SURE * seconds, _SECONDS_TO_BE_SURE)
    outage = _Outage(targets, sure_seconds)
    shown: object = None
    verdicts_due = -math.inf
    while not stop.made:
        started = time.monotonic()
        try:
            report = metrics.problems()
        except StoreError as error:
            outage.note(error)
        else:
            outage.end()
            state = [(each.kind, each.subject) for each in report.problems], report.has_recent_data
            if as_json or state != shown:
                if not as_json:
                    click.echo(f"{report.at:%Y-%m-%d %H:%M:%S} UTC")
                _print(report, as_json, indent=None)
                shown = state
                if not as_json and not report.problems and not report.has_recent_data:
                    click.echo(report.text)
            for target in targets:
                target.announce(report, sure_seconds)
            if started >= verdicts_due:
                # Reading a deploy's verdict saves it, before the rows behind it expire.
                with contextlib.suppress(StoreError):
                    metrics.verdicts()
                verdicts_due = started + _VERDICT_SECONDS
        while time.monotonic() < started + seconds and not stop.wait(min(seconds, 0.1)):
            pass


class _Outage:
    """Announces that Redis stays unreachable. With Redis away, only this process remembers it."""

    def __init__(self, targets: Sequence[Target], sure_seconds: float) -> None:
        self._targets = targets
        self._sure_seconds = sure_seconds
        self._since: float | None = None
        self._told: set[Target] = set()

    def note(self, error: StoreError) -> None:
        if self._since is None:
            self._since = time.monotonic()
            warn(str(error))
        if (lasted := time.monotonic() - self._since) >= self._sure_seconds:
            text = f"Redis: unreachable for {span(max(lasted, 1))}, so nothing is being checked"
            untold = [target for target in self._targets if target not in self._told]
            self._told.update(each for each in untold if each.send([("Problem", text, "")]))

    def end(self) -> None:
        if self._since is not None:
            warn("Redis can be reached again.")
        self._since = None
        line = ("Ended", "Redis: it can be reached again", "")
        self._told = {target for target in self._told if not target.send([line])}


def _print(report: ProblemsReport, as_json: bool, indent: int | None) -> None:
    document = report.to_dict()
    print_warnings(document)
    if as_json:
        print_json(document, indent=indent)
        return
    output = console()
    lines = [(each, each.kind, "bold red") for each in report.problems]
    for each, word, style in (*lines, *((each, "notice", "yellow") for each in report.notices)):
        lasted = span(max((report.at - each.since).total_seconds(), 1))
        output.print(Text.assemble((f"{word:<11}", style), f"{lasted:>8}  ", printable(each.text)))
    if not report.problems and report.has_recent_data:
        output.print(report.text)
