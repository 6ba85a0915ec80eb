"""What all charts share: colours, units, escaping and the look.

Instants are epoch seconds and colours are CSS variables; static/charts.js turns both into what
the reader's zone and theme call for.
"""

import html
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from histostore.query import formats

Figure = dict[str, Any]
Trace = dict[str, Any]

PALETTE_SIZE = 10


class Unit(NamedTuple):
    """How a quantity reads on hover, and the scales that its axis may take, largest first."""

    format: Callable[[Any], str]
    scales: tuple[tuple[float, str], ...] = ((1, ""),)


SECONDS = Unit(formats.duration, ((3600, " h"), (60, " min"), (1, " s"), (1e-3, " ms")))
PERCENTILES = Unit(formats.percentile, SECONDS.scales)
BYTES = Unit(formats.size, ((1e9, " GB"), (1e6, " MB"), (1e3, " kB"), (1, " B")))
COUNT = Unit(formats.count)


class Dataset(NamedTuple):
    """One line, or one colour of bars: values by the start of their step. A missing step is a gap.

    `colour` is a place in the palette, or the name of another colour of the theme.
    """

    name: str
    colour: int | str
    values: dict[int, Any]


def dataset(name: str, colour: int | str, steps: Iterable[Any], figure: str) -> Dataset:
    return Dataset(name, colour, {int(s.at.timestamp()): getattr(s, figure) for s in steps})


def palette_places(names: Iterable[str]) -> dict[str, int]:
    """Give each name a place in the palette that does not depend on its rank."""
    places: dict[str, int] = {}
    for name in sorted(names):
        place = zlib.crc32(name.encode()) % PALETTE_SIZE
        while place in places.values():
            place = (place + 1) % PALETTE_SIZE
        places[name] = place
    return places


def css_colour(colour: int | str) -> str:
    return f"var(--{colour})" if isinstance(colour, str) else f"var(--series-{colour})"


def literal(text: str) -> str:
    """Keep Plotly from reading tags or %{fields} in a text."""
    return html.escape(text, quote=False).replace("%", "&#37;")


def figure_of(traces: list[Trace], xaxis: dict[str, Any], yaxis: dict[str, Any]) -> Figure:
    axis = {"gridcolor": "var(--grid)", "linecolor": "var(--border)", "automargin": True}
    layout = {
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"color": "var(--muted)", "size": 11},
        "margin": {"l": 62, "r": 14, "t": 24, "b": 38},
        "showlegend": False,
        "hovermode": "x unified",
        "hoverlabel": {
            "bgcolor": "var(--card)",
            "bordercolor": "var(--border)",
            "font": {"color": "var(--text)", "size": 12},
            "namelength": -1,
        },
        "xaxis": {**axis, "showgrid": False, "showline": True, "zeroline": False, **xaxis},
        "yaxis": {
            **axis,
            "fixedrange": True,
            "rangemode": "tozero",
            "zerolinecolor": "var(--border)",
            "ticklabelstandoff": 6,
            "nticks": 6,
            **yaxis,
        },
    }
    return {"data": traces, "layout": layout}
