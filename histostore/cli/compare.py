"""``histostore compare``: what a deploy changed, with an exit status for pipelines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

import click

from histostore.cli import options
from histostore.cli.terminal import (
    NEW_LINE,
    Form,
    format_instant,
    say,
    warn,
)

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.detect.deploys.results import CompareReport

EXIT_REGRESSED = 1
_MOST_LISTED = 10
_VERDICTS = ("regressed", "improved", "unchanged", "not_enough_data")
_CHANGE_STYLES = {"regressed": "bold red", "improved": "bold green"}


@click.command()
@click.argument("label", required=False)
@click.option("--deploy", metavar="LABEL", help="The same as LABEL.")
@options.query_options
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
        if style := _CHANGE_STYLES.get(job.verdict):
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
