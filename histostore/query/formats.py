"""Figures as people read them, the same on pages, in the terminal and in sentences."""

from collections.abc import Sequence, Sized
from datetime import datetime
from typing import Any

from histostore.buckets import FINE_EDGES_SECONDS, UPPER_EDGES_SECONDS

NOT_MEASURED = "Not enough data"

_TIME_UNITS = (("h", 3600.0), ("min", 60.0), ("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))
_SIZE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1.0))


class CoarseEstimate(float):
    """A percentile of runs that older workers recorded, known only to be under 20 ms."""


def _digits(amount: float) -> str:
    return f"{amount:,.0f}" if abs(amount) >= 100 else f"{amount:.3g}"


def _scaled(value: float, units: tuple[tuple[str, float], ...]) -> str:
    # A larger unit is taken once the amount rounds to 1 in it: 999.9 ms reads "1 s".
    size = abs(value)
    for unit, scale in units:  # noqa: B007
        if size / scale >= 0.9995:
            break
    return f"{_digits(value / scale)} {unit}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOT_MEASURED
    return _scaled(seconds, _TIME_UNITS) if seconds else "0 s"


def period(seconds: float) -> str:
    """Write a duration exactly, as people type it. Up to three days, that is in hours."""
    units = [("d", 86_400)] * (seconds > 3 * 86_400) + [("h", 3600), ("m", 60)]
    unit, length = next((each for each in units if seconds % each[1] == 0), ("s", 1))
    return f"{seconds / length:.10g}{unit}"


def span(seconds: float) -> str:
    """Format a length of time that needs no precision."""
    if seconds >= 2 * 86_400:
        return f"{seconds / 86_400:.0f} days"
    if seconds < 1:
        return duration(seconds)
    unit = 1800 if seconds >= 7200 else 60 if seconds >= 60 else 1
    rounded = round(seconds / unit) * unit
    return f"{rounded // 60} min" if 60 <= rounded < 7200 else duration(rounded)


def percentile(seconds: float | None) -> str:
    return BUCKET_LABELS[0] if isinstance(seconds, CoarseEstimate) else duration(seconds)


def size(size_bytes: float | None) -> str:
    return NOT_MEASURED if size_bytes is None else _scaled(size_bytes, _SIZE_UNITS)


def error_type(name: str | None) -> str:
    return name or "No exception recorded"


def location(frame: Any) -> str:
    """Format anything that has a file, a line and a function."""
    return f"{frame.file}{f':{frame.line}' if frame.line else ''} in {frame.function}"


def count(number: int) -> str:
    return f"{number:,}"


def counted(number: int, singular: str, many: str | None = None) -> str:
    return f"{number:,} {singular if number == 1 else many or singular + 's'}"


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def moment(at: datetime) -> str:
    return f"{at:%b %d, %H:%M} UTC"


def between(start: datetime, end: datetime) -> str:
    return span(max((end - start).total_seconds(), 1))


def share(fraction: float | None) -> str:
    if fraction is None:
        return NOT_MEASURED
    if 0.9995 <= fraction < 1:
        return f"{fraction:.2%}" if fraction < 0.99995 else "> 99.99%"
    return "< 0.01%" if 0 < fraction < 1e-4 else f"{_digits(fraction * 100)}%"


def _labels(edges_seconds: tuple[float, ...]) -> tuple[str, ...]:
    # The first 25 edges stay in seconds, because few of them are whole minutes.
    edges = [
        _scaled(edge, _TIME_UNITS[2:] if edge in UPPER_EDGES_SECONDS else _TIME_UNITS)
        for edge in edges_seconds
    ]
    return (*(f"< {edge}" for edge in edges), f"≥ {edges[-1]}")


BUCKET_LABELS = _labels(UPPER_EDGES_SECONDS)
FINE_BUCKET_LABELS = _labels(FINE_EDGES_SECONDS)


def bucket_labels(histogram: Sized) -> tuple[str, ...]:
    """Return the labels of the 26 buckets or of the fine ones, whichever the histogram has."""
    return BUCKET_LABELS if len(histogram) == len(BUCKET_LABELS) else FINE_BUCKET_LABELS
