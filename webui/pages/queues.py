"""The Queues page: the slots that the work needs, the backlog, and total time by queue."""

from collections.abc import Sequence

from histostore.query.backlog import RECENT_SECONDS, QueueBacklog
from webui.charts.figures import COUNT, PALETTE_SIZE, SECONDS, Figure, Unit, dataset, palette_places
from webui.charts.time_axis import TimeAxis
from webui.context import metrics, part
from webui.links import optional_name
from webui.pages.ranking import ranking, requested_choices
from webui.period import Period
from webui.rendering import render

_SLOTS = Unit(lambda slots: f"{slots:,.1f}".removesuffix(".0"))


def queues_page() -> str:
    choices, queue, period = requested_choices(), optional_name("queue"), Period.comparable()
    report, backlog = metrics.queues(**period.query), metrics.backlog(queue=queue, **period.query)
    if not (report.queues or backlog.queues or report.warnings or period.contents.last_run_at):
        return render("welcome", running=metrics.now().running)
    earlier = metrics.queues(**then) if (then := period.week_earlier) else None
    chosen, chosen_earlier = (
        [each for each in queues if queue in (None, each.queue)]
        for queues in (report.queues, earlier.queues if earlier else ())
    )
    axis = TimeAxis.of(period.query, queue=queue)
    at_work = [q for q in backlog.queues if any(p.depth or p.finished for p in q.points)]
    at_work.sort(key=_shortage, reverse=True)
    recent_from = backlog.end.timestamp() - RECENT_SECONDS - backlog.step_seconds
    return render(
        "queues",
        period=period,
        axis=axis,
        warnings=[*report.warnings, *backlog.warnings],
        earlier=earlier,
        at_work=at_work,
        needs=[each for each in at_work if each.points[-1].at.timestamp() >= recent_from],
        demand=at_work and part("Slots", _demand_figures, at_work[0], axis),
        backlog=part("Backlog", backlog_figures, backlog.queues, axis),
        **ranking("queue", choices, chosen, chosen_earlier, period, axis),
    )


def _shortage(queue: QueueBacklog) -> tuple[float, int, float]:
    """The queue that is most short of slots comes first, and then the deepest."""
    needed, slots = queue.slots_needed or 0, queue.points[-1].slots
    return 0 if slots is None else max(needed - slots, 0), queue.last_depth or 0, needed


def _demand_figures(queue: QueueBacklog, axis: TimeAxis) -> dict[str, Figure | None]:
    points = queue.points
    flow = dataset("Arrived", 1, points, "arrived"), dataset("Finished", 0, points, "finished")
    slots = dataset("Needed", 1, points, "slots_needed"), dataset("Available", 0, points, "slots")
    return {"flow": axis.totals(COUNT, *flow), "slots": axis.lines(_SLOTS, *slots)}


def backlog_figures(
    queues: Sequence[QueueBacklog], axis: TimeAxis
) -> tuple[Figure | None, Figure | None, bool]:
    """Return the depths and the ages of the deepest queues, and whether any queue is left out."""
    drawn = sorted(queues, key=lambda q: -max(point.depth for point in q.points))[:PALETTE_SIZE]
    colours = palette_places(each.queue for each in drawn)
    depths, ages = (
        axis.lines(unit, *(dataset(q.queue, colours[q.queue], q.points, figure) for q in drawn))
        for unit, figure in ((COUNT, "depth"), (SECONDS, "oldest_age_seconds"))
    )
    return depths, ages, len(drawn) < len(queues)
