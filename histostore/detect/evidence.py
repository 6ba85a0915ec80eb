"""How far each class's figures moved at a deploy, in units of their own usual movement.

Everything works on matrices of classes by steps, and on logarithms, so 0.1 is about 10%.
`docs/deploys.rst` gives the reasoning and the measured rates.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from histostore.detect.steps import Figure, Flags, Floats

SMALLEST_FACTOR = 1.2
SMALLEST_FAILURE_ODDS_FACTOR = 1.5
SMALLEST_FAILURE_RATE_GAP = 0.005

# The chance of a false alarm that all classes share, for each figure.
_FALSE_ALARM_BUDGET = 0.005
_FEWEST_CLASSES_IN_A_FLEET = 5
# By how many standard deviations a change must exceed the smallest that matters. These were set
# on simulated traffic, where the tails are longer than a normal curve's, most of all in few runs.
_MARGIN_AGAINST_FLEET, _MARGIN_ALONE, _MARGIN_OF_FLEET = 1.85, 3.0, 1.68
_FEW_RUNS = 55
_ROLL_OUT_SECONDS = 120

_BLOCK_SECONDS = 600
# What is assumed of a class with no history, and the least that is assumed of any.
_ASSUMED_MOVEMENT, _LEAST_MOVEMENT = 0.15, 0.03
_LEAST_FAILURE_MOVEMENT = 0.15
# In pairs of stretches: how much that assumption counts, and how much the other classes do.
_ASSUMPTION_WEIGHT, _OTHERS_WEIGHT = 3, 8
# Even with countless runs a step strays this far, so no burst outweighs the other steps.
_STEP_MOVEMENT = 0.1
# How much classes differ in how far they follow the fleet.
_FOLLOWING_DEVIATION = 0.25
_STEEPEST_DRIFT_PER_SECOND = 0.008 / 60


class Layout(NamedTuple):
    """Where a deploy lies among the steps. All before `before.stop` is history."""

    step_seconds: int
    before: slice
    after: slice
    # `before` and some more, for a class's level apart from the fleet, which drifts little.
    baseline: slice


@dataclass(frozen=True)
class Evidence:
    """For each class: the change, and whether it is beyond doubt, and nearly so."""

    change: Floats
    certain: Flags
    likely: Flags


class _Estimate(NamedTuple):
    value: Floats
    variance: Floats

    def __sub__(self, other: _Estimate) -> _Estimate:
        return _Estimate(self.value - other.value, self.variance + other.variance)


def score_needed(classes: int) -> float:
    """Each class is another chance of a false alarm (Bonferroni)."""
    return max(-NormalDist().inv_cdf(_FALSE_ALARM_BUDGET / max(classes, 1)), 3.0)


def time_evidence(
    figure: Figure, runs: Floats, layout: Layout, needed: float, caution: float = 1.0
) -> Evidence:
    """A change counts if it stands out alone, or against the other classes, or along with them.

    Classes share swings, as when the database is busy. Taking the fleet's movement out of each
    class's leaves a finer yardstick, and the fleet's own is then judged once, not for each class.
    """
    before = _level(figure, layout.before).value
    change = _level(figure, layout.after).value - before
    sign = np.sign(change)
    smallest = math.log(SMALLEST_FACTOR)
    widening = caution * (1 + _FEW_RUNS / np.maximum(runs[:, layout.after].sum(axis=1), 1))

    def stands_out(moved: Floats, variance: Floats, margin: float) -> Flags:
        deviation = np.sqrt(variance)
        least = np.maximum(smallest + margin * widening * deviation, caution * needed * deviation)
        return np.asarray(sign * moved >= least)

    if fleet := _fleet(figure, layout):
        # A roll-out of some minutes keeps every class a little cold for longer.
        skipped = min(_ROLL_OUT_SECONDS // layout.step_seconds, _length(layout.after) // 3)
        later = layout._replace(after=slice(layout.after.start + skipped, layout.after.stop))
        shared = _change(fleet, later, layout.before)
        own = _change(_without(fleet, figure, layout), layout, layout.baseline, evens_out=True)
        # The span before may have been the bottom of a swing.
        longer = _level(fleet, later.after) - _level(fleet, layout.baseline)
        fleet_moved = np.minimum(sign * shared.value, sign * longer.value)
        certain = (
            stands_out(own.value, own.variance, _MARGIN_AGAINST_FLEET)
            | stands_out(own.value + shared.value, own.variance + shared.variance, _MARGIN_ALONE)
            | (fleet_moved >= smallest + caution * _MARGIN_OF_FLEET * shared.variance**0.5)
        )
    else:
        own = _change(figure, layout, layout.before)
        certain = stands_out(own.value, own.variance, _MARGIN_AGAINST_FLEET)
    matters = abs(change) >= np.maximum(smallest, 1.5 * caution * np.sqrt(own.variance))
    lasts = _late_level(figure, layout.after, before, sign) >= abs(change) / 3
    # A large rise that lasts is never "unchanged", even if the past is too wild to be sure.
    likely = (sign * own.value >= 3 * np.sqrt(own.variance)) | (change >= math.log(1.5))
    return Evidence(change, matters & certain & lasts, matters & likely & lasts)


def passing_rise(figure: Figure, layout: Layout, first_steps: slice) -> Floats:
    """The factor by which the first steps were clearly above both spans, or 1."""
    if not _length(first_steps):
        return np.ones(len(figure.values))
    first, before, after = (_level(figure, each) for each in (first_steps, *layout[1:3]))
    rise = first - before
    is_clear = rise.value >= 3 * np.sqrt(rise.variance + _STEP_MOVEMENT**2)
    has_passed = after.value - before.value < rise.value / 2
    return np.exp(np.where(is_clear & has_passed, rise.value, 0))


def failure_evidence(failed: Floats, runs: Floats, layout: Layout, needed: float) -> Evidence:
    def rate(steps: slice) -> Floats:
        return _ratio(failed[:, steps].sum(axis=1), runs[:, steps].sum(axis=1))

    history = slice(0, layout.before.stop)
    before, after = rate(layout.before), rate(layout.after)
    sign = np.sign(after - before)
    # History pins down a low rate better than the span can, unless it was another rate then.
    runs_before = runs[:, layout.before].sum(axis=1)
    runs_in_history = runs[:, history].sum(axis=1)
    agrees = rate_score(before, runs_before, rate(history), runs_in_history) < needed
    usual = np.where(agrees, sign * np.maximum(sign * before, sign * rate(history)), before)
    usual_runs = np.where(agrees, runs_in_history, runs_before)
    runs_after = runs[:, layout.after].sum(axis=1)

    blocks = _blocks(runs > 0, layout)
    odds = _log_odds(failed[:, blocks].sum(axis=-1), runs[:, blocks].sum(axis=-1))
    movement = np.maximum(_movement(odds), _LEAST_FAILURE_MOVEMENT**2)
    change = (
        _log_odds(after * runs_after, runs_after) - _log_odds(usual * usual_runs, usual_runs)
    ).value

    def score(from_rate: Floats) -> Floats:
        by_chance = rate_score(from_rate, usual_runs, after, runs_after)
        return np.asarray(1 / np.sqrt(1 / (by_chance**2 + 1e-9) + movement / (change**2 + 1e-9)))

    # Failure rates swing with the load, so chance is counted from a little beyond the usual.
    is_certain = score(usual / (usual + (1 - usual) * SMALLEST_FACTOR**-sign)) >= needed
    gap = sign * (after - usual)
    matters = (gap >= SMALLEST_FAILURE_RATE_GAP) & (
        sign * change >= math.log(SMALLEST_FAILURE_ODDS_FACTOR)
    )
    excess = sign[:, None] * (failed - usual[:, None] * runs)[:, layout.after]
    lasts = _is_spread(excess, runs[:, layout.after], gap / 4)
    return Evidence(change, matters & lasts & is_certain, matters & (score(usual) >= 3))


def rate_score(one: Floats, one_runs: Floats, other: Floats, other_runs: Floats) -> Floats:
    """By how many standard deviations two shares of independent runs differ (the G-test)."""
    pooled = np.clip(_ratio(one * one_runs + other * other_runs, one_runs + other_runs), 0, 1)

    def likelihood(rate: Floats, runs: Floats) -> Floats:
        tiny = 1e-300
        return runs * (rate * np.log(rate + tiny) + (1 - rate) * np.log(1 - rate + tiny))

    apart = likelihood(one, one_runs) + likelihood(other, other_runs)
    gain = np.maximum(apart - likelihood(pooled, one_runs + other_runs), 0)
    return np.asarray(np.sqrt(2 * gain))


def _level(figure: Figure, steps: slice | np.ndarray, deviations: float = 1.5) -> _Estimate:
    """Average steps, clipped to near their median so that a slow minute weighs little."""
    values, variances = figure.values[:, steps], figure.variances[:, steps]
    spreads = variances + _STEP_MOVEMENT**2
    weights = 1 / spreads
    total = weights.sum(axis=-1, keepdims=True)
    order = np.argsort(values, axis=-1)
    below_half = np.take_along_axis(weights, order, -1).cumsum(axis=-1) < total / 2
    middle = np.take_along_axis(order, below_half.sum(axis=-1, keepdims=True), -1)
    median, reach = np.take_along_axis(values, middle, -1), deviations * np.sqrt(spreads)
    shares = weights / np.maximum(total, 1e-300)
    variance = (shares**2 * np.where(weights > 0, variances, 0)).sum(axis=-1)
    return _Estimate(
        (shares * np.clip(values, median - reach, median + reach)).sum(axis=-1),
        np.where(total[..., 0] > 0, variance, np.inf),
    )


def _scattered_level(figure: Figure, steps: slice) -> _Estimate:
    """A level is less certain where a third of its steps lie far from it, as when some are slow."""
    level, variances = _level(figure, steps), figure.variances[:, steps]
    ran = np.isfinite(variances)
    squares = (figure.values[:, steps] - level.value[:, None]) ** 2 / (
        variances + _STEP_MOVEMENT**2
    )
    ranked = np.sort(np.where(ran, squares, np.inf), axis=1)
    top_third = np.take_along_axis(ranked, ran.sum(axis=1, keepdims=True) * 2 // 3, 1)[:, 0]
    # By chance alone that is near 1.
    return _Estimate(level.value, level.variance * np.maximum(top_third, 1))


def _late_level(figure: Figure, after: slice, before: Floats, sign: Floats) -> Floats:
    """How far the later half of the steps with runs is from `before`, less its furthest step."""
    moved = sign[:, None] * (figure.values[:, after] - before[:, None])
    weights = 1 / (figure.variances[:, after] + _STEP_MOVEMENT**2)
    from_end = (weights > 0)[:, ::-1].cumsum(axis=1)[:, ::-1]
    weights = weights * (from_end <= np.maximum((from_end[:, :1] + 1) // 2, 3))
    furthest = np.where(weights > 0, moved, -np.inf).argmax(axis=1)
    weights[np.arange(len(weights)), furthest] *= from_end[:, 0] == 1
    return _ratio((weights * moved).sum(axis=1), weights.sum(axis=1))


def _is_spread(excess: Floats, runs: Floats, least_rate: Floats) -> Flags:
    """Say whether an excess holds in the later half, and outside any two fifths in a row."""
    steps = np.arange(runs.shape[1])
    width = round(len(steps) * 0.4)
    parts = np.array(
        [
            steps >= len(steps) // 2,
            *(
                (steps < first) | (steps >= first + width)
                for first in range(len(steps) - width + 1)
            ),
        ]
    )
    return np.asarray((excess @ parts.T >= least_rate[:, None] * (runs @ parts.T)).all(axis=1))


def _fleet(figure: Figure, layout: Layout) -> Figure | None:
    """The typical class's distance from its usual level in each step, given enough classes."""
    usual = _level(figure, slice(0, layout.before.stop))
    ran = np.isfinite(figure.variances) & np.isfinite(usual.variance)[:, None]
    if np.median(ran.sum(axis=0)[layout.before]) < _FEWEST_CLASSES_IN_A_FLEET:
        return None
    distances = (figure.values - usual.value[:, None]).T
    fleet = _level(Figure(distances, np.where(ran, figure.variances, np.inf).T), slice(None), 0.5)
    return Figure(fleet.value[None], fleet.variance[None])


