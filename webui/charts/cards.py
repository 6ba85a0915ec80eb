"""A figure with its title and key, and the charts of summaries that several pages show."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

from histostore.query.results import Step
from webui.charts.figures import COUNT, SECONDS, Figure, TimeAxis, series_colour, series_of


@dataclass(frozen=True)
class Chart:
    id: str
    title: str
    caption: str
    figure: Figure | None
    when_empty: str = "Not enough data"

    @property
    def key(self) -> list[tuple[str, str]]:
        """Each series' name and colour. It is HTML, since Plotly's legend crowds a phone."""
        traces = self.figure["data"] if self.figure else []
        return [
            (html.unescape(trace["name"]), trace.get("line", trace.get("marker"))["color"])
            for trace in traces
            if trace.get("name", self.title) != self.title and trace.get("meta") != "deploys"
        ]


def runs_chart(axis: TimeAxis, steps: Sequence[Step], step: str) -> Chart:
    # Failures are at the bottom, where a few of them can be compared along the axis.
    series = [
        series_of("Failures", "var(--bad)", steps, "failures"),
        series_of("Retries", series_colour(1), steps, "retries"),
        series_of("Successes", series_colour(0), steps, "successes"),
    ]
    if any(each.skipped for each in steps):
        series.append(series_of("Skipped", "var(--neutral)", steps, "skipped"))
    return Chart("runs", "Runs and failures", f"per {step}", axis.bars(series, COUNT), "No runs")


def wait_chart(axis: TimeAxis, steps: Sequence[Step]) -> Chart:
    series = [series_of("Queue wait", series_colour(2), steps, "mean_wait_seconds")]
    return Chart("wait", "Queue wait", "mean time before a run starts", axis.lines(series, SECONDS))
