"""What all charts share: the look, the escaping, the time axis and the deploy lines.

Instants are epoch seconds and colours are CSS variables; static/charts.js turns both into what
the reader's zone and theme call for.
"""

import html
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from histostore.names import printable
from histostore.query import formats
from histostore.query.incidents import Incident
from histostore.query.results import Deploy
from histostore.query.window import Window
from webui.labels import short_names
from webui.view import Period, Site, deploy_url, part

Figure = dict[str, Any]
Trace = dict[str, Any]

PALETTE_SIZE = 10
_DEPLOY_LABEL_LENGTH = 120
_NAME_LENGTH = 60
# Short enough that a tooltip fits a phone.
_SERIES_NAME_LENGTH = 40
_MOST_DEPLOY_LINES = 60
_MOST_BARS_WITH_GAPS = 130


@dataclass(frozen=True)
class Unit:
    """How a quantity reads on hover, and the scales that its axis may take, largest first."""

    format: Callable[[Any], str]
    scales: tuple[tuple[float, str], ...] = ((1, ""),)


SECONDS = Unit(formats.duration, ((3600, " h"), (60, " min"), (1, " s"), (1e-3, " ms")))
PERCENTILES = Unit(formats.percentile, SECONDS.scales)
BYTES = Unit(formats.size, ((1e9, " GB"), (1e6, " MB"), (1e3, " kB"), (1, " B")))
COUNT = Unit(formats.count)
CORES = Unit("{:.2f} cores".format)


@dataclass(frozen=True)
class Series:
    """Values by the start of their step, in epoch seconds. A missing step is a gap."""

    name: str
    colour: str
    values: dict[int, Any]


def series_colour(place: int) -> str:
    return f"var(--series-{place % PALETTE_SIZE})"


def palette_places(names: Iterable[str]) -> list[str]:
    """Give each name a place in the palette that does not depend on its rank; "" is a free one."""
    places = [""] * PALETTE_SIZE
    for name in sorted(names):
        place = zlib.crc32(name.encode()) % PALETTE_SIZE
        while places[place]:
            place = (place + 1) % PALETTE_SIZE
        places[place] = name
    return places


def series_of(name: str, colour: str, steps: Iterable[Any], figure: str) -> Series:
    return Series(name, colour, {int(step.at.timestamp()): getattr(step, figure) for step in steps})


def literal(text: str, length: int = _NAME_LENGTH) -> str:
    """Shorten a user's text, and keep Plotly from reading tags or %{fields} in it."""
    shown = printable(text)
    if len(shown) > length:
        # The middle goes, since dotted names differ at their ends.
        shown = f"{shown[: length // 3]}…{shown[-(length - length // 3 - 1) :]}"
    return _escaped(shown)


def _escaped(text: str) -> str:
    return html.escape(text, quote=False).replace("%", "&#37;")


def base_layout() -> dict[str, Any]:
    axis = {"gridcolor": "var(--grid)", "linecolor": "var(--border)", "automargin": True}
    return {
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"color": "var(--muted)", "size": 11},
        "margin": {"l": 62, "r": 14, "t": 24, "b": 38},
        "showlegend": False,
        "hoverlabel": {
            "bgcolor": "var(--card)",
            "bordercolor": "var(--border)",
            "font": {"color": "var(--text)", "size": 12},
            "namelength": -1,
        },
        "xaxis": {**axis, "showgrid": False, "showline": True, "zeroline": False},
        "yaxis": {
            **axis,
            "fixedrange": True,
            "rangemode": "tozero",
            "zerolinecolor": "var(--border)",
            "ticklabelstandoff": 6,
            "nticks": 6,
        },
    }


