"""Charts over time, with a line at each deploy and a shade over each incident."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from histostore.names import printable
from histostore.query.incidents import Incident
from histostore.query.results import Deploy, Step
from histostore.query.window import STEP_NAMES, Window
from webui.charts import figures
from webui.charts.figures import COUNT, SECONDS, Dataset, Figure, Trace, Unit, dataset, literal
from webui.context import metrics, part
from webui.labels import short_names
from webui.links import deploy_url
from webui.period import Query

_DEPLOY_LABEL_LENGTH = 120
# Short enough that a tooltip fits a phone.
_NAME_LENGTH = 40
_MOST_DEPLOY_LINES = 60
_MOST_BARS_WITH_GAPS = 130
_X_AXIS = {
    "type": "date",
    "tickangle": 0,
    "nticks": 7,
    # The year would run into the name of the zone.
    "tickformatstops": [
        {"dtickrange": [86_400_000, None], "value": "%b %-d"},
        {"dtickrange": [60_000, 86_399_999], "value": "%H:%M\n%b %-d"},
    ],
    "spikecolor": "var(--neutral)",
    "spikethickness": -2,
    "spikedash": "solid",
}


@dataclass(frozen=True)
class TimeAxis:
    """What a page's charts share. They are None if nothing was measured, which is not zero."""

    window: Window
    deploys: Sequence[Deploy]
    incidents: Sequence[Incident] = ()

    @classmethod
    def of(cls, query: Query, job_class: str | None = None, queue: str | None = None) -> "TimeAxis":
        """Take the period's deploys, and the incidents of this class and queue."""
        report = part("Incidents", metrics.incidents, **query)
        incidents = [
            each
            for each in (report.incidents if report else ())
            if job_class in (None, *each.job_classes) and queue in (None, *each.queues)
        ]
        return cls(metrics.window(**query), metrics.deploys(**query).deploys, incidents)

    @property
    def step(self) -> str:
        return STEP_NAMES[self.window.tier]

    def runs(self, steps: Sequence[Step]) -> Figure | None:
        # Failures are at the bottom, where a few of them can be compared along the axis.
        colours: dict[str, int | str] = {"failures": "bad", "retries": 1, "successes": 0}
        if any(each.skipped for each in steps):
            colours["skipped"] = "neutral"
        return self.bars(COUNT, *(dataset(n.title(), c, steps, n) for n, c in colours.items()))

    def wait(self, steps: Sequence[Step]) -> Figure | None:
        return self.lines(SECONDS, dataset("Queue wait", 2, steps, "mean_wait_seconds"))

    def percentiles(self, steps: Sequence[Step]) -> Figure | None:
        colours = {"p99": 3, "p95": 1, "p50": 0}
        lines = (dataset(name, c, steps, f"{name}_seconds") for name, c in colours.items())
        return self.lines(figures.PERCENTILES, *lines)

    def totals(self, unit: Unit, *datasets: Dataset) -> Figure | None:
        """Draw sums as lines. The step in progress is left out while it would look like a fall."""
        last, step = self.window.steps[-1], self.window.step_seconds
        since = self.window.kept_since or 0  # before it, a zero says nothing

        def so_far(values: dict[int, Any]) -> dict[int, Any]:
            is_low = (values.get(last) or 0) < (values.get(last - step) or 0)
            known = {at: value for at, value in values.items() if value or at >= since}
            return {**known, last: None} if is_low and last + step > self.window.now else known

        return self.lines(unit, *(each._replace(values=so_far(each.values)) for each in datasets))

    def bars(self, unit: Unit, *datasets: Dataset) -> Figure | None:
        return self.lines(unit, *datasets, as_bars=True)

    def lines(self, unit: Unit, *datasets: Dataset, as_bars: bool = False) -> Figure | None:
        columns = [[*map(each.values.get, self.window.steps)] for each in datasets]
        known = {value for values in columns for value in values if value is not None}
        if not known:
            return None
        largest = max(map(abs, known))
        scale, suffix = next((s for s in unit.scales if largest >= 2 * s[0]), unit.scales[-1])
        heights = {value: float(f"{value / scale:.6g}") for value in known}
        texts = {value: unit.format(value) for value in known} | {None: ""}
        names = short_names((each.name for each in datasets), _NAME_LENGTH)
        traces = [
            {
                **(self._bar_style if as_bars else _line_style)(figures.css_colour(colour), values),
                "name": literal(names[name]),
                "y": [*map(heights.get, values)],
                "hovertext": [*map(texts.get, values)],
                "hovertemplate": "%{hovertext}",
            }
            for (name, colour, _), values in zip(datasets, columns, strict=True)
            if values.count(None) < len(values)
        ]
        dtick = (1 if len(traces) < 3 else 2) if unit is COUNT and largest < 5 else None
        return self.figure(traces, ticksuffix=suffix, tickformat=",~r", dtick=dtick)

    def figure(self, traces: list[Trace], **yaxis: Any) -> Figure:
        """Put traces on this axis. Their x is epoch seconds; one without has a y for each step."""
        window = self.window
        figure = figures.figure_of(traces, _X_AXIS | {"range": [window.start, window.stop]}, yaxis)
        bargap = 0.15 if len(window.steps) <= _MOST_BARS_WITH_GAPS else 0
        figure["layout"].update(meta=self._meta, barmode="relative", bargap=bargap)
        return figure

    @cached_property
    def _meta(self) -> dict[str, Any]:
        """What static/time-axis.js needs to place the steps, the deploys and the incidents."""
        start, end = self.window.start, self.window.end
        spans = {
            (max(each.began_at.timestamp(), start), min(ended.timestamp() if ended else end, end))
            for each in self.incidents
            for ended in [each.ended_at]
        }
        return {
            "end": end,
            "step": self.window.step_seconds,
            "deploys": [_deploy_line(*reversed(group)) for group in self._deploy_groups()],
            # A shade over the whole chart would only hide the others.
            "incidents": sorted(span for span in spans - {(start, end)} if span[0] < span[1]),
        }

    def _bar_style(self, colour: str, values: list[Any]) -> Trace:
        # Plotly takes a bar's width from its neighbours, so a lone one needs it stated.
        width_ms = self.window.step_seconds * 850 if len(values) == 1 else None
        return {"type": "bar", "marker": {"color": colour, "line": {"width": 0}}, "width": width_ms}

    def _deploy_groups(self) -> list[list[Deploy]]:
        """Where their lines would hide the chart, neighbours share the line of the latest."""
        if len(self.deploys) <= _MOST_DEPLOY_LINES:
            return [[deploy] for deploy in self.deploys]
        seconds = (self.window.stop - self.window.start) / _MOST_DEPLOY_LINES
        groups = groupby(self.deploys, lambda deploy: deploy.at.timestamp() // seconds)
        return [list(group) for _, group in groups]


def _line_style(colour: str, values: list[Any]) -> Trace:
    line = {"color": colour, "width": 1.8}
    # A value between two gaps has no line to be seen by, so it gets a dot.
    alone = [
        value is not None and before is None and after is None
        for before, value, after in zip([None, *values], values, [*values[1:], None], strict=False)
    ]
    if not any(alone):
        return {"type": "scatter", "mode": "lines", "line": line}
    marker = {"size": [5 * each for each in alone], "opacity": 1, "line": {"width": 0}}
    return {"type": "scatter", "mode": "lines+markers", "line": line, "marker": marker}


def _deploy_line(deploy: Deploy, *earlier: Deploy) -> dict[str, Any]:
    # Plotly escapes a link again, spoiling any reserved character. A prefix finds the deploy too.
    prefix = re.split(r"[^\w .-]", deploy.label)[0].strip()
    return {
        "at": deploy.at.timestamp(),
        "label": literal(printable(deploy.label)[:_DEPLOY_LABEL_LENGTH]),
        "url": deploy_url(replace(deploy, label=prefix)),
        "earlier": len(earlier),
    }
