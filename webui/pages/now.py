"""What is happening now: queues, running jobs and workers; and the charts of the backlog."""

from flask import request

from histostore.query.backlog import BacklogReport
from webui.charts.cards import Chart
from webui.charts.figures import (
    COUNT,
    PALETTE_SIZE,
    SECONDS,
    TimeAxis,
    palette_places,
    series_colour,
    series_of,
)
from webui.view import Site, optional_name, render

_ROWS_AT_FIRST = 50
_NOT_MEASURED = "Not measured: no worker, histostore probe or record_queue() reported a depth"


def now_page(site: Site) -> str:
    queue, report = optional_name("queue"), site.metrics.now()
    return render(
        site,
        "now",
        warnings=report.warnings,
        report=report,
        queue=queue,
        queue_names=sorted({*(each.queue for each in report.queues), *filter(None, [queue])}),
        queues=[each for each in report.queues if queue in (None, each.queue)],
        running=[each for each in report.running if queue in (None, each.queue)],
        workers=[each for each in report.workers if queue is None or queue in each.queues],
        limit=None if request.args.get("rows") == "all" else _ROWS_AT_FIRST,
    )


def backlog_charts(report: BacklogReport, axis: TimeAxis, step: str) -> list[Chart]:
    deepest = sorted(report.queues, key=lambda each: -max(point.depth for point in each.points))
    drawn = {each.queue: each.points for each in deepest[:PALETTE_SIZE]}
    cut = f"; the {PALETTE_SIZE} deepest queues" if len(deepest) > PALETTE_SIZE else ""

    def chart(name: str, title: str, figure: str, when_empty: str) -> Chart:
        series = [
            series_of(queue, series_colour(place), drawn[queue], figure)
            for place, queue in enumerate(palette_places(drawn))
            if queue
        ]
        lines = axis.lines(series, COUNT if figure == "depth" else SECONDS)
        return Chart(name, title, f"the most in each {step}{cut}", lines, when_empty)

    no_age = "This broker does not tell the age of a job" if drawn else _NOT_MEASURED
    return [
        chart("depth", "Jobs waiting", "depth", _NOT_MEASURED),
        chart("age", "Age of the oldest job", "oldest_age_seconds", no_age),
    ]
