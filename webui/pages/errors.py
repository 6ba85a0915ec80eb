"""Which exceptions made the failures and retries, across classes or for one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from histostore.query.errors import ErrorSummary
from webui.charts.figures import COUNT, Dataset, palette_places
from webui.charts.time_axis import TimeAxis
from webui.context import metrics
from webui.links import optional_name
from webui.period import Period
from webui.rendering import element_id, render

_ERRORS_DRAWN = 6


def errors_page() -> str:
    job_class, queue, period = (
        optional_name("job_class"),
        optional_name("queue"),
        Period.requested(),
    )
    report = metrics.errors(job_class, queue=queue, **period.query)
    axis = TimeAxis.of(period.query, job_class, queue)
    listing = error_list(report.errors, axis, job_class)
    return render("errors", period=period, axis=axis, report=report, **listing)


def error_list(
    errors: Sequence[ErrorSummary], axis: TimeAxis, job_class: str | None
) -> dict[str, Any]:
    """Return the variables of error_list.html."""
    with_ids = [(_element_id(error), error) for error in errors]
    drawn = with_ids[:_ERRORS_DRAWN]
    colours = palette_places(key for key, _ in drawn)
    bars = [Dataset(_name(each, job_class), colours[key], _counts([each])) for key, each in drawn]
    others = Dataset("All others", "neutral", _counts(errors[_ERRORS_DRAWN:]))
    figure = axis.bars(COUNT, *bars, others)
    return {"job_class": job_class, "errors": with_ids, "colours": colours, "error_figure": figure}


def _element_id(error: ErrorSummary) -> str:
    place = error.location and (error.location.file, error.location.function)
    return element_id("error", error.job_class, error.title, place)


def _name(error: ErrorSummary, job_class: str | None) -> str:
    name = error.title if error.logged else re.sub(r"\S+\.", "", error.title)
    if error.location:
        name += f" in {error.location.function}"
    return name if job_class else f"{error.job_class}: {name}"


def _counts(errors: Iterable[ErrorSummary]) -> dict[int, int]:
    counts: dict[datetime, int] = defaultdict(int)
    for error in errors:
        for step in error.series:
            counts[step.at] += step.count
    return {int(at.timestamp()): count for at, count in counts.items()}
