"""The workers' memory, CPU and restarts, beside the load that they carried."""

from typing import Any

from flask import request

from histostore.query.fleet import FleetReport, SupervisorUsage
from histostore.query.restarts import RestartsReport
from histostore.query.window import DAY_SECONDS
from webui.charts.cards import Chart, runs_chart, wait_chart
from webui.charts.figures import (
    BYTES,
    CORES,
    COUNT,
    PALETTE_SIZE,
    Series,
    TimeAxis,
    series_colour,
    series_of,
)
from webui.highlights.crashes import is_measured, killers
from webui.highlights.memory import leakers
from webui.view import Period, Site, render

# Bottom to top, so that a rare crash stays visible under many routine restarts.
_REASONS = {
    "crashed": ("Crashed", "var(--text)"),
    "timeout": ("Job's time limit", series_colour(3)),
    "stop_timeout": ("Stop outlasted its grace period", series_colour(4)),
    "lost_connection": ("Lost its connection", series_colour(1)),
    "memory": ("Memory limit", series_colour(0)),
    "max_time": ("Age limit", series_colour(2)),
    "max_jobs": ("Job count limit", "var(--neutral)"),
}
_RESTARTS_AT_FIRST = 10
_CLASSES_LISTED = 8
_NO_REPORTER = "No reporter has sent a sample in this period; see histostore watch"


def fleet_page(site: Site) -> str:
    period = Period.requested(site, DAY_SECONDS)
    axis = TimeAxis.of(site, period)
    load = site.metrics.series(**period.query)
    charts = [runs_chart(axis, load.series, period.step), wait_chart(axis, load.series)]
    restarts = site.metrics.restarts(**period.query)
    fleet = site.metrics.fleet(**period.query) if site.settings.insights else None
    if fleet is not None:
        memory, cpu, supervisor_memory = _usage_charts(fleet, axis)
        charts = [memory, cpu, *charts, supervisor_memory]
    if site.settings.insights or restarts.counts:
        charts.append(_restart_chart(restarts, axis, period))
    jobs = site.metrics.jobs(**period.query).jobs if site.settings.insights else ()
    return render(
        site,
        "fleet",
        period=period,
        warnings=[*load.warnings, *(fleet.warnings if fleet else ()), *restarts.warnings],
        charts=charts,
        supervisors=[_row(each, restarts) for each in fleet.supervisors] if fleet else [],
        restarts=restarts,
        crashes=_listed(restarts, crashed=True),
        recycles=_listed(restarts, crashed=False),
        reasons={reason: words for reason, (words, _) in _REASONS.items()},
        is_measured=is_measured(period),
        heap_is_measured=any(job.heap_growth_bytes is not None for job in jobs),
        killers=killers(restarts)[:_CLASSES_LISTED],
        leakers=leakers(jobs)[:_CLASSES_LISTED],
    )


def _usage_charts(fleet: FleetReport, axis: TimeAxis) -> list[Chart]:
    largest = sorted(
        fleet.supervisors, key=lambda each: -sum(point.memory_bytes or 0 for point in each.points)
    )
    drawn = sorted(largest[:PALETTE_SIZE], key=lambda each: each.supervisor)

    def lines(figure: str) -> list[Series]:
        each_supervisor = [
            series_of(each.supervisor, series_colour(place), each.points, figure)
            for place, each in enumerate(drawn)
        ]
        total = series_of("All supervisors", "var(--text)", fleet.points, figure)
        return each_supervisor if len(drawn) == 1 else [total, *each_supervisor]

    return [
        Chart(name, title, caption, axis.lines(lines(figure), unit), _NO_REPORTER)
        for name, title, caption, figure, unit in (
            ("memory", "Worker memory", "mean resident total", "memory_bytes", BYTES),
            ("cpu", "Worker CPU", "mean cores in use", "cpu_cores", CORES),
            (
                "supervisor-memory",
                "Supervisors' own memory",
                "growth here is no job's fault",
                "supervisor_memory_bytes",
                BYTES,
            ),
        )
    ]


def _restart_chart(restarts: RestartsReport, axis: TimeAxis, period: Period) -> Chart:
    seen = {each.reason for each in restarts.counts}
    series = [
        series_of(words, colour, restarts.points, reason)
        for reason, (words, colour) in _REASONS.items()
        if reason in seen
    ]
    caption = f"per {period.step}, by reason"
    when_empty = "No restart recorded" if is_measured(period) else "Not measured"
    return Chart("restarts", "Restarts", caption, axis.bars(series, COUNT), when_empty)


def _listed(restarts: RestartsReport, *, crashed: bool) -> dict[str, Any]:
    """Return the crashes or the other restarts: those shown, and how many there are."""
    kept = [each for each in restarts.recent if (each.reason == "crashed") == crashed]
    return {
        "shown": kept if request.args.get("rows") == "all" else kept[:_RESTARTS_AT_FIRST],
        "kept": len(kept),
        "total": sum(
            each.count for each in restarts.counts if (each.reason == "crashed") == crashed
        ),
    }


def _row(usage: SupervisorUsage, restarts: RestartsReport) -> dict[str, Any]:
    """Return a supervisor's row of the table."""
    own = [each for each in restarts.counts if each.supervisor == usage.supervisor]
    return {
        "usage": usage,
        "restarts": sum(each.count for each in own),
        "crashes": sum(each.count for each in own if each.reason == "crashed"),
    }
