"""The home page and the queues page: total time by name, as a chart and a table."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from flask import request

from histostore.errors import QueryError
from histostore.names import check_name
from histostore.query.backlog import RECENT_SECONDS
from histostore.query.columns import COLUMNS
from histostore.query.results import Summary
from webui.charts.cards import Chart
from webui.charts.figures import (
    PALETTE_SIZE,
    SECONDS,
    Series,
    TimeAxis,
    palette_places,
    series_colour,
)
from webui.columns import cells, ordered, table_columns
from webui.highlights import crashes, deploys, failures
from webui.labels import short_names
from webui.pages.backlog import backlog_charts, by_need, demand_charts
from webui.view import Period, Site, links_by, optional_name, part, render

NameField = Literal["job_class", "queue"]

ROWS_AT_FIRST = 250
_LINES_AT_FIRST = 6
_NAME_LENGTH = 44
_DEFAULT_SORT = "-busy_seconds"


def jobs_page(site: Site) -> str:
    sort, picked = _requested_sort(), _picked_lines()
    search, queue = optional_name("q"), optional_name("queue")
    period = Period.comparable(site)
    report = site.metrics.jobs(queue=queue, **period.query)
    if not report.jobs and not report.warnings and not period.contents.last_run_at:
        return _before_the_first_run(site)
    # Filtered here and not by the query, because the highlights are about every class.
    picked = _with_room(picked, {job.job_class for job in report.jobs})
    earlier = site.metrics.jobs(queue=queue, **then) if (then := period.week_earlier) else None
    matching = _matching(report.jobs, "job_class", search)
    return render(
        site,
        "jobs",
        warnings=report.warnings,
        queue=queue,
        queues=sorted({*period.contents.queues, *filter(None, [queue])}),
        deploys=part("Deploys", lambda: deploys.highlight(site, period), None),
        crash_highlight=part("Crashes", lambda: crashes.highlight(site, period), None),
        history=part(
            "Incidents",
            lambda: site.metrics.incidents(
                period=period.seconds if period.end else None, end=period.end
            ),
            None,
        ),
        failures=failures.highlight(report.jobs),
        **_ranking(
            site,
            period,
            matching,
            "job_class",
            sort,
            picked,
            queue,
            earlier.jobs if earlier else (),
        ),
        earlier=earlier,
    )


def queues_page(site: Site) -> str:
    sort, picked, search = _requested_sort(), _picked_lines(), optional_name("q")
    period = Period.comparable(site)
    report = site.metrics.queues(**period.query)
    queue = optional_name("queue")
    backlog = site.metrics.backlog(queue=queue, **period.query)
    if not (report.queues or backlog.queues or report.warnings or period.contents.last_run_at):
        return _before_the_first_run(site)
    picked = _with_room(picked, {each.queue for each in report.queues})
    earlier = site.metrics.queues(**then) if (then := period.week_earlier) else None
    chosen, chosen_earlier = (
        [each for each in queues if queue in (None, each.queue)]
        for queues in (report.queues, earlier.queues if earlier else ())
    )
    matching = _matching(chosen, "queue", search)
    ranking = _ranking(site, period, matching, "queue", sort, picked, None, chosen_earlier)
    axis = TimeAxis.of(site, period, queue=queue)
    charts = part("Backlog", lambda: backlog_charts(backlog, axis, period.step), ())
    needs = by_need(site.metrics.backlog(queue=queue, period=RECENT_SECONDS, end=backlog.end))
    first = next((each.queue for each in (*needs, *by_need(backlog))), None)
    for shown in (each for each in backlog.queues if each.queue == first):
        charts = [*part("Slots", partial(demand_charts, shown, axis, period.step), ()), *charts]
    warnings = [*report.warnings, *backlog.warnings]
    return render(
        site,
        "queues",
        warnings=warnings,
        backlog_charts=charts,
        needs=needs,
        earlier=earlier,
        queue=queue,
        queues=sorted({*period.contents.queues, *filter(None, [queue])}),
        **ranking,
    )


def _before_the_first_run(site: Site) -> str:
    return render(site, "welcome", running=site.metrics.now().running)


def _requested_sort() -> str:
    sort = request.args.get("sort", "").strip().lower() or _DEFAULT_SORT
    if sort.removeprefix("-") not in ("name", *COLUMNS):
        raise QueryError(f"sort must be name or one of {', '.join(COLUMNS)}, with - to reverse")
    return sort


def _picked_lines() -> list[str]:
    """The names to draw, in the order of the palette. An empty one holds a place."""
    picked = request.args.getlist("show")
    if len(picked) > PALETTE_SIZE:
        raise QueryError(f"show may be given at most {PALETTE_SIZE} times")
    return [name and check_name(name, "show") for name in picked]


def _with_room(picked: list[str], present: set[str]) -> list[str]:
    """When every colour is taken, free those of the names that have no row to untick."""
    is_full = len(picked) == PALETTE_SIZE and all(picked)
    return [name if name in present or not is_full else "" for name in picked]


def _matching(summaries: Sequence[Summary], field: NameField, search: str | None) -> list[Summary]:
    wanted = (search or "").strip().casefold()
    return [each for each in summaries if wanted in getattr(each, field).casefold()]


def _ranking(
    site: Site,
    period: Period,
    summaries: Sequence[Summary],
    field: NameField,
    sort: str,
    picked: list[str],
    queue: str | None,
    earlier: Sequence[Summary],
) -> dict[str, Any]:
    shown = picked or palette_places(getattr(each, field) for each in summaries[:_LINES_AT_FIRST])
    colours = {name: series_colour(place) for place, name in enumerate(shown) if name}
    totals = site.metrics.timelines(field, colours, queue=queue, **period.query) if colours else {}
    series = [Series(name, colours[name], seconds) for name, seconds in sorted(totals.items())]
    figure = TimeAxis.of(site, period, queue=queue).totals(series, SECONDS)
    when_empty = "Tick a row of the table to draw it" if summaries else "No runs are stored"
    earlier_rows = {getattr(e, field): e for e in _matching(earlier, field, optional_name("q"))}
    present = {getattr(each, field) for each in summaries}
    # What ran only a week earlier gets a row too.
    absent = [type(e)(**{field: name}) for name, e in earlier_rows.items() if name not in present]
    rows = ordered([*summaries, *absent], sort, field)
    listed = rows if request.args.get("rows") == "all" else rows[:ROWS_AT_FIRST]
    row_url = links_by("home", field) if field == "queue" else links_by("job", field, queue=queue)
    return {
        "period": period,
        "chart": Chart("total", "Total execution time", f"per {period.step}", figure, when_empty),
        "field": field,
        "columns": table_columns(site.settings.insights, field, summaries, sort),
        "earlier_rows": earlier_rows,
        "rows": listed,
        "labels": short_names((getattr(each, field) for each in listed), _NAME_LENGTH),
        "row_url": row_url,
        "cells": cells,
        "row_count": len(rows),
        "run_count": sum(each.executions for each in rows),
        "most_seconds": max((each.busy_seconds for each in rows), default=0),
        "sort": sort,
        # The lines that a filter draws change with it, so they do not count as chosen.
        "ticked": picked if optional_name("q") else shown,
        "colours": colours,
    }
