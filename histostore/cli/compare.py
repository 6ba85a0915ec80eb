"""``histostore compare``: what a deploy changed, with an exit status for pipelines."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

import click
from rich.text import Text

from histostore.cli import options
from histostore.cli.terminal import console, format_instant, print_data, print_warnings
from histostore.names import printable
from histostore.query.results import iso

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
@options.format_options
@options.metrics_options
def compare(metrics: Metrics, label: str | None, deploy: str | None, form: str | None) -> None:
    """Say what a deploy changed.

    LABEL is a deploy's label or the start of it; the default is the latest deploy.
    Exits 1 on a regression, 0 on none, and 2 when it cannot tell.
    """
    if label is not None and deploy is not None:
        raise click.UsageError("Give LABEL or --deploy, not both.")
    report = metrics.compare(deploy=deploy if label is None else label)
    document = report.to_dict()
    if form:
        print_data(replace(report, warnings=()) if form == "csv" else report, form, "jobs")
    else:
        _print_comparison(report)
    if document["verdict"] == "not_enough_data":
        why = " ".join(document["warnings"]) or "No class has enough runs on both sides."
        raise click.ClickException(f"{why} If the deploy is recent, try again in a few minutes.")
    print_warnings(document)
    if document["verdict"] == "regressed":
        raise click.exceptions.Exit(EXIT_REGRESSED)


def _print_comparison(report: CompareReport) -> None:
    output = console()

    def print_some(word: str, lines: list[str], style: str = "") -> None:
        for line in lines[:_MOST_LISTED]:
            output.print(Text.assemble((f"{word:<11}", style), printable(line)))
        if len(lines) > _MOST_LISTED:
            output.print(f"{'':<11}and {len(lines) - _MOST_LISTED:,} more; --json lists them")

    label = (printable(report.deploy.label), "bold")
    output.print(Text.assemble("Deploy ", label, f" at {format_instant(iso(report.deploy.at))}"))
    if report.together_with:
        others = ", ".join(printable(deploy.label) for deploy in report.together_with)
        output.print(f"Judged together with {others}: too near in time to tell apart")
    output.print(f"Compared: {report.span_seconds // 60} min on each side\n")
    for job in report.jobs:
        if style := _CHANGE_STYLES.get(job.verdict):
            print_some(job.verdict, [job.job_class], style)
            for change in job.changes:
                ending = f"ended at {format_instant(iso(at))}" if (at := change.ended_at) else ""
                if change.ended_by:
                    ending = f"{ending}, rolled back or fixed by {change.ended_by}"
                cause = change.cause_text
                for text in filter(None, (change.text, cause, ending)):
                    output.print(f"{'':<13}{printable(text)}")
    for kind, notices in groupby(report.notices, lambda notice: notice.kind):
        lines = [f"{notice.job_class}: {notice.text}" for notice in notices]
        print_some(kind.replace("_", " "), lines, "" if kind == "warm_up" else "bold yellow")
    for movement in ("appeared", "vanished"):
        for job_class in getattr(report, movement):
            output.print(f"{movement:<11}{printable(job_class)}")
    print_some("not run", [name for name in report.not_run_since if name not in report.vanished])
    verdicts = Counter[str](job.verdict for job in report.jobs)
    if doubtful := {notice.job_class for notice in report.notices if notice.kind != "warm_up"}:
        output.print(f"Worth a look, whatever the verdict: {len(doubtful)}", style="bold yellow")
    output.print(", ".join(f"{verdicts[name]} {name.replace('_', ' ')}" for name in _VERDICTS))
