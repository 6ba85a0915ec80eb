"""The commands that say what changed: ``deploys``, ``compare`` and ``report``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING
from urllib.parse import urlencode

import click

from histostore.cli.options import query, url_option, window
from histostore.cli.terminal import (
    NEW_LINE,
    Cell,
    Form,
    format_destination,
    format_instant,
    print_table,
    say,
    warn,
)
from histostore.errors import QueryError
from histostore.query.formats import counted, listed
from histostore.query.results import iso
from histostore.settings import Settings

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.alerting.targets import AppriseTarget
    from histostore.detect.deploys.results import CompareReport
    from histostore.detect.period_report import PeriodReport

EXIT_REGRESSED = 1
_MOST_LISTED, _LINES_OF_A_SECTION = 10, 4
_VERDICTS = ("regressed", "improved", "unchanged", "not_enough_data")
_STYLES: dict[str | None, str] = {"regressed": "bold red", "improved": "bold green"}


@query()
@click.option("--forget", metavar="LABEL", help="Remove every mark with exactly this label.")
def deploys(metrics: Metrics, forget: str | None, form: Form) -> None:
    """List the deploys and their verdicts, newest first."""
    if forget is not None:
        return say(f'Forgot {counted(metrics.forget_deploy(forget), "mark")} of "{forget}".')
    if form.print(report := metrics.verdicts()):
        return
    if not report.verdicts:
        say(f"No deploy is marked in {format_destination(metrics.settings)}.")
    rows: list[list[Cell]] = [
        [
            f"{each.deploy.at:%Y-%m-%d %H:%M}",
            each.deploy.label,
            ((each.verdict or "not judged yet").replace("_", " "), _STYLES.get(each.verdict, "")),
            listed([*dict.fromkeys(change.job_class for change in each.changes)]),
        ]
        for each in report.verdicts
    ]
    print_table("Marked (UTC), Label, Verdict, Changed", rows)


@query()
@click.argument("label", required=False)
@click.option("--deploy", metavar="LABEL", help="The same as LABEL.")
def compare(metrics: Metrics, label: str | None, deploy: str | None, form: Form) -> None:
    """Say what a deploy changed.

    LABEL is a deploy's label or the start of it; the default is the latest deploy.
    Exits 1 on a regression, 0 on none, and 2 when it cannot tell.
    """
    if label is not None and deploy is not None:
        raise click.UsageError("Give LABEL or --deploy, not both.")
    report = metrics.compare(deploy=deploy if label is None else label)
    if form.is_data:
        form.print(replace(report, warnings=()) if form.is_csv else report, "jobs")
    else:
        _print_comparison(report)
    if report.verdict == "not_enough_data":
        why = " ".join(report.warnings) or "No class has enough runs on both sides."
        raise click.ClickException(f"{why} If the deploy is recent, try again in a few minutes.")
    warn(*report.warnings)
    if report.verdict == "regressed":
        raise click.exceptions.Exit(EXIT_REGRESSED)


def _print_some(word: str, lines: Sequence[str], style: str = "") -> None:
    for line in lines[:_MOST_LISTED]:
        say((f"{word:<11}", style), line)
    if len(lines) > _MOST_LISTED:
        say(f"{'':<11}and {len(lines) - _MOST_LISTED:,} more; --json lists them")


def _print_comparison(report: CompareReport) -> None:
    say("Deploy ", (report.deploy.label, "bold"), f" at {format_instant(report.deploy.at)}")
    if others := ", ".join(deploy.label for deploy in report.together_with):
        say(f"Judged together with {others}: too near in time to tell apart")
    say(f"Compared: {report.span_seconds // 60} min on each side", NEW_LINE)
    for job in report.jobs:
        if style := _STYLES.get(job.verdict):
            _print_some(job.verdict, [job.job_class], style)
            for change in job.changes:
                ending = f"ended at {format_instant(change.ended_at)}" if change.ended_at else ""
                if change.ended_by:
                    ending = f"{ending}, rolled back or fixed by {change.ended_by}"
                for text in filter(None, (change.text, change.cause_text, ending)):
                    say(f"{'':<13}{text}")
    for kind, notices in groupby(report.notices, lambda notice: notice.kind):
        lines = [f"{notice.job_class}: {notice.text}" for notice in notices]
        _print_some(kind.replace("_", " "), lines, "" if kind == "warm_up" else "bold yellow")
    _print_some("appeared", report.appeared)
    _print_some("vanished", report.vanished)
    _print_some("not run", [name for name in report.not_run_since if name not in report.vanished])
    verdicts = Counter[str](job.verdict for job in report.jobs)
    if doubtful := {notice.job_class for notice in report.notices if notice.kind != "warm_up"}:
        say((f"Worth a look, whatever the verdict: {len(doubtful)}", "bold yellow"))
    say(", ".join(f"{verdicts[name]} {name.replace('_', ' ')}" for name in _VERDICTS))


@query(*window("7d"), url_option("notify", "An Apprise URL to send it to instead.", "REPORT_"))
def report(metrics: Metrics, form: Form, notify: tuple[str, ...], **when: str | None) -> None:
    """Say what changed since the period before: by default, this week against the last."""
    from histostore.alerting.targets import AppriseTarget, targets_for

    targets = targets_for(AppriseTarget, notify, metrics.settings)
    if notify and not targets:
        raise QueryError("--notify is empty.")
    for target in targets:
        if target.takes_one_at_a_time:
            raise QueryError(f"{target.name} would page someone. Send reports to chat or mail.")
    found = metrics.report(**when)
    if not form.print(found) and not targets:
        _print_report(found)
    if failed := [each.name for each in targets if not _send(each, found, metrics.settings)]:
        raise click.ClickException(f"The report could not be sent to {', '.join(failed)}.")


def _print_report(found: PeriodReport) -> None:
    span = f"{format_instant(found.start)} to {format_instant(found.end)}"
    say((f"{span}, against the period before", "bold"))
    rows: list[list[Cell]] = [
        [("" if place else heading, "bold"), line.text]
        for heading, lines in found.sections(_LINES_OF_A_SECTION)
        for place, line in enumerate(lines)
    ]
    print_table(",", rows)
    for note in found.notes:
        say((note, "dim"))


def _send(target: AppriseTarget, found: PeriodReport, settings: Settings) -> bool:
    lines = [*found.notes, *found.warnings[:2]]
    for heading, own in found.sections(_LINES_OF_A_SECTION):
        texts = [line.text for line in own]
        if len(texts) == 1:
            lines.append(f"{heading}: {texts[0]}")
        elif texts:
            lines += [f"{heading}:", *(f"• {text}" for text in texts)]
    when = urlencode({"start": iso(found.start), "end": iso(found.end)})
    link = settings.public_url and f"{settings.public_url}/report?{when}"
    title = f"histostore ({settings.namespace}): {found.start:%b %d} to {found.end:%b %d}"
    return target.send_lines(title, lines, link)
