"""The list of deploys, and what the chosen one changed."""

import time
from itertools import groupby

from flask import request

from histostore.detect.deploys.results import CompareReport, JobComparison
from histostore.errors import NotFoundError
from webui.charts import distribution
from webui.charts.cards import Chart, runs_chart
from webui.charts.figures import TimeAxis
from webui.columns import visible_columns
from webui.highlights.deploys import all_verdicts
from webui.pages.ranking import ROWS_AT_FIRST
from webui.view import Site, render

_MOST_MARKS_LISTED = 200
_MOST_CHARTS = 12
_TABLE_FIGURES = {"successes", "failure_rate", "mean_seconds", "p95_seconds", "peak_memory_bytes"}
_CARD_FIGURES = {*_TABLE_FIGURES, "p50_seconds", "mean_cpu_seconds"}
_NOTICE_TITLES = {
    "between_marks": "Worse while it went out",
    "failed": "Failed at its first run since",
    "stopped": "Stopped running",
    "renamed": "Renamed",
    "fewer_runs": "Runs far less often",
    "more_runs": "Runs far more often",
    "waiting": "Waits far longer",
    "expected": "Far more expected failures",
    "faster": "Suspiciously fast",
    "slower": "Slow in its few runs since",
    "restored": "Back to its usual time",
    "warm_up": "Warm-up",
}


def deploys_page(site: Site) -> str:
    label, at = request.args.get("deploy"), request.args.get("at")
    try:
        with site.turn("compare"):
            report = site.metrics.compare(label or None, at=at)
    except NotFoundError:
        if label or at:
            raise
        return render(site, "no_deploys")
    listing = all_verdicts(site, q=request.args.get("q"))
    verdicts = listing.verdicts
    chosen = request.args.get("job_class")
    featured = [job for job in report.jobs if job.job_class == chosen] + [
        job for job in report.jobs if job.changes and job.job_class != chosen
    ]
    visible = visible_columns(site.settings.insights)
    return render(
        site,
        "deploys",
        report=report,
        warnings=report.warnings,
        verdicts=verdicts[:_MOST_MARKS_LISTED],
        not_judged=listing.not_judged,
        unlisted=len(verdicts[_MOST_MARKS_LISTED:]),
        notices=[
            (kind, _NOTICE_TITLES[kind], list(notices))
            for kind, notices in groupby(report.notices, lambda notice: notice.kind)
        ],
        featured=[
            (job, _chart(site, report, job, f"change-{place}"))
            for place, job in enumerate(featured[:_MOST_CHARTS])
        ],
        columns=[column for column in visible if column.figure in _CARD_FIGURES],
        brief_columns=[column for column in visible if column.figure in _TABLE_FIGURES],
        rows=report.jobs if request.args.get("rows") == "all" else report.jobs[:ROWS_AT_FIRST],
    )


def _chart(site: Site, report: CompareReport, job: JobComparison, chart_id: str) -> Chart:
    if job.changes and not job.changes[0].metric.endswith("seconds"):
        return Chart(
            chart_id, "Runs and failures", "", _runs(site, report, job), "The runs have expired"
        )
    before, after = job.before_fine_histogram, job.after_fine_histogram
    if not before or not after:
        before, after = job.before_histogram, job.after_histogram
    figure = distribution.overlaid(before, after)
    return Chart(chart_id, "Run time before and after", "", figure, "No successful run to time")


def _runs(site: Site, report: CompareReport, job: JobComparison) -> dict[str, object] | None:
    """Draw the spans, or all that is kept if the class was judged on runs outside them."""
    longest = site.settings.trend_retention
    spans = min((report.end - report.start).total_seconds(), longest)
    for period, end in ((spans, min(report.end.timestamp() - 1, time.time())), (longest, None)):
        found = site.metrics.job(job.job_class, period=period, end=end)
        if found.executions >= job.before.executions + job.after.executions:
            axis = TimeAxis(
                site.metrics.window(period=period, end=end), [report.deploy, *report.together_with]
            )
            return runs_chart(axis, found.series, "step").figure
    return None
