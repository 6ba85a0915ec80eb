"""Writing to the terminal."""

import json
import re
import sys
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from histostore.errors import shortened
from histostore.names import printable
from histostore.settings import Settings

if TYPE_CHECKING:
    from rich.console import Console

    from histostore.query import results

Document = Mapping[str, Any]

_UNLIMITED_WIDTH = 10_000
# Usage errors quote what was typed, and that may be a URL in the wrong place.
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:|\bpassword=)(?:\S+(?=@)|(?<==)[^\s&'\")]+)")


def console() -> "Console":
    """A console that takes names literally, and does not wrap what goes to a file or pipe."""
    from rich.console import Console  # a worker's image does without it

    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def complain(message: str) -> None:
    _write_to_stderr(f"error: {message}")


def warn(message: str) -> None:
    _write_to_stderr(f"warning: {message}")


def _write_to_stderr(message: str) -> None:
    click.echo(printable(shortened(_URL_PASSWORD.sub(r"\1***", message))), err=True)


def print_warnings(document: Document) -> None:
    for warning in document.get("warnings", ()):
        warn(warning)


def print_json(document: Document, *, indent: int | None = 2) -> None:
    click.echo(json.dumps(document, indent=indent))


def print_data(report: "results.Document", form: str | None, table: str | None = None) -> bool:
    """Print JSON or CSV, and say whether that was asked for. Warnings go to standard error."""
    from histostore.query.sheets import to_csv

    if form == "json":
        print_json(report.to_dict())
        return True
    print_warnings({"warnings": getattr(report, "warnings", ())})
    if form == "csv":
        click.echo(to_csv(report, table), nl=False)
    return form == "csv"


def format_instant(iso_instant: str) -> str:
    # Python 3.10 does not read the Z suffix.
    return f"{datetime.fromisoformat(iso_instant.replace('Z', '+00:00')):%Y-%m-%d %H:%M} UTC"


def format_window(document: Document) -> str:
    return f"{format_instant(document['start'])} to {format_instant(document['end'])}"


def format_destination(settings: Settings) -> str:
    return f"namespace {settings.namespace} at {settings.address}"
