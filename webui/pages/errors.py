"""Which exceptions made the failures and retries, across classes or for one."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from flask import request

from histostore.query.errors import ErrorSummary
from webui.charts.cards import Chart
from webui.charts.figures import COUNT, Series, TimeAxis, palette_places, series_colour
from webui.view import Period, Site, element_id, optional_name, render

_ERRORS_DRAWN = 6
_ERRORS_AT_FIRST = 50


def errors_page(site: Site) -> str:
    job_class, queue = optional_name("job_class"), optional_name("queue")
    period = Period.requested(site)
    report = site.metrics.errors(job_class, queue=queue, **period.query)
    axis = TimeAxis.of(site, period, job_class, queue)
    return render(
        site,
        "errors",
        period=period,
        warnings=report.warnings,
        job_class=job_class,
        queue=queue,
        queues=sorted({*period.contents.queues, *filter(None, [queue])}),
        **error_list(report.errors, axis, period, names_class=job_class is None),
    )


def error_list(
    errors: Sequence[ErrorSummary], axis: TimeAxis, period: Period, *, names_class: bool
) -> dict[str, Any]:
    """Return the variables of error_list.html."""
    drawn = errors[:_ERRORS_DRAWN]
    places = palette_places(map(_element_id, drawn))
    colours = {name: series_colour(place) for place, name in enumerate(places)}
    series = [
        Series(_name(each, names_class), colours[_element_id(each)], _counts([each]))
        for each in drawn
    ]
    if rest := errors[_ERRORS_DRAWN:]:
        series.append(Series("All others", "var(--neutral)", _counts(rest)))
    caption = f"failures, retries and logged errors per {period.step}"
    opened = request.args.get("error")
    listed = [
        error
        for place, error in enumerate(errors)
        if place < _ERRORS_AT_FIRST
        or request.args.get("rows") == "all"
        or _element_id(error) == opened
    ]
    return {
        "error_chart": Chart("errors", "Errors", caption, axis.bars(series, COUNT)),
        "errors": [(_element_id(error), error) for error in listed],
        "error_count": len(errors),
        "error_colours": colours,
        "names_class": names_class,
    }


def _element_id(error: ErrorSummary) -> str:
    place = error.location and (error.location.file, error.location.function)
    return element_id("error", error.job_class, error.title, place)


def _name(error: ErrorSummary, names_class: bool) -> str:
    name = error.title if error.logged else re.sub(r"\S+\.", "", error.title)
    if error.location:
        name += f" in {error.location.function}"
    return f"{error.job_class}: {name}" if names_class else name


def _counts(errors: Sequence[ErrorSummary]) -> dict[int, int]:
    counts: Counter[int] = Counter()
    for error in errors:
        counts.update({int(step.at.timestamp()): step.count for step in error.series})
    return counts
