"""The list of deploys, and what the chosen one changed."""

import time

from flask import request

from histostore.analysis.compare_results import JobComparison
from histostore.analysis.results import Deploy, instant
from histostore.analysis.window import DAY_SECONDS
from webui.charts import distribution
from webui.charts.cards import Chart
from webui.columns import visible_columns
from webui.pages.ranking import ROWS_AT_FIRST
from webui.view import Site, render

_MOST_MARKS_LISTED = 200
_MOST_CHARTS = 12
_TABLE_FIGURES = {"successes", "failure_rate", "mean_seconds", "p95_seconds", "peak_memory_bytes"}
_CARD_FIGURES = {*_TABLE_FIGURES, "p50_seconds", "mean_cpu_seconds"}


def deploys_page(site: Site) -> str:
    label, at = request.args.get("deploy"), request.args.get("at")
    try:
        report = site.metrics.compare(label, at=at)
    except LookupError as error:
        if label or at or type(error) is not LookupError:
            raise
        return render(site, "no_deploys")
    # Not Metrics.deploys: marks are kept for longer than the longest period.
    marks = site.store.deploys(0, time.time() + DAY_SECONDS)[-_MOST_MARKS_LISTED:]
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
        marks=[Deploy(at=instant(at), label=label) for at, label in reversed(marks)],
        featured=[(job, _chart(place, job)) for place, job in enumerate(featured[:_MOST_CHARTS])],
        columns=[column for column in visible if column.figure in _CARD_FIGURES],
        brief_columns=[column for column in visible if column.figure in _TABLE_FIGURES],
        rows=report.jobs if request.args.get("rows") == "all" else report.jobs[:ROWS_AT_FIRST],
    )


def _chart(place: int, job: JobComparison) -> Chart:
    figure = distribution.overlaid(job.before_histogram, job.after_histogram)
    title = "Run time before and after"
    return Chart(f"change-{place}", title, "", figure, "No successful run to time")