def _without(fleet: Figure, figure: Figure, layout: Layout) -> Figure:
    """Take the fleet's movement out of each class, as far as the class followed it in the past."""
    history = slice(0, layout.before.stop)
    weights = 1 / (figure.variances[:, history] + (2 * _STEP_MOVEMENT) ** 2)
    moves = fleet.values[:, history]
    moves = moves - _ratio((weights * moves).sum(axis=1), weights.sum(axis=1))[:, None]
    beyond = (weights * moves * (figure.values - fleet.values)[:, history]).sum(axis=1)
    follows = 1 + beyond / ((weights * moves**2).sum(axis=1) + 1 / _FOLLOWING_DEVIATION**2)
    return Figure(figure.values - np.clip(follows, 0, 2)[:, None] * fleet.values, figure.variances)


def _change(figure: Figure, layout: Layout, baseline: slice, evens_out: bool = False) -> _Estimate:
    """The change across the deploy. Its variance is chance, usual movement and drift together.

    What a class does apart from the fleet is mostly brief, and `evens_out` over a longer span.
    """
    change = _scattered_level(figure, layout.after) - _level(figure, baseline)
    ran = np.isfinite(figure.variances)
    blocks = _blocks(ran, layout)
    levels = _level(figure, blocks)
    # A stretch whose runs share one step has no median to hold back a stray run.
    is_known = ran[:, blocks].sum(axis=-1) >= min(blocks.shape[-1], 2)
    movement = _movement(_Estimate(levels.value, np.where(is_known, levels.variance, np.inf)))
    if evens_out:
        movement /= max(_length(layout.after) * layout.step_seconds / _BLOCK_SECONDS, 1)
    movement = np.maximum(movement, _LEAST_MOVEMENT**2)
    return _Estimate(change.value, change.variance + movement + _drift(figure, layout, change) ** 2)


