"""What ``histostore check`` does: once, or for as long as it runs."""

import contextlib
import functools
import logging
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from threading import Thread

import click

from histostore import Metrics, StoreError
from histostore.alerting import targets as urls
from histostore.alerting.checker import Checker
from histostore.alerting.memory import Memory
from histostore.alerting.messages import Message
from histostore.alerting.notifier import Notifier
from histostore.alerting.targets import AppriseTarget, Target, Webhook, targets_for
from histostore.alerts import matches
from histostore.cli.stopping import StopRequest
from histostore.cli.terminal import print_json, say, warn
from histostore.detect.problems.results import ProblemsReport
from histostore.query.formats import between, moment
from histostore.query.incidents import Evidence, Incident
from histostore.query.results import instant
from histostore.settings import parse_duration
from histostore.storage.schema.keys import identify

EXIT_PROBLEMS = 1
_HEARTBEAT_SECONDS = 60
_LAST_DELIVERY_SECONDS = 5

log = logging.getLogger("histostore")


def run_checks(
    metrics: Metrics,
    every: str | None,
    patterns: tuple[str, ...],
    notify: tuple[str, ...],
    webhook: tuple[str, ...],
    heartbeat: tuple[str, ...],
    remind: str,
    is_test: bool,
    as_json: bool,
) -> None:
    seconds = 0 if every is None else parse_duration(every, "--every")
    remind_seconds = parse_duration(remind, "--remind")
    targets: list[Target] = [*targets_for(AppriseTarget, notify, metrics.settings)]
    targets += targets_for(Webhook, webhook, metrics.settings)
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
    beats: list[Thread] = []
    memory = Memory(metrics.settings, checker, notifiers)
    memory.load()

    def check_once() -> ProblemsReport:
        try:
            report = checker.check()
        finally:
            for each in notifiers:
                each.offer(checker.state, checker.now())
            memory.save()
        if report.has_recent_data:
            beats[:] = [
                Thread(target=_beat, args=(checker, url), daemon=True) for url in heartbeats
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
        _print(report, as_json)
    finally:
        for wait in [each.wait for each in notifiers] + [each.join for each in beats]:
            wait(_LAST_DELIVERY_SECONDS if seconds else None)
        memory.save()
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
        name = f"heartbeat:{identify(url).digest}"
        if checker.store.save(name, 1, _HEARTBEAT_SECONDS, if_new=True) and not urls.request(url):
            log.warning("The request to --heartbeat failed.")


def _send_trial(targets: Sequence[Target]) -> None:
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
    ending = Message("ended", replace(trial, ended_at=now, ending="recovered"))

    def reaches(target: Target) -> bool:
        is_sent = target.send([Message("began", trial)])
        return is_sent and (not target.takes_one_at_a_time or target.send([ending]))

    if failed := [each.name for each in targets if not reaches(each)]:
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
            state = report.has_recent_data, [(p.key, p.muted_until) for p in report.problems]
            if as_json:
                _print(report, as_json, indent=None)
            elif state != shown:
                click.echo(f"{report.at:%Y-%m-%d %H:%M:%S} UTC")
                _print(report, as_json)
                if not (report.problems or report.has_recent_data):
                    click.echo(report.text)
            shown = state
        stop.wait(started + seconds - time.monotonic())


def _print(report: ProblemsReport, as_json: bool, indent: int | None = 2) -> None:
    warn(*report.warnings)
    if as_json:
        return print_json(report, indent=indent)
    if not report.problems and report.has_recent_data:
        say(report.text)
    listed = [(each, each.kind, "bold red") for each in report.problems]
    for each, kind, style in listed + [(each, "notice", "yellow") for each in report.notices]:
        lasted = between(each.since, report.at)
        muted = f" (muted until {moment(each.muted_until)})" if each.muted_until else ""
        say((f"{kind:<11}", "dim" if muted else style), f"{lasted:>8}  {each.text}{muted}")
