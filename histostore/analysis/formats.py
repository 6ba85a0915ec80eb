"""Figures as people read them, the same on pages, in the terminal and in sentences."""

from __future__ import annotations

from histostore.buckets import UPPER_EDGES_SECONDS

NOT_MEASURED = "Not enough data"

_TIME_UNITS = (("h", 3600.0), ("min", 60.0), ("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))
_SIZE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1.0))


def _digits(amount: float) -> str:
    return f"{amount:,.0f}" if abs(amount) >= 100 else f"{amount:.3g}"


def _scaled(value: float, units: tuple[tuple[str, float], ...]) -> str:
    # Rounding comes before the choice of unit, so that 999.9 ms reads "1 s".
    rounded = abs(float(f"{value:.3g}"))
    unit, scale = next((each for each in units if rounded >= each[1]), units[-1])
    return f"{_digits(value / scale)} {unit}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOT_MEASURED
    return _scaled(seconds, _TIME_UNITS) if seconds else "0 s"


def percentile(seconds: float | None) -> str:
    """Format a percentile, about which the first bucket tells only that it is small."""
    if seconds is not None and seconds < UPPER_EDGES_SECONDS[0]:
        return BUCKET_LABELS[0]
    return duration(seconds)


def size(size_bytes: float | None) -> str:
    return NOT_MEASURED if size_bytes is None else _scaled(size_bytes, _SIZE_UNITS)


def count(number: int) -> str:
    return f"{number:,}"


def share(fraction: float | None) -> str:
    if fraction is None:
        return NOT_MEASURED
    return "< 0.01%" if 0 < fraction < 1e-4 else f"{_digits(fraction * 100)}%"


def _edge(seconds: float) -> str:
    # Edges stay in seconds, because few of them are whole minutes.
    return _scaled(seconds, _TIME_UNITS[2:])


BUCKET_LABELS = (
    *(f"< {_edge(edge)}" for edge in UPPER_EDGES_SECONDS),
    f"≥ {_edge(UPPER_EDGES_SECONDS[-1])}",
)
