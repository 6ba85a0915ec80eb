"""``histostore compare``: what a deploy changed, with an exit status for pipelines."""

from collections import Counter

import click
from rich.text import Text

from histostore import Metrics
from histostore.cli import options
from histostore.cli.terminal import Document, console, format_instant, print_json, print_warnings
from histostore.names import printable
from histostore.settings import Settings

EXIT_REGRESSED = 1
_VERDICTS = ("regressed", "improved", "unchanged", "not_enough_data")
_CHANGE_STYLES = {"regressed": "bold red", "improved": "bold green"}


@click.command()
@click.argument("label", required=False)
@click.option("--deploy", metavar="LABEL", help="The same as LABEL.")
@options.json_option
@options.connection_options
def compare(settings: Settings, label: str | None, deploy: str | None, as_json: bool) -> None:
    """Say what a deploy changed.

    LABEL is a deploy's label or the start of it; the default is the latest deploy.
    Exits 1 on a regression, 0 on none, and 2 when it cannot tell.
    """
    if label is not None and deploy is not None:
        raise click.UsageError("Give LABEL or --deploy, not both.")
    metrics = Metrics(settings.url, namespace=settings.namespace)
    document = metrics.compare(deploy=deploy if label is None else label).to_dict()
    if as_json:
        print_json(document)
    else:
        _print_comparison(document)
    if document["verdict"] == "not_enough_data":
        why = " ".join(document["warnings"]) or "No class has enough runs on both sides."
        raise click.ClickException(f"{why} If the deploy is recent, try again in a few minutes.")
    print_warnings(document)
    if document["verdict"] == "regressed":
        raise click.exceptions.Exit(EXIT_REGRESSED)


def _print_comparison(document: Document) -> None:
    output = console()
    deploy = document["deploy"]
    label = (printable(deploy["label"]), "bold")
    output.print(Text.assemble("Deploy ", label, f" at {format_instant(deploy['at'])}"))
    output.print(f"Compared: {document['span_seconds'] // 60} min on each side\n")
    for entry in document["jobs"]:
        if style := _CHANGE_STYLES.get(entry["verdict"]):
            verdict = (f"{entry['verdict']:<11}", style)
            output.print(Text.assemble(verdict, printable(entry["job_class"])))
            for change in entry["changes"]:
                output.print(f"{'':<13}{printable(change['text'])}")
    for movement in ("appeared", "vanished"):
        for job_class in document[movement]:
            output.print(f"{movement:<11}{printable(job_class)}")
    verdicts = Counter(entry["verdict"] for entry in document["jobs"])
    output.print(", ".join(f"{verdicts[name]} {name.replace('_', ' ')}" for name in _VERDICTS))
