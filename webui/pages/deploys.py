"""The list of deploys, and what the chosen one changed."""

from itertools import groupby

from flask import request

from histostore.detect.deploys.results import CompareReport, JobComparison, VerdictsReport
from histostore.errors import NotFoundError
from histostore.query.columns import class_columns
from webui.charts import distribution
from webui.charts.figures import Figure
from webui.charts.time_axis import TimeAxis
from webui.context import metrics, site
from webui.links import optional_name, parameter
from webui.rendering import render

_MOST_CHARTS = 12


def deploys_page() -> str:
    label, at, chosen = optional_name("deploy"), parameter("at"), request.args.get("job_class")
    try:
        with site.turn("compare"):
            report = metrics.compare(label, at=at)
    except NotFoundError:
        if label or at:
            raise
        return render("no_deploys")
    featured = [job for job in report.jobs if job.changes or job.job_class == chosen]
    featured.sort(key=lambda job: job.job_class != chosen)
    return render(
        "deploys",
        report=report,
        listing=_verdicts(q=parameter("q")),
        notices=[(kind, [*found]) for kind, found in groupby(report.notices, lambda n: n.kind)],
        featured=[(job, *_chart(report, job)) for job in featured[:_MOST_CHARTS]],
        columns=class_columns(metrics.settings.insights),
    )


def _verdicts(q: str | None = None, end: str | None = None) -> VerdictsReport:
    marks = metrics.deploys(period="all").deploys
    key = ("verdicts", marks[-1:], len(marks), q, end)
    return site.cached(key, lambda: metrics.verdicts(q=q, end=end))


class DeployChanges:
    """For other pages: each change with the verdict that found it, newest first."""

    def __init__(self, end: str | None) -> None:
        self.verdicts, self.changes, told = _verdicts(end=end).verdicts, [], set()
        # Marks that were judged together share their changes, and the last of them lists them.
        for verdict in self.verdicts:
            for change in verdict.changes:
                if (verdict.deploy, change.job_class, change.metric) not in told:
                    self.changes.append((verdict, change))
                told |= {(each, change.job_class, change.metric) for each in verdict.together_with}
        self.standing = [pair for pair in self.changes if pair[1].standing]
        self.regressed_classes = {change.job_class for _, change in self.standing}


def _chart(report: CompareReport, job: JobComparison) -> tuple[bool, Figure | None]:
    """Return whether the chart is about run time, and its figure."""
    if job.changes and not job.changes[0].metric.endswith("seconds"):
        return False, _runs(report, job)
    fine = job.before_fine_histogram, job.after_fine_histogram
    if fine[0] and fine[1]:
        return True, distribution.overlaid(fine[0], fine[1])
    return True, distribution.overlaid(job.before_histogram, job.after_histogram)


def _runs(report: CompareReport, job: JobComparison) -> Figure | None:
    """Draw the spans, or all that is kept if the class was judged on runs outside them."""
    longest, now = metrics.settings.trend_retention, metrics.window().now
    spans = min((report.end - report.start).total_seconds(), longest)
    for period, end in ((spans, min(report.end.timestamp() - 1, now)), (longest, None)):
        found = metrics.job(job.job_class, period=period, end=end)
        if found.executions >= job.before.executions + job.after.executions:
            window = metrics.window(period=period, end=end)
            return TimeAxis(window, [report.deploy, *report.together_with]).runs(found.series)
    return None
