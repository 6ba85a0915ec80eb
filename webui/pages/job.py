"""One class: how its run times are spread, how that moved, and what it costs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flask import request

from histostore.names import check_name
from histostore.query.errors import ErrorSummary
from histostore.query.results import JobReport
from histostore.query.window import STEP_NAMES
from webui.charts import distribution
from webui.charts.cards import Chart, runs_chart, wait_chart
from webui.charts.figures import BYTES, PERCENTILES, SECONDS, TimeAxis, series_colour, series_of
from webui.columns import visible_columns
from webui.highlights import crashes, deploys
from webui.pages.errors import error_list
from webui.view import Period, Site, part, render


def job_page(site: Site) -> str:
    name = check_name(request.args.get("job_class", ""), "job_class")
    period, queue = Period.comparable(site), request.args.get("queue")
    job = site.metrics.job(name, queue=queue, **period.query)
    axis = TimeAxis.of(site, period, name)
    charts = _time_charts(job, axis, period.step)
    queues = site.metrics.job(name, **period.query).queues if job.queue else job.queues
    earlier = site.metrics.job(name, queue=queue, **then) if (then := period.week_earlier) else None
    killers: Sequence[crashes.Killer] = ()
    errors: Sequence[ErrorSummary] = ()
    if job.failures or job.retries or job.logged_errors:
        errors = part(
            "Errors", lambda: site.metrics.errors(name, queue=queue, **period.query).errors, ()
        )
    if site.settings.insights:
        charts += _cost_charts(job, axis, period.step)
        killers = part(
            "Crashes", lambda: crashes.killers(site.metrics.restarts(**period.query)), ()
        )
    return render(
        site,
        "job",
        period=period,
        job=job,
        earlier=earlier,
        earlier_charts=_earlier_charts(site, earlier, then) if earlier and then else (),
        queues=sorted({*queues, *filter(None, [job.queue])}),
        warnings=job.warnings,
        columns=visible_columns(site.settings.insights),
        deploys=part("Deploys", lambda: deploys.highlight(site, period), None),
        killer=next((each for each in killers if each.job_class == name), None),
        profile=part(
            "Profile", lambda: site.metrics.profile(name, queue=queue, **period.query), None
        ),
        charts=charts,
        **error_list(errors, axis, period, names_class=False),
    )


def _earlier_charts(site: Site, job: JobReport, query: dict[str, Any]) -> list[Chart]:
    window = site.metrics.window(**query)
    axis = TimeAxis(window, site.metrics.deploys(**query).deploys)
    return [
        replace(chart, id=f"earlier-{chart.id}", title=f"{chart.title}, a week earlier")
        for chart in _time_charts(job, axis, STEP_NAMES[window.tier])[:2]
    ]


def _time_charts(job: JobReport, axis: TimeAxis, step: str) -> list[Chart]:
    percentiles = [
        series_of(name, series_colour(place), job.series, f"{name}_seconds")
        for name, place in (("p99", 3), ("p95", 1), ("p50", 0))
    ]
    untimed = "No successful run to time"
    return [
        Chart(
            "histogram",
            "Run time",
            "successful runs by bucket; left is faster",
            distribution.histogram(job),
            untimed,
        ),
        Chart(
            "bubbles",
            f"Run time per {step}",
            "area is the number of runs; lower is faster",
            distribution.bubbles(job, axis),
            untimed,
        ),
        runs_chart(axis, job.series, step),
        Chart(
            "percentiles",
            "Percentiles",
            "estimates inside a bucket",
            axis.lines(percentiles, PERCENTILES),
            untimed,
        ),
        wait_chart(axis, job.series),
    ]


def _cost_charts(job: JobReport, axis: TimeAxis, step: str) -> list[Chart]:
    cpu = [series_of("Mean CPU", series_colour(1), job.series, "mean_cpu_seconds")]
    if job.mean_cpu_seconds is not None:
        cpu.insert(0, series_of("Mean run time", "var(--neutral)", job.series, "mean_seconds"))
    peak = [series_of("Peak memory", series_colour(3), job.series, "peak_memory_bytes")]
    growth = [series_of("Heap growth", series_colour(4), job.series, "heap_growth_bytes")]
    return [
        Chart("cpu", "CPU", "the gap is waiting, or work done elsewhere", axis.lines(cpu, SECONDS)),
        Chart("peak", "Peak memory", "of the whole worker", axis.lines(peak, BYTES)),
        Chart("growth", "Heap growth", f"per {step}; sampled", axis.bars(growth, BYTES)),
    ]
