"""One class: how its run times are spread, how that moved, what it costs, and its single runs."""

from typing import Any

from flask import request

from histostore.names import check_name
from histostore.query.columns import class_columns
from histostore.query.results import JobReport
from histostore.query.tenants import leading
from webui.charts import distribution
from webui.charts.figures import BYTES, SECONDS, dataset
from webui.charts.time_axis import TimeAxis
from webui.context import metrics, part
from webui.links import optional_name
from webui.pages.deploys import DeployChanges
from webui.pages.errors import error_list
from webui.period import Period
from webui.rendering import render

_TENANTS_LISTED = 8


def job_page() -> str:
    name, queue = check_name(request.args.get("job_class", ""), "job_class"), optional_name("queue")
    period = Period.comparable()
    query, then = period.query | {"queue": queue}, period.week_earlier
    job, axis = metrics.job(name, **query), TimeAxis.of(period.query, name)
    tenants = part("Tenants", metrics.tenants, name, **query)
    heaviest = tenants.tenants if tenants else ()
    has_errors = job.failures or job.retries or job.logged_errors
    errors = part("Errors", metrics.errors, name, **query) if has_errors else None
    insights = metrics.settings.insights
    return render(
        "job",
        period=period,
        axis=axis,
        job=job,
        warnings=[*dict.fromkeys(job.warnings + (tenants.warnings if tenants else ()))],
        earlier=then and metrics.job(name, queue=queue, **then),
        earlier_axis=then and TimeAxis.of(then, name),
        queues=sorted({*metrics.job(name, **period.query).queues, job.queue})
        if job.queue
        else job.queues,
        columns=class_columns(insights),
        distribution=distribution,
        cost=insights and _cost_figures(job, axis),
        deploys=part("Deploys", DeployChanges, period.end),
        restarts=insights and part("Crashes", metrics.restarts, **period.query),
        profile=part("Profile", metrics.profile, name, **query),
        tenants=tenants,
        by_time=leading(heaviest, lambda each: each.total_seconds, _TENANTS_LISTED),
        by_errors=leading(heaviest, lambda each: each.failures + each.retries, _TENANTS_LISTED),
        **error_list(errors.errors if errors else (), axis, name),
    )


def _cost_figures(job: JobReport, axis: TimeAxis) -> dict[str, Any]:
    cpu = [dataset("Mean CPU", 1, job.series, "mean_cpu_seconds")]
    if job.mean_cpu_seconds is not None:
        cpu.insert(0, dataset("Mean run time", "neutral", job.series, "mean_seconds"))
    return {
        "cpu": axis.lines(SECONDS, *cpu),
        "peak": axis.lines(BYTES, dataset("Peak memory", 3, job.series, "peak_memory_bytes")),
        "growth": axis.bars(BYTES, dataset("Heap growth", 4, job.series, "heap_growth_bytes")),
    }


def runs_page() -> str:
    job_class, queue, job_id = map(optional_name, ("job_class", "queue", "job_id"))
    period = None if job_id else Period.requested()
    report = metrics.runs(job_class, job_id=job_id, queue=queue, **period.query if period else {})
    return render("runs", period=period, report=report, job_class=job_class)
