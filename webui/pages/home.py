"""The home page: what is wrong and why, and then where the workers' time goes."""

from webui.charts.time_axis import TimeAxis
from webui.context import metrics, part
from webui.links import optional_name
from webui.pages.deploys import DeployChanges
from webui.pages.fleet import is_watched
from webui.pages.ranking import ranking, requested_choices
from webui.period import Period
from webui.rendering import render


def home_page() -> str:
    choices, queue, period = requested_choices(), optional_name("queue"), Period.comparable()
    # The table filters these itself, because the cards above it are about every class.
    report = metrics.jobs(queue=queue, **period.query)
    if not (report.jobs or report.warnings or period.contents.last_run_at):
        return render("welcome", running=metrics.now().running)
    earlier = metrics.jobs(queue=queue, **then) if (then := period.week_earlier) else None
    axis = TimeAxis.of(period.query, queue=queue)
    failing = [job for job in report.jobs if job.failure_rate]
    return render(
        "jobs",
        period=period,
        axis=axis,
        report=report,
        earlier=earlier,
        history=part("Incidents", metrics.incidents, **period.query if period.end else {}),
        deploys=part("Deploys", DeployChanges, period.end),
        restarts=part("Crashes", metrics.restarts, end=period.end),
        is_watched=is_watched(period),
        failing=sorted(failing, key=lambda job: job.successes - job.executions),
        **ranking("job_class", choices, report.jobs, earlier.jobs if earlier else (), period, axis),
    )
