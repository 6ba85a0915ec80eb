"""``histostore deploys``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click
from rich.table import Table
from rich.text import Text

from histostore.cli import options
from histostore.cli.terminal import console, format_destination, print_data
from histostore.names import printable

if TYPE_CHECKING:
    from histostore import Metrics


@click.command()
@click.option("--forget", metavar="LABEL", help="Remove every mark with exactly this label.")
@options.format_options
@options.metrics_options
def deploys(metrics: Metrics, forget: str | None, form: str | None) -> None:
    """List the deploys and their verdicts, newest first."""
    if forget is not None:
        from histostore.detect.problems.results import counted

        marks = counted(metrics.forget_deploy(forget), "mark")
        click.echo(f'Forgot {marks} of "{printable(forget)}".')
        return
    report = metrics.verdicts()
    if print_data(report, form):
        return
    table = Table(box=None, pad_edge=False)
    for heading in ("Marked (UTC)", "Label", "Verdict", "Changed"):
        table.add_column(heading, overflow="fold")
    for each in report.verdicts:
        verdict = (each.verdict or "not judged yet").replace("_", " ")
        changed = [*dict.fromkeys(change.job_class for change in each.changes)]
        table.add_row(
            f"{each.deploy.at:%Y-%m-%d %H:%M}",
            printable(each.deploy.label),
            Text(verdict, "bold red" if verdict == "regressed" else ""),
            printable(", ".join(changed[:3]))
            + f" and {len(changed) - 3} more" * (len(changed) > 3),
        )
    none = f"No deploy is marked in {format_destination(metrics.settings)}."
    console().print(table if report.verdicts else none)
