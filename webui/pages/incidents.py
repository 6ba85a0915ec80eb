"""The list of incidents, one incident with the charts of its time, and the weekly report."""

from dataclasses import replace
from typing import Any

from flask import request

from histostore.query.incidents import Incident
from histostore.settings import parse_duration
from webui.charts.time_axis import TimeAxis
from webui.context import metrics, part, site
from webui.pages.queues import backlog_figures
from webui.period import Query, minute, requested_query
from webui.rendering import render

_LEAST_MARGIN_SECONDS = 900


def incidents_page() -> str:
    query = requested_query()
    period = query["period"] or "7d"
    report = metrics.incidents(period=period, end=query["end"])
    outlasts_runs = not _is_kept(period)
    return render("incidents", report=report, chosen=period, outlasts_runs=outlasts_runs)


def report_page() -> str:
    query = requested_query()
    report = site.cached(("report", *query.values()), lambda: metrics.report(**query))
    return render("report", report=report, choices=[*filter(_is_kept, ("24h", "3d", "7d"))])


def _is_kept(period: str) -> bool:
    return parse_duration(period, "period") <= metrics.settings.history_retention


def incident_page() -> str:
    incident = metrics.incident(request.args.get("id", ""))
    query = _period_around(incident)
    axis = replace(TimeAxis.of(query), incidents=[incident])
    charts = part("Charts", _charts, incident, query, axis) or {}
    warnings = axis.window.warnings
    return render(
        "incident", incident=incident, query=query, axis=axis, warnings=warnings, **charts
    )


def _period_around(incident: Incident) -> Query:
    now, began_at = metrics.window().now, incident.began_at.timestamp()
    ended_at = incident.ended_at.timestamp() if incident.ended_at else now
    margin = max((ended_at - began_at) / 2, _LEAST_MARGIN_SECONDS)
    end = min(ended_at + margin, now)
    seconds = min(end - began_at + margin, metrics.settings.history_retention)
    return {"period": f"{seconds // 60:.0f}m", "end": minute(end) if end < now else None}


def _charts(incident: Incident, query: Query, axis: TimeAxis) -> dict[str, Any]:
    if incident.subject in incident.job_classes:
        steps = metrics.job(incident.subject, **query).series
        return {"runs": axis.runs(steps), "percentiles": axis.percentiles(steps)}
    query = query | {"queue": incident.queues[0] if len(incident.queues) == 1 else None}
    backlog = backlog_figures(metrics.backlog(**query).queues, axis)
    return {"runs": axis.runs(metrics.series(**query).series), "backlog": backlog}
