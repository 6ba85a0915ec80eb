"""The workers' memory, CPU and restarts, beside the load that they carried."""

from histostore.query.fleet import FleetReport
from histostore.query.results import JobSummary
from histostore.query.window import DAY_SECONDS
from webui.charts.figures import BYTES, COUNT, PALETTE_SIZE, Figure, Unit, dataset
from webui.charts.time_axis import TimeAxis
from webui.context import metrics
from webui.period import Period
from webui.rendering import render

# Bottom to top, so that a rare crash stays visible under many routine restarts.
_REASONS: dict[str, tuple[str, int | str]] = {
    "crashed": ("Crashed", "text"),
    "timeout": ("Job's time limit", 3),
    "stop_timeout": ("Stop outlasted its grace period", 4),
    "lost_connection": ("Lost its connection", 1),
    "memory": ("Memory limit", 0),
    "max_time": ("Age limit", 2),
    "max_jobs": ("Job count limit", "neutral"),
}
_USAGE_UNITS = {
    "memory_bytes": BYTES,
    "cpu_cores": Unit("{:.2f} cores".format),
    "supervisor_memory_bytes": BYTES,
}
# How far the reporters' last sample may lag behind the last run before they count as stopped.
_SAMPLE_LAG_SECONDS = 900
_LEAST_GROWTH_BYTES, _LEAST_SHARE_OF_PEAK = 1_000_000, 0.02


def fleet_page() -> str:
    period = Period.requested(DAY_SECONDS)
    axis = TimeAxis.of(period.query)
    load, restarts = metrics.series(**period.query), metrics.restarts(**period.query)
    fleet = metrics.fleet(**period.query) if metrics.settings.insights else None
    jobs = metrics.jobs(**period.query).jobs if fleet else ()
    seen = {each.reason for each in restarts.counts}
    bars = (dataset(*look, restarts.points, r) for r, look in _REASONS.items() if r in seen)
    return render(
        "fleet",
        period=period,
        axis=axis,
        warnings=[*load.warnings, *(fleet.warnings if fleet else ()), *restarts.warnings],
        load=load,
        fleet=fleet,
        usage=fleet and {figure: _usage(fleet, axis, figure) for figure in _USAGE_UNITS},
        restarts=restarts,
        restart_figure=axis.bars(COUNT, *bars),
        reasons=_REASONS,
        is_watched=is_watched(period),
        heap_is_measured=any(job.heap_growth_bytes is not None for job in jobs),
        leakers=[*filter(_shows_in_a_worker, jobs)],
    )


def is_watched(period: Period) -> bool:
    """Whether a reporter watched the workers. Without one, only integrations record crashes."""
    sampled_at, ran_at = period.contents.last_sample_at, period.contents.last_run_at
    needed_until = min(period.window.end, ran_at.timestamp()) if ran_at else period.window.start
    return sampled_at is not None and sampled_at.timestamp() + _SAMPLE_LAG_SECONDS >= needed_until


def _shows_in_a_worker(job: JobSummary) -> bool:
    least_bytes = max(_LEAST_GROWTH_BYTES, (job.peak_memory_bytes or 0) * _LEAST_SHARE_OF_PEAK)
    return (job.heap_growth_bytes or 0) >= least_bytes


def _usage(fleet: FleetReport, axis: TimeAxis, figure: str) -> Figure | None:
    largest = sorted(fleet.supervisors, key=lambda s: -sum(p.memory_bytes or 0 for p in s.points))
    drawn = sorted(largest[:PALETTE_SIZE], key=lambda each: each.supervisor)
    lines = [dataset(each.supervisor, n, each.points, figure) for n, each in enumerate(drawn)]
    if len(lines) != 1:
        lines.insert(0, dataset("All supervisors", "text", fleet.points, figure))
    return axis.lines(_USAGE_UNITS[figure], *lines)
