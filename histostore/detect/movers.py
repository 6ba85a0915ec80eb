"""Which classes got slower or failed more, from one period to the next or within one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from histostore.detect import numbers
from histostore.query import formats
from histostore.query.results import Document, Summary

Classes = Mapping[str, Summary]
Figure = Literal["mean_seconds", "failure_rate"]

_STANDARD_ERRORS = 4
_LEAST_RATIO = {"mean_seconds": numbers.DEPLOY_FACTOR, "failure_rate": 1.5}
# The last part of a period is short, so it has to move further.
_LEAST_LATE_RATIO = 1.5
_LEAST_WEIGHT = 0.005
_NO_RUNS = Summary()


@dataclass(frozen=True, kw_only=True)
class Mover(Document):
    """`latest` is set where the period's last seventh is worse still than `after`."""

    job_class: str
    figure: Figure
    before: float
    after: float
    latest: float | None
    weight: float
    text: str


class Parts(NamedTuple):
    """The two periods, the last seventh of the later, and the part that is compared with that."""

    before: Classes
    after: Classes
    like_last: Classes
    last: Classes


def find_movers(parts: Parts) -> tuple[Mover, ...]:
    """Those that got worse come first, each kind by weight."""
    both = parts.before.values(), parts.after.values()
    busy_seconds = max(sum(each.busy_seconds for each in side) for side in both) or 1
    # Where errors are very rare, a handful would outweigh everything else.
    errors = max(sum(_unexpected(each) + each.executions / 100 for each in side) for side in both)
    wholes: dict[Figure, float] = {"mean_seconds": busy_seconds, "failure_rate": errors}
    found = (_mover(name, *each, parts) for name in parts.after for each in wholes.items())
    movers = filter(None, found)
    return tuple(sorted(movers, key=lambda m: (m.weight < 0, -abs(m.weight), m.job_class)))


def _mover(name: str, figure: Figure, whole: float, parts: Parts) -> Mover | None:
    """Its weight is the share of the `whole`, all work or all errors, that it adds in a period."""
    before, after, like_last, last = (each.get(name, _NO_RUNS) for each in parts)
    base = before if before.executions else like_last
    old, new, latest = (_value(each, figure) for each in (base, after, last))
    # The same hours of the earlier period rule out a class that is always slow on Sundays.
    if not all(_move(own, last, figure, _LEAST_LATE_RATIO) > 0 for own in (base, like_last)):
        latest = None
    if not before.executions:
        new, latest = latest, None
    elif not (new and latest and latest > _LEAST_RATIO[figure] * new):
        is_moved = _move(before, after, figure, _LEAST_RATIO[figure])
        new, latest = new if is_moved else None, None
    if old is None or new is None:
        return None
    change, is_time = (latest or new) - old, figure == "mean_seconds"
    added = change * _runs(after, figure)
    weight = max(-1.0, min(added / whole, 1.0))
    # A rare job matters to its owner, however small it is beside the others.
    if abs(weight) < _LEAST_WEIGHT and change < (1 if is_time else 0.05):
        return None
    show = formats.duration if is_time else formats.share
    text = f"{'mean' if is_time else 'errors'} {show(old)} → {show(new)}"
    if latest is not None:
        text += f", lately {show(latest)}"
    elif not before.executions:
        text += " within this period"
    else:
        amount = formats.span(abs(added)) if is_time else f"{abs(added):,.0f}"
        text += f" ({amount} {'more' if added > 0 else 'less'} in all)"
    figures = {"before": old, "after": new, "weight": weight}
    return Mover(job_class=name, figure=figure, latest=latest, text=text, **figures)


def _unexpected(summary: Summary) -> int:
    expected = summary.expected_failures + summary.expected_retries
    return summary.failures + summary.retries - expected


def _runs(summary: Summary, figure: Figure) -> int:
    return summary.successes + (_unexpected(summary) if figure == "failure_rate" else 0)


def _value(summary: Summary, figure: Figure) -> float | None:
    amount = _unexpected(summary) if figure == "failure_rate" else summary.total_seconds
    return amount / runs if (runs := _runs(summary, figure)) else None


def _move(before: Summary, after: Summary, figure: Figure, ratio: float) -> int:
    """Return 1 for a clear rise by at least this ratio, -1 for such a fall, and otherwise 0."""
    old, new = _value(before, figure), _value(after, figure)
    if old is None or new is None or max(old, new) <= ratio * min(old, new):
        return 0
    (low, lower), (high, higher) = sorted([(old, before), (new, after)], key=lambda pair: pair[0])
    few, many = _runs(lower, figure), _runs(higher, figure)
    noise = _STANDARD_ERRORS * math.sqrt(1 / few + 1 / many)
    if figure == "failure_rate":
        pooled = (low * few + high * many) / (few + many)
        is_gross = high - low >= 0.4 and low < 0.05  # as when a nightly job fails three times
        is_clear = is_gross or high - low > noise * math.sqrt(pooled * (1 - pooled))
    else:
        if many > 1:  # One hung run is no trend.
            high = (higher.total_seconds - (higher.max_seconds or 0)) / (many - 1)
        tail = (before.p95_seconds or 1e-6) / (before.p50_seconds or 1e-6)
        spread = max(math.log(tail) / 1.645, numbers.UNKNOWN_MOVEMENT)  # of the logarithms
        is_clear = high > low * max(math.exp(noise * spread), 1.15)
    return (1 if new > old else -1) * is_clear
