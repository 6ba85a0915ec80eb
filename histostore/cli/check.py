"""``histostore check``: what is wrong right now, once or for as long as it runs."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import click
from rich.text import Text

from histostore import StoreError
from histostore.alerting import targets as urls
from histostore.alerting.messages import News
from histostore.alerting.targets import AppriseTarget, Target, Webhook
from histostore.alerts import matches
from histostore.cli import options
from histostore.cli.stopping import StopRequest
from histostore.cli.terminal import console, print_json, print_warnings, warn
from histostore.names import printable
from histostore.query.formats import span
from histostore.query.results import instant
from histostore.settings import parse_duration
from histostore.storage.schema.keys import identify

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.alerting.checker import Checker
    from histostore.detect.problems.results import ProblemsReport

EXIT_PROBLEMS = 1
_HEARTBEAT_SECONDS = 60
_LAST_DELIVERY_SECONDS = 5

log = logging.getLogger("histostore")


def _url_option(name: str, text: str, **more: bool) -> Callable[[options.Command], options.Command]:
    variable = f"HISTOSTORE_{name.upper()}"
    text += f"  [default: {variable}, where ps does not show it]"
    return click.option(f"--{name}", metavar="URL", envvar=variable, help=text, multiple=True)


@click.command()
@click.option("--every", metavar="DURATION", help="Keep checking at this interval, such as 30s.")
@click.option(
    "--queue",
    "patterns",
    metavar="PATTERN",
    multiple=True,
    help="Only these queues' problems, and those of none.",
)
@_url_option("notify", "An Apprise URL to tell when an incident begins and ends.")
@_url_option("webhook", "A URL to post each incident to, as JSON.")
@_url_option("heartbeat", "A URL to request after each check that could tell.")
@click.option(
    "--remind",
    metavar="DURATION",
    default="24h",
    show_default=True,
    help="Tell of an open incident again this often.",
)
@click.option("--test", "is_test", is_flag=True, help="Send a trial incident, and check nothing.")
@click.argument("stray", nargs=-1, metavar="")
@options.json_option
@options.metrics_options
def check(
    metrics: Metrics,
    every: str | None,
    patterns: tuple[str, ...],
    notify: tuple[str, ...],
    webhook: tuple[str, ...],
    heartbeat: tuple[str, ...],
    remind: str,
    is_test: bool,
    stray: tuple[str, ...],
    as_json: bool,
) -> None:
    """Say what is wrong right now, and write down the incidents.

    Exits 0 with no problem, 1 with any that is not muted, and 2 when it cannot tell.
    """
    from histostore.alerting.checker import Checker
    from histostore.alerting.notifier import Notifier

    if stray:  # Click's own message would repeat it, and it may be a secret URL.
        raise click.UsageError("check takes no arguments; give each URL its own --notify.")
    seconds = 0 if every is None else parse_duration(every, "--every")
    remind_seconds = parse_duration(remind, "--remind")
    targets: list[Target] = [
        kind(url, place, metrics.settings)
        for kind, given in ((AppriseTarget, notify), (Webhook, webhook))
        for place, url in enumerate(urls.split_urls(given), 1)
    ]
    heartbeats = [urls.check_http_url(url, "--heartbeat") for url in urls.split_urls(heartbeat)]
    if is_test:
        return _send_trial(targets)
    patterns = tuple(sorted({part.strip() for each in patterns for part in each.split(",")} - {""}))
    is_wanted, checker = functools.partial(_is_wanted, patterns), Checker(metrics, seconds)
    pace = {"every_seconds": seconds, "remind_seconds": remind_seconds}
    notifiers = [
        Notifier(each, checker.store, is_wanted=is_wanted, scope=repr(patterns), **pace)
        for each in targets
    ]
    beats: list[threading.Thread] = []

    def check_once() -> ProblemsReport:
        try:
            report = checker.check()
        finally:
            for each in notifiers:
                each.offer(checker.ledger, checker.now())
        if report.has_recent_data:
            beats[:] = [
                threading.Thread(target=_beat, args=(checker, url), daemon=True)
                for url in heartbeats
            ]
            for beat in beats:
                beat.start()
        problems, notices = (
            tuple(each for each in some if is_wanted(each.queues))
            for some in (report.problems, report.notices)
        )
        return replace(report, problems=problems, notices=notices)

    try:
        if seconds:
            return _keep_checking(check_once, seconds, as_json)
        report = check_once()
        _print(report, as_json, indent=2)
    finally:
        for wait in [each.wait for each in notifiers] + [each.join for each in beats]:
            wait(_LAST_DELIVERY_SECONDS if seconds else None)
    if any(not each.muted_until for each in report.problems):
        raise click.exceptions.Exit(EXIT_PROBLEMS)
    if not report.has_recent_data:
        raise click.ClickException(report.text)
    if any(each.has_failed for each in notifiers):
        raise click.ClickException("A message was not delivered.")


def _is_wanted(patterns: Sequence[str], queues: Collection[str]) -> bool:
    return not (patterns and queues) or any(
        matches(pattern, queue) for pattern in patterns for queue in queues
    )


def _beat(checker: Checker, url: str) -> None:
    with contextlib.suppress(StoreError):
        is_due = checker.store.is_first_in(f"heartbeat:{identify(url).digest}", _HEARTBEAT_SECONDS)
        if is_due and not urls.request(url):
            log.warning("The request to --heartbeat failed.")


def _send_trial(targets: Sequence[Target]) -> None:
    from histostore.query.incidents import Evidence, Incident

    if not targets:
        raise click.UsageError("--test needs --notify URL or --webhook URL.")
    now = instant(int(time.time()))
    trial = Incident(
        id=uuid.uuid4().hex[:16],
        kind="test",
        subject="Test",
        queues=(),
        job_classes=(),
        text="this is a test, and this target works",
        evidence=Evidence(),
        began_at=now,
    )
    ending = News("ended", replace(trial, ended_at=now, ending="recovered"))
    failed = [
        each.name
        for each in targets
        if not (
            each.send([News("began", trial)])
            and (not each.takes_one_at_a_time or each.send([ending]))
        )
    ]
    if failed:
        raise click.ClickException(f"The trial message did not reach {', '.join(failed)}.")
    click.echo("Sent a trial message to each target.")


def _keep_checking(check_once: Callable[[], ProblemsReport], seconds: float, as_json: bool) -> None:
    stop = StopRequest()
    shown: object = None
    while not stop.made:
        started = time.monotonic()
        try:
            report = check_once()
        except StoreError as error:
            if shown is not StoreError:
                warn(str(error))
            shown = StoreError
        else:
            state = (
                [(each.key, each.muted_until) for each in report.problems],
                report.has_recent_data,
            )
            if as_json or state != shown:
                if not as_json:
                    click.echo(f"{report.at:%Y-%m-%d %H:%M:%S} UTC")
                _print(report, as_json, indent=None)
                if not as_json and not report.problems and not report.has_recent_data:
                    click.echo(report.text)
            shown = state
        while time.monotonic() < started + seconds and not stop.wait(min(seconds, 0.1)):
            pass


def _print(report: ProblemsReport, as_json: bool, indent: int | None) -> None:
    print_warnings({"warnings": report.warnings})
    if as_json:
        print_json(report.to_dict(), indent=indent)
        return
    output = console()
    if not report.problems and report.has_recent_data:
        output.print(report.text)
    for some, style, word in (
        (report.problems, "bold red", ""),
        (report.notices, "yellow", "notice"),
    ):
        for each in some:
            lasted = span(max((report.at - each.since).total_seconds(), 1))
            muted = (
                f" (muted until {each.muted_until:%b %d, %H:%M} UTC)" if each.muted_until else ""
            )
            kind = f"{word or each.kind:<11}", "dim" if muted else style
            output.print(Text.assemble(kind, f"{lasted:>8}  ", printable(each.text), muted))
