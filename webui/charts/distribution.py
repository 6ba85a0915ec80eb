"""Charts of the run-time buckets: the 58 fine ones, or the 26 if older workers recorded runs."""

from collections.abc import Sequence

from histostore.query.formats import bucket_labels
from histostore.query.results import JobReport
from webui.charts.figures import Figure, Trace, figure_of, literal
from webui.charts.time_axis import TimeAxis

_FEWEST_BUCKETS_SHOWN = 6


def _buckets_in_use(*histograms: Sequence[int]) -> dict[int, str]:
    """Return the labels from just before the fastest run to just past the slowest, by bucket."""
    labels = bucket_labels(histograms[0])
    used = [bucket for bucket, runs in enumerate(zip(*histograms, strict=True)) if any(runs)]
    margin = max(1, (_FEWEST_BUCKETS_SHOWN - (max(used) - min(used))) // 2)
    shown = range(max(min(used) - margin, 0), min(max(used) + margin + 1, len(labels)))
    return {bucket: literal(labels[bucket]) for bucket in shown}


def _bars(name: str, colour: str, histogram: Sequence[int], buckets: dict[int, str]) -> Trace:
    total = max(sum(histogram), 1)
    return {
        "type": "bar",
        "name": name,
        "x": list(buckets.values()),
        "y": [histogram[bucket] for bucket in buckets],
        "customdata": [[histogram[bucket], histogram[bucket] / total] for bucket in buckets],
        "hovertemplate": "%{customdata[0]:,} runs (%{customdata[1]:.1%})",
        "marker": {"color": colour},
    }


def _bar_figure(traces: list[Trace], **yaxis: object) -> Figure:
    xaxis = {"type": "category", "fixedrange": True, "showspikes": False}
    figure = figure_of(traces, xaxis | {"autotickangles": [0, -45, -90]}, yaxis)
    figure["layout"].update(barmode="overlay", bargap=0.12, barcornerradius=3)
    return figure


def histogram(job: JobReport) -> Figure | None:
    if not job.successes:
        return None
    counts = job.fine_histogram or job.histogram
    bars = _bars("", "var(--series-0)", counts, _buckets_in_use(counts))
    bars["hovertemplate"] += "<extra></extra>"
    return _bar_figure([bars], tickformat=",d", dtick=1 if max(counts) < 5 else None)


def overlaid(before: Sequence[int], after: Sequence[int]) -> Figure | None:
    """Draw each side as shares of its own runs, so that a change in traffic does not show."""
    if not any(before) and not any(after):
        return None
    buckets = _buckets_in_use(before, after)
    traces = [
        _bars("Before", "var(--neutral)", before, buckets),
        _bars("After", "var(--series-0)", after, buckets) | {"width": 0.44},
    ]
    for trace in traces:
        trace["y"] = [share for _, share in trace["customdata"]]
    return _bar_figure(traces, tickformat=".0%")


def bubbles(job: JobReport, axis: TimeAxis) -> Figure | None:
    if not job.successes:
        return None
    is_fine = all(step.fine_histogram for step in job.series)
    histograms = [(is_fine and step.fine_histogram) or step.histogram for step in job.series]
    buckets = _buckets_in_use(*histograms)
    points = [
        (at, label, counts[bucket])
        for step, counts in zip(job.series, histograms, strict=True)
        for at in [int(step.at.timestamp())]
        for bucket, label in buckets.items()
        if counts[bucket]
    ]
    instants, labels, counts = (list(values) for values in zip(*points, strict=True))
    widest_pixels = max(9, min(22, 1400 // len(axis.window.steps)))
    marker = {
        "color": "var(--series-0)",
        "opacity": 0.6,
        "line": {"width": 0},
        "size": counts,
        "sizemode": "area",
        "sizeref": 2 * max(counts) / widest_pixels**2,
        "sizemin": 1,
    }
    trace = {"type": "scatter", "mode": "markers", "x": instants, "y": labels, "marker": marker}
    trace["hovertemplate"] = "%{x}<br>%{y}: %{marker.size:,} runs<extra></extra>"
    rows = {"type": "category", "categoryorder": "array", "categoryarray": [*buckets.values()]}
    figure = axis.figure(
        [trace], **rows, range=[-0.7, len(buckets) - 0.3], nticks=0, zeroline=False
    )
    figure["layout"]["hovermode"] = "closest"
    return figure
