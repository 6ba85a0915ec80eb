"""Total time by class or by queue, as a chart and as the table that picks its lines."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from flask import request

from histostore.errors import QueryError
from histostore.names import check_name
from histostore.query.columns import COLUMNS, QUEUE_FIGURES, Column, class_columns
from histostore.query.results import Summary
from webui.charts.figures import PALETTE_SIZE, SECONDS, Dataset, palette_places
from webui.charts.time_axis import TimeAxis
from webui.context import metrics
from webui.labels import short_names
from webui.links import optional_name, parameter
from webui.period import Period
from webui.rendering import first_rows

NameField = Literal["job_class", "queue"]

_ROWS_AT_FIRST = 250
_LINES_AT_FIRST = 6
_NAME_LENGTH = 44


class Choices(NamedTuple):
    """`picked` has each line's place in the palette, which is its place in the URL."""

    search: str
    sort: str
    picked: dict[str, int] | None


def requested_choices() -> Choices:
    sort, names = (parameter("sort") or "-busy_seconds").lower(), request.args.getlist("show")
    if sort.removeprefix("-") not in ("name", *COLUMNS):
        raise QueryError(f"sort must be name or one of {', '.join(COLUMNS)}, with - to reverse")
    if len(names) > PALETTE_SIZE:
        raise QueryError(f"show may be given at most {PALETTE_SIZE} times")
    picked = {check_name(name, "show"): place for place, name in enumerate(names) if name}
    return Choices((optional_name("q") or "").strip().casefold(), sort, picked if names else None)


def ranking(
    field: NameField,
    choices: Choices,
    summaries: Sequence[Summary],
    earlier: Sequence[Summary],
    period: Period,
    axis: TimeAxis,
) -> dict[str, Any]:
    """Return the variables of ranking.html. `earlier` is of a week earlier."""
    search, sort, picked = choices
    by_name, earlier_by_name = (
        {name: each for each in side if search in (name := getattr(each, field)).casefold()}
        for side in (summaries, earlier)
    )
    if picked and len(picked) == PALETTE_SIZE:
        # A name that has no row to untick must not keep others from being ticked.
        present = {getattr(each, field) for each in summaries}
        picked = {name: place for name, place in picked.items() if name in present}
    colours = palette_places([*by_name][:_LINES_AT_FIRST]) if picked is None else picked
    totals = metrics.timelines(field, colours, queue=optional_name("queue"), **period.query)
    lines = [Dataset(name, colours[name], seconds) for name, seconds in sorted(totals.items())]

    # What ran only a week earlier gets a row too.
    gone = [type(e)(**{field: n}) for n, e in earlier_by_name.items() if n not in by_name]
    rows = _ordered([*by_name.values(), *gone], sort, field)
    listed = first_rows(rows, _ROWS_AT_FIRST)
    return {
        "field": field,
        "total": axis.totals(SECONDS, *lines),
        "columns": _columns(field, rows, sort),
        "rows": rows,
        "listed": listed,
        "earlier_rows": earlier_by_name,
        "labels": short_names((getattr(each, field) for each in listed), _NAME_LENGTH),
        "cells": _cells,
        "sort": sort,
        # The lines that a filter draws change with it, so they do not count as chosen.
        "ticked": (picked or {}) if search else colours,
    }


def _ordered(rows: list[Summary], sort: str, field: NameField) -> list[Summary]:
    figure, descending = sort.removeprefix("-"), sort.startswith("-")
    if figure == "name":
        return sorted(rows, key=lambda each: getattr(each, field).casefold(), reverse=descending)
    return COLUMNS[figure].ordered(rows, descending=descending)


def _columns(field: NameField, rows: list[Summary], sort: str) -> list[Column]:
    """Return as many as a table has room for. A queue's waits take the place of its cost."""
    shown = class_columns(metrics.settings.insights and field != "queue")
    shown += [COLUMNS[figure] for figure in QUEUE_FIGURES if field == "queue"]
    hidden = {"total_seconds", "failed_seconds", "max_seconds"} - {sort.removeprefix("-")}
    if not any(each.skipped for each in rows):
        hidden.add("skipped")
    return [each for each in shown if each.heading and each.figure not in hidden]


def _cells(row: Summary, columns: list[Column], is_joined: bool) -> list[tuple[Column, Any, int]]:
    """Return each (column, value, span). If `is_joined`, unmeasured neighbours share one cell."""
    cells: list[tuple[Column, Any, int]] = []
    for column in columns:
        value = column.value(row)
        joins = is_joined and value is None and cells and cells[-1][1] is None
        cells.append((column, value, cells.pop()[2] + 1 if joins else 1))
    return cells