@dataclass(frozen=True)
class TimeAxis:
    """The window, deploys and incidents that a page's time charts share."""

    window: Window
    deploys: Sequence[Deploy]
    incidents: Sequence[Incident] = ()

    @classmethod
    def of(
        cls, site: Site, period: Period, job_class: str | None = None, queue: str | None = None
    ) -> "TimeAxis":
        """Take the period's deploys, and the incidents of this class and queue."""
        incidents = [
            each
            for each in part(
                "Incidents", lambda: site.metrics.incidents(**period.query).incidents, ()
            )
            if job_class in (None, *each.job_classes) and queue in (None, *each.queues)
        ]
        return cls(period.window, site.metrics.deploys(**period.query).deploys, incidents)

    def lines(self, series: Sequence[Series], unit: Unit) -> Figure | None:
        return self._plot(series, unit, _line_style)

    def totals(self, series: Sequence[Series], unit: Unit) -> Figure | None:
        """Draw sums as lines. The step in progress is left out while it would look like a fall."""
        last, step = self.window.steps[-1], self.window.step_seconds
        since = self.window.kept_since or 0  # before it, a zero says nothing

        def so_far(values: dict[int, Any]) -> dict[int, Any]:
            is_low = (values.get(last) or 0) < (values.get(last - step) or 0)
            known = {at: value for at, value in values.items() if value or at >= since}
            return {**known, last: None} if is_low and last + step > self.window.now else known

        return self.lines([replace(each, values=so_far(each.values)) for each in series], unit)

    def bars(self, series: Sequence[Series], unit: Unit) -> Figure | None:
        return self._plot(series, unit, _bar_style)

    def _plot(
        self, series: Sequence[Series], unit: Unit, style: Callable[[Series, list[Any]], Trace]
    ) -> Figure | None:
        """Return None if nothing was measured: an empty chart would read as zero."""
        steps = list(self.window.steps)
        columns = [[each.values.get(at) for at in steps] for each in series]
        sizes = [abs(value) for values in columns for value in values if value is not None]
        if not sizes:
            return None
        largest = max(sizes)
        scale, suffix = next((s for s in unit.scales if largest >= 2 * s[0]), unit.scales[-1])
        names = short_names((each.name for each in series), _SERIES_NAME_LENGTH)
        traces = [
            {
                **style(each, values),
                "name": _escaped(names[each.name]),
                "x": steps,
                "y": [None if value is None else float(f"{value / scale:.6g}") for value in values],
                "hovertext": [
                    "" if value is None else literal(unit.format(value)) for value in values
                ],
                "hovertemplate": "%{hovertext}",
            }
            for each, values in zip(series, columns, strict=True)
            if any(value is not None for value in values)
        ]
        if (
            len(steps) == 1 and style is _bar_style
        ):  # Plotly takes a bar's width from its neighbours
            traces = [trace | {"width": self.window.step_seconds * 850} for trace in traces]
        figure = self.figure(traces)
        figure["layout"].update(hovermode="x unified", barmode="relative")
        figure["layout"]["bargap"] = 0.15 if len(steps) <= _MOST_BARS_WITH_GAPS else 0
        figure["layout"]["yaxis"].update(ticksuffix=suffix, tickformat=",~r")
        if unit is COUNT and largest < 5:
            figure["layout"]["yaxis"].update(dtick=1 if len(traces) < 3 else 2)
        return figure

    def figure(self, traces: list[Trace]) -> Figure:
        """Put traces whose x is epoch seconds on this axis, under the deploy lines."""
        window = self.window
        layout = base_layout()
        layout["meta"] = {"end": window.end}
        layout["xaxis"].update(
            type="date",
            range=[window.start, window.steps[-1] + window.step_seconds],
            tickangle=0,
            nticks=7,
            # The year would run into the name of the zone.
            tickformatstops=[
                {"dtickrange": [86_400_000, None], "value": "%b %-d"},
                {"dtickrange": [60_000, 86_399_999], "value": "%H:%M\n%b %-d"},
            ],
            spikecolor="var(--neutral)",
            spikethickness=-2,
            spikedash="solid",
        )
        layout["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False}
        layout["yaxis2"]["fixedrange"] = True
        groups = self._deploy_groups()
        layout["shapes"] = [_deploy_line(group[-1], len(groups)) for group in groups]
        layout["shapes"] += _shades(self.incidents, window)
        layout["annotations"] = [_deploy_label(group[-1]) for group in groups]
        # Drawn in the middle of its step, a value is on the proper side of a deploy line.
        centred = {"xperiod": window.step_seconds * 1000, "xperiodalignment": "middle"}
        traces = [trace | centred for trace in traces]
        hover_targets = [_deploy_hover_targets(groups)] if groups else []
        return {"data": traces + hover_targets, "layout": layout}

    def _deploy_groups(self) -> list[list[Deploy]]:
        """Where their lines would hide the chart, neighbours share the line of the latest."""
        if len(self.deploys) <= _MOST_DEPLOY_LINES:
            return [[deploy] for deploy in self.deploys]
        seconds = (self.window.stop - self.window.start) / _MOST_DEPLOY_LINES
        groups = groupby(self.deploys, lambda deploy: deploy.at.timestamp() // seconds)
        return [list(group) for _, group in groups]


def _bar_style(series: Series, values: list[Any]) -> Trace:
    return {"type": "bar", "marker": {"color": series.colour, "line": {"width": 0}}}


def _line_style(series: Series, values: list[Any]) -> Trace:
    line = {"color": series.colour, "width": 1.8}
    # A value between two gaps has no line to be seen by, so it gets a dot.
    alone = [
        value is not None and before is None and after is None
        for before, value, after in zip([None, *values], values, [*values[1:], None], strict=False)
    ]
    if not any(alone):
        return {"type": "scatter", "mode": "lines", "line": line}
    marker = {"size": [5 * each for each in alone], "opacity": 1, "line": {"width": 0}}
    return {"type": "scatter", "mode": "lines+markers", "line": line, "marker": marker}


def _shades(incidents: Sequence[Incident], window: Window) -> list[dict[str, Any]]:
    """Incidents that overlap share one shade, or a storm would hide the chart."""
    spans: list[list[float]] = []
    for each in sorted(incidents, key=lambda each: each.began_at):
        start = max(each.began_at.timestamp(), window.start)
        end = min(each.ended_at.timestamp() if each.ended_at else window.end, window.stop)
        if start == window.start and end >= min(window.end, window.stop):
            continue  # a shade over the whole chart would only hide the others
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        elif start < end:
            spans.append([start, end])
    style = {"type": "rect", "layer": "below", "fillcolor": "var(--bad-soft)", "line": {"width": 0}}
    return [
        {**style, "x0": start, "x1": end, "yref": "paper", "y0": 0, "y1": 1} for start, end in spans
    ]


def _deploy_line(deploy: Deploy, line_count: int) -> dict[str, Any]:
    at = deploy.at.timestamp()
    line = {"color": "var(--deploy)", "width": 1.5 if line_count < 20 else 0.4, "dash": "4px,3px"}
    return {"type": "line", "x0": at, "x1": at, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def _deploy_label(deploy: Deploy) -> dict[str, Any]:
    text = literal(deploy.label, _DEPLOY_LABEL_LENGTH)
    # Plotly escapes a link again, spoiling any reserved character. A prefix finds the deploy too.
    prefix = re.split(r"[^\w .-]", deploy.label)[0].strip()
    url = deploy_url(replace(deploy, label=prefix))
    return {
        "text": f'<a href="{html.escape(url)}" target="_self">{text}</a>',
        "hovertext": text,
        "borderpad": 0,
        "x": deploy.at.timestamp(),
        "yref": "paper",
        "y": 1,
        "yanchor": "bottom",
        "showarrow": False,
        "font": {"color": "var(--deploy)", "size": 11},
    }


def _deploy_hover_targets(groups: Sequence[Sequence[Deploy]]) -> Trace:
    """Shapes take no hover or click, so unseen points do. The browser repeats them up each line."""
    return {
        "type": "scatter",
        "mode": "markers",
        "name": "Deploy",
        "meta": "deploys",
        "yaxis": "y2",
        "x": [group[-1].at.timestamp() for group in groups],
        "hovertext": [
            literal(latest.label, _DEPLOY_LABEL_LENGTH)
            + f", and {len(earlier):,} just before it" * bool(earlier)
            for *earlier, latest in groups
        ],
        "customdata": [deploy_url(group[-1]) for group in groups],
        "hovertemplate": "Deploy: %{hovertext}<extra></extra>",
        "marker": {"color": "var(--deploy)", "opacity": 0, "size": 10},
    }
