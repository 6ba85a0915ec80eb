"""Writing to the terminal.

rich is imported only when something is printed: a worker's image does without it, and it would
make ``--help`` slower.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import click

from histostore.errors import StoreError, shortened
from histostore.names import printable
from histostore.settings import Settings
from histostore.storage.connection import Connection

if TYPE_CHECKING:
    from rich.console import Console, JustifyMethod
    from rich.text import Text

    from histostore.query.results import Document, Report

# Text, or text and its style.
Span = str | tuple[str, str]
# A list has the spans of one cell. None stands for what is not known.
Cell = Span | list[Span] | None

NEW_LINE = ("\n", "")
_UNLIMITED_WIDTH = 10_000
# Usage errors quote what was typed, and that may be a URL in the wrong place.
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:|\bpassword=)(?:\S+(?=@)|(?<==)[^\s&'\")]+)")


@dataclass(frozen=True)
class Form:
    """What ``--json``, ``--csv`` and ``--table`` ask for."""

    is_json: bool
    is_csv: bool
    table: str | None

    def __post_init__(self) -> None:
        if self.is_json and self.is_csv:
            raise click.UsageError("Give --json or --csv, not both.")
        if self.table and not self.is_csv:
            raise click.UsageError("--table needs --csv.")

    @property
    def is_data(self) -> bool:
        return self.is_json or self.is_csv

    def print(self, report: Document, default_table: str | None = None) -> bool:
        """Print JSON or CSV, and say whether that was asked for. Warnings go to standard error."""
        from histostore.query.sheets import to_csv

        if self.is_json:
            print_json(report)
        else:
            warn(*getattr(report, "warnings", ()))
        if self.is_csv:
            click.echo(to_csv(report, self.table or default_table), nl=False)
        return self.is_data


def console() -> Console:
    """A console that takes names literally, and does not wrap what goes to a file or pipe."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def _text(spans: Iterable[Span]) -> Text:
    from rich.text import Text

    styled = ((each, "") if isinstance(each, str) else each for each in spans)
    return Text.assemble(*(s if s is NEW_LINE else (printable(s[0]), s[1]) for s in styled))


def say(*spans: Span) -> None:
    """Print a line, with the control characters of users' text as escapes."""
    console().print(_text(spans), soft_wrap=True)


def tell(line: str) -> None:
    """Likewise without styles, and so without rich."""
    click.echo(printable(line))


def print_table(headings: str, rows: Sequence[Iterable[Cell]], limit: int | None = None) -> None:
    """Commas part the headings, and one that begins with ">" is of numbers."""
    from rich.table import Table

    if not rows:
        return
    table = Table(box=None, pad_edge=False, show_header=bool(headings.strip(", ")))
    for heading in map(str.strip, headings.split(",")):
        side: JustifyMethod = "right" if heading.startswith(">") else "left"
        table.add_column(heading.lstrip(">"), justify=side, overflow="fold")
    for row in rows[:limit]:
        cells = ("-" if cell is None else cell for cell in row)
        table.add_row(*(_text(cell if isinstance(cell, list) else [cell]) for cell in cells))
    console().print(table)
    if limit and len(rows) > limit:
        say((f"… and {len(rows) - limit:,} more; --json has all.", "dim"))


def print_json(report: Document, *, indent: int | None = 2) -> None:
    click.echo(json.dumps(report.to_dict(), indent=indent))


def complain(message: str) -> None:
    _write_to_stderr(f"error: {message}")


def warn(*messages: str) -> None:
    for message in messages:
        _write_to_stderr(f"warning: {message}")


def warn_if_unreachable(settings: Settings) -> None:
    """Show a wrong URL at once, yet do not fail: Redis may only be starting later than we are."""
    try:
        with closing(Connection(settings)) as connection:
            connection.ping()
    except StoreError as error:
        warn(str(error))


def _write_to_stderr(message: str) -> None:
    click.echo(printable(shortened(_URL_PASSWORD.sub(r"\1***", message))), err=True)


def format_instant(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M} UTC"


def format_window(report: Report) -> str:
    window = f"{format_instant(report.start)} to {format_instant(report.end)}"
    return f"{window}. {' '.join(report.notes)}" if report.notes else window


def format_destination(settings: Settings) -> str:
    return f"namespace {settings.namespace} at {settings.address}"


def no_runs(report: Report, what: str, remedy: str = "") -> str:
    """Claim that nothing ran only where the store would know."""
    claim = f"The store has no {what}" if report.kept_since else f"No {what}"
    return f"{claim} from {format_window(report).rstrip('.')}. {remedy}".strip()
