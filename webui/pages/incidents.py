"""The list of incidents, and one incident with its evidence and the charts of its time."""

import math
from typing import Any

from flask import request

from histostore.names import check_name
from histostore.query.incidents import Incident
from histostore.query.results import instant, iso
from histostore.query.window import STEP_NAMES
from webui.charts.cards import Chart, runs_chart
from webui.charts.figures import SECONDS, TimeAxis, series_colour, series_of
from webui.pages.backlog import backlog_charts
from webui.view import Site, part, render, without_start

_PERIODS = ("24h", "7d", "30d", "90d")
_ROWS_AT_FIRST = 100
_LEAST_MARGIN_SECONDS = 900


def incidents_page(site: Site) -> str:
    without_start(site)
    period = request.args.get("period", "").strip() or "7d"
    report = site.metrics.incidents(period=period, end=request.args.get("end"))
    listed = report.incidents[: None if request.args.get("rows") == "all" else _ROWS_AT_FIRST]
    context = {"report": report, "listed": listed, "periods": _PERIODS, "chosen": period}
    return render(site, "incidents", warnings=report.warnings, **context)


def incident_page(site: Site) -> str:
    incident = site.metrics.incident(check_name(request.args.get("id", ""), "id"))
    query = _window_around(site, incident)
    charts = part("Charts", lambda: _charts(site, incident, query), [])
    warnings = site.metrics.window(**query).warnings
    return render(
        site, "incident", incident=incident, window=query, charts=charts, warnings=warnings
    )


def _window_around(site: Site, incident: Incident) -> dict[str, Any]:
    now = site.metrics.window().now
    began_at, ended_at = (
        incident.began_at.timestamp(),
        incident.ended_at.timestamp() if incident.ended_at else now,
    )
    margin = max((ended_at - began_at) / 2, _LEAST_MARGIN_SECONDS)
    end = min(ended_at + margin, now)
    seconds = min(end - began_at + margin, site.settings.history_retention)
    return {
        "period": f"{math.floor(seconds / 60)}m",
        "end": iso(instant(end // 60 * 60)) if end < now else None,
    }


def _charts(site: Site, incident: Incident, query: dict[str, Any]) -> list[Chart]:
    metrics, window = site.metrics, site.metrics.window(**query)
    axis = TimeAxis(window, metrics.deploys(**query).deploys, [incident])
    step, queue = STEP_NAMES[window.tier], incident.queues[0] if len(incident.queues) == 1 else None
    if incident.subject not in incident.job_classes:
        runs = runs_chart(axis, metrics.series(queue=queue, **query).series, step)
        return [runs, *backlog_charts(metrics.backlog(queue=queue, **query), axis, step)]
    steps = metrics.job(incident.subject, **query).series
    lines = [
        series_of(name, series_colour(n), steps, f"{name}_seconds")
        for n, name in enumerate(("p50", "p95"))
    ]
    return [
        runs_chart(axis, steps, step),
        Chart("time", "Run time", "of its successes", axis.lines(lines, SECONDS)),
    ]
