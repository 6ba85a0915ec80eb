"""Which columns a page's table has, and the order of its rows."""

from collections.abc import Sequence
from typing import Any, TypeVar

from histostore.query.columns import COLUMNS, QUEUE_FIGURES, Column, class_columns
from histostore.query.results import Summary

S = TypeVar("S", bound=Summary)


def visible_columns(insights: bool) -> list[Column]:
    """Return the figures of a class."""
    return [each for each in class_columns(insights) if each.heading]


def table_columns(
    insights: bool, field: str, summaries: Sequence[Summary], sort: str
) -> list[Column]:
    """Return as many as a table has room for. A queue's waits take the place of its cost."""
    shown = visible_columns(insights and field != "queue")
    shown += [COLUMNS[figure] for figure in QUEUE_FIGURES if field == "queue"]
    hidden = {"total_seconds", "failed_seconds", "max_seconds"} - {sort.removeprefix("-")}
    if not any(each.skipped for each in summaries):
        hidden.add("skipped")
    return [each for each in shown if each.figure not in hidden]


def cells(
    summary: Summary, columns: Sequence[Column], is_joined: bool
) -> list[tuple[str, Any, str, int]]:
    """Return each (figure, value, text, span). If `is_joined`, unmeasured neighbours share one."""
    row: list[tuple[str, Any, str, int]] = []
    for column in columns:
        value = column.value(summary)
        span = (
            row.pop()[-1] + 1 if is_joined and value is None and row and row[-1][1] is None else 1
        )
        row.append((column.figure, value, column.format(value), span))
    return row


def ordered(summaries: Sequence[S], sort: str, name_field: str) -> list[S]:
    """Sort by a figure or by "name"; a leading minus reverses. What was not measured goes last."""
    figure, descending = sort.removeprefix("-"), sort.startswith("-")
    if figure == "name":
        return sorted(
            summaries, key=lambda each: getattr(each, name_field).casefold(), reverse=descending
        )
    return COLUMNS[figure].ordered(summaries, descending=descending)
