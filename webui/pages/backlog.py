"""The Queues page's charts of the backlog, and of how many slots the work needs."""

from histostore.query.backlog import BacklogReport, QueueBacklog
from webui.charts.cards import Chart
from webui.charts.figures import (
    COUNT,
    PALETTE_SIZE,
    SECONDS,
    Series,
    TimeAxis,
    Unit,
    palette_places,
    series_colour,
    series_of,
)

_NOT_MEASURED = "Not measured: no worker, histostore probe or record_queue() reported a depth"
_SLOTS = Unit(lambda slots: f"{slots:,.1f}".removesuffix(".0"))


def by_need(report: BacklogReport) -> list[QueueBacklog]:
    """List the queues that have work, those most short of slots first, and then the deepest."""

    def shortage(each: QueueBacklog) -> tuple[float, int, float]:
        needed, slots = each.slots_needed or 0, each.points[-1].slots
        return 0 if slots is None else max(needed - slots, 0), each.last_depth or 0, needed

    at_work = [q for q in report.queues if any(p.depth or p.finished for p in q.points)]
    return sorted(at_work, key=shortage, reverse=True)


def demand_charts(queue: QueueBacklog, axis: TimeAxis, step: str) -> list[Chart]:
    def pair(*figures: tuple[str, str]) -> list[Series]:
        return [
            series_of(label, series_colour(1 - place), queue.points, figure)
            for place, (label, figure) in enumerate(figures)
        ]

    flow = axis.totals(pair(("Arrived", "arrived"), ("Finished", "finished")), COUNT)
    slots = axis.lines(pair(("Needed", "slots_needed"), ("Available", "slots")), _SLOTS)
    return [
        Chart("flow", "Arrivals and finishes", f"{queue.queue}, per {step}", flow),
        Chart("slots", "Slots", f"{queue.queue}: what its arriving work would keep busy", slots),
    ]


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
        has_gap = any(getattr(p, figure) is None for points in drawn.values() for p in points)
        gap = "; a gap where the broker tells no age" if has_gap else ""
        return Chart(name, title, f"the most in each {step}{cut}{gap}", lines, when_empty)

    no_age = "This broker does not tell the age of a job" if drawn else _NOT_MEASURED
    return [
        chart("depth", "Jobs waiting", "depth", _NOT_MEASURED),
        chart("age", "Age of the oldest job", "oldest_age_seconds", no_age),
    ]
