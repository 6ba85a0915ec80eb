"""Which classes got slower or failed more, from one period to the next or within one."""

import math
from collections.abc import Iterator, Mapping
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
    weighed = _weighed([move for name in parts.after for move in _moves(name, parts)], parts)
    return tuple(sorted(weighed, key=lambda m: (m.weight < 0, -abs(m.weight), m.job_class)))


class _Move(NamedTuple):
    job_class: str
    figure: Figure
    before: float
    after: float
    latest: float | None
    is_within: bool


def _moves(name: str, parts: Parts) -> Iterator[_Move]:
    before, after, like_last, last = (each.get(name, Summary()) for each in parts)
    for figure in ("mean_seconds", "failure_rate"):
        base = before if before.executions else like_last
        old, new, latest = (_value(each, figure) for each in (base, after, last))
        if old is None or new is None:
            continue
        # The same hours of the earlier period rule out a class that is always slow on Sundays.
        is_late = all(_move(own, last, figure, _LEAST_LATE_RATIO) > 0 for own in (base, like_last))
        if base is like_last:
            if is_late and latest is not None:
                yield _Move(name, figure, old, latest, None, is_within=True)
        elif is_late and latest is not None and latest > _LEAST_RATIO[figure] * new:
            yield _Move(name, figure, old, new, latest, is_within=False)
        elif _move(before, after, figure, _LEAST_RATIO[figure]):
            yield _Move(name, figure, old, new, None, is_within=False)


def unexpected(summary: Summary) -> int:
    expected = summary.expected_failures + summary.expected_retries
    return summary.failures + summary.retries - expected


def _runs(summary: Summary, figure: Figure) -> int:
    return summary.successes + (unexpected(summary) if figure == "failure_rate" else 0)


def _value(summary: Summary, figure: Figure) -> float | None:
    amount = unexpected(summary) if figure == "failure_rate" else summary.total_seconds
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


def _weighed(moves: list[_Move], parts: Parts) -> Iterator[Mover]:
    """A weight is the share of all work, or of all errors, that a change adds over a period."""
    both = parts.before.values(), parts.after.values()
    busy_seconds = max(sum(each.busy_seconds for each in side) for side in both) or 1
    # Where errors are very rare, a handful would outweigh everything else.
    errors = max(sum(unexpected(each) + each.executions / 100 for each in side) for side in both)
    wholes = {"mean_seconds": busy_seconds, "failure_rate": errors}
    for name, figure, before, after, latest, is_within in moves:
        change = (latest or after) - before
        added = change * _runs(parts.after[name], figure)
        weight = max(-1.0, min(added / wholes[figure], 1.0))
        # A rare job matters to its owner, however small it is beside the others.
        if abs(weight) < _LEAST_WEIGHT and change < (1 if figure == "mean_seconds" else 0.05):
            continue
        show = formats.duration if figure == "mean_seconds" else formats.share
        text = f"{'mean' if figure == 'mean_seconds' else 'errors'} {show(before)} → {show(after)}"
        if latest is not None:
            text += f", lately {show(latest)}"
        elif is_within:
            text += " within this period"
        else:
            amount = formats.span(abs(added)) if show is formats.duration else f"{abs(added):,.0f}"
            text += f" ({amount} {'more' if added > 0 else 'less'} in all)"
        figures = {"before": before, "after": after, "weight": weight}
        yield Mover(job_class=name, figure=figure, latest=latest, text=text, **figures)