def _length(steps: slice) -> int:
    return int(steps.stop - steps.start)


def _blocks(ran: Flags, layout: Layout) -> np.ndarray:
    """Return pairs of neighbouring stretches of the history, as indexes: pair, side, step."""
    end = layout.before.stop
    available = end - int(ran[:, :end].any(axis=0).argmax())
    length = max(min(_BLOCK_SECONDS // layout.step_seconds, available // 2), 1)
    starts = np.arange(end - 2 * length, end - available - 1, -max(length // 2, 1))
    return starts[:, None, None] + np.arange(2 * length).reshape(2, length)


def _movement(blocks: _Estimate) -> Floats:
    """The variance, beyond chance, of each class's change from one stretch to the next."""
    squares = (blocks.value[..., 1] - blocks.value[..., 0]) ** 2
    chance = blocks.variance.sum(axis=-1)
    known = np.isfinite(chance)
    weights = (_ASSUMED_MOVEMENT**2 / (chance + _ASSUMED_MOVEMENT**2)) ** 2
    if squares.size:
        # One incident or earlier deploy must not pass for the usual.
        ranked = np.sort(np.where(known, squares, np.inf), axis=1)
        top_fifth = (known.sum(axis=1, keepdims=True) * 0.8).astype(int)
        squares = np.minimum(squares, 2 * np.take_along_axis(ranked, top_fifth, 1))
    # The factors make up for that cut, and for an estimate that happens to be low.
    excess = (weights * np.where(known, 1.08 * squares - chance, 0)).sum(axis=1) * 1.2
    weight = weights.sum(axis=1)
    assumed = _ASSUMPTION_WEIGHT * _ASSUMED_MOVEMENT**2
    usual = np.minimum(excess, 4 * _ASSUMED_MOVEMENT**2 * weight).sum()
    of_all = max(usual + assumed, 0) / (weight.sum() + _ASSUMPTION_WEIGHT)
    return np.asarray((excess + _OTHERS_WEIGHT * of_all) / (weight + _OTHERS_WEIGHT))


def _drift(figure: Figure, layout: Layout, change: _Estimate) -> Floats:
    """Half of the change that a slope inside both spans would explain, as on a morning ramp."""
    slopes = []
    for span in (layout.before, layout.after):
        half = (span.stop - span.start) // 2
        if not half:
            return np.zeros(1)
        early, late = slice(span.start, span.start + half), slice(span.stop - half, span.stop)
        rise, steps = _level(figure, late) - _level(figure, early), late.start - early.start
        slopes.append(_Estimate(rise.value / steps, rise.variance / steps**2))
    slope = np.sign(change.value) * (slopes[0].value + slopes[1].value) / 2
    chance = (slopes[0].variance + slopes[1].variance) / 4
    slope = np.sqrt(np.maximum(np.maximum(slope, 0) ** 2 - 4 * chance, 0))
    distance = (
        layout.after.start + layout.after.stop - layout.before.start - layout.before.stop
    ) / 2
    steepest = _STEEPEST_DRIFT_PER_SECOND * layout.step_seconds
    return np.asarray(np.minimum(slope, steepest) * distance / 2)


def _log_odds(failed: Floats, runs: Floats) -> _Estimate:
    bad, good = failed + 0.5, runs - failed + 0.5
    return _Estimate(np.log(bad / good), np.where(runs > 0, 1 / bad + 1 / good, np.inf))


def _ratio(amounts: Floats, divisors: Floats) -> Floats:
    return amounts / np.maximum(divisors, 1e-300)
