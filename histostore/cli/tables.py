"""A plain table in the terminal."""

from collections.abc import Iterable, Sequence

from rich.table import Table

from histostore.cli.terminal import console


def print_table(headings: str, rows: Sequence[Iterable[str]], limit: int = 20) -> None:
    """Spaces part the headings. One that begins with ">" is of numbers, and "_" is a space."""
    if not rows:
        return
    table = Table(box=None, pad_edge=False)
    for heading in headings.split():
        text = heading.lstrip(">").replace("_", " ")
        table.add_column(text, justify="right" if heading[0] == ">" else "left", overflow="fold")
    for row in rows[:limit]:
        table.add_row(*row)
    console().print(table)
    if len(rows) > limit:
        console().print(f"… and {len(rows) - limit:,} more; --json has all.", style="dim")
    console().print()
