"""``histostore deploys``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from histostore.cli import options
from histostore.cli.terminal import (
    Cell,
    Form,
    format_destination,
    print_table,
    say,
)

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.detect.deploys.results import DeployVerdict


@click.command()
@click.option("--forget", metavar="LABEL", help="Remove every mark with exactly this label.")
@options.query_options
def deploys(metrics: Metrics, forget: str | None, form: Form) -> None:
    """List the deploys and their verdicts, newest first."""
    if forget is not None:
        from histostore.detect.problems.results import counted

        marks = counted(metrics.forget_deploy(forget), "mark")
        say(f'Forgot {marks} of "{forget}".')
        return
    report = metrics.verdicts()
    if form.print(report):
        return
    if not report.verdicts:
        say(f"No deploy is marked in {format_destination(metrics.settings)}.")
    print_table("Marked (UTC), Label, Verdict, Changed", [_row(each) for each in report.verdicts])


def _row(judged: DeployVerdict) -> list[Cell]:
    verdict = (judged.verdict or "not judged yet").replace("_", " ")
    changed = [*dict.fromkeys(change.job_class for change in judged.changes)]
    return [
        f"{judged.deploy.at:%Y-%m-%d %H:%M}",
        judged.deploy.label,
        (verdict, "bold red" if verdict == "regressed" else ""),
        ", ".join(changed[:3]) + f" and {len(changed) - 3} more" * (len(changed) > 3),
    ]
