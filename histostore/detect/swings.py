"""The swings in run time that classes share, as when their database is busy."""

from collections.abc import Callable

import numpy as np

from histostore.detect import numbers
from histostore.detect.changes import Shift
from histostore.detect.signals import TIME, Track
from histostore.detect.sums import Floats, Plan, Source, Sums

# The busiest classes show the swings that all share. More would add reading, and no precision.
_PANEL_CLASSES = 30


def read_swings(
    source: Source, plan: Plan, recent: Sums, since: float, judge: Callable[[Track], Shift | None]
) -> Floats:
    """Return the common factor of the busiest classes' log run times, in each step of the plan.

    Where `judge` finds that the factor itself has changed, that is no swing: it is left in the
    classes, so that each of them shows it.
    """
    busy = np.minimum(recent["successes"], numbers.FEWEST_RUNS).sum(axis=1)
    panel = [recent.names[row] for row in np.argsort(-busy, kind="stable")[:_PANEL_CLASSES]]
    panel *= len(panel) >= numbers.FEWEST_CLASSES
    track = Track.read(TIME, source.read_whole(plan, panel))
    variances = track.variance / track.counts.clip(1e-9) + (2 * numbers.PRECISION) ** 2
    is_known = track.counts >= 3
    is_known &= is_known.sum(axis=0) >= numbers.FEWEST_CLASSES
    if not is_known.any():
        return np.zeros(len(track.edges) - 1)
    levels, weights = track.amounts / track.counts.clip(1), is_known / variances
    edges, starts = track.edges, track.edges[:-1]
    is_near = (starts >= recent.edges[0]) & (starts < recent.edges[-1])
    old, new = (
        _means(levels, weights * (is_near * side + 1e-6))
        for side in (starts < since, starts >= since)
    )
    # Where the classes have moved differently since then, only those that moved least count.
    rises, room = (new - old), 2 * numbers.UNKNOWN_MOVEMENT
    least = min(np.quantile(rises, [0.3, 0.7], method="nearest"), key=abs)
    moved_little = abs(rises - least) <= room
    weights = np.minimum(weights, numbers.UNKNOWN_MOVEMENT**-2) * moved_little[:, None]
    levels = levels - old[:, None]
    weights *= abs(levels - _medians(levels, weights)) <= numbers.OUTLIER_SCORE * np.sqrt(variances)
    counts = weights.sum(axis=0)
    swings = (weights * levels).sum(axis=0) / counts.clip(1e-9)
    # The factor has no unit, so it is judged as a class whose runs take about a second.
    shared = Track(TIME, edges, (swings * counts)[None], counts[None], np.ones((1, 1)), 0 * swings)
    if shift := judge(shared):
        during = (starts >= shift.began_at) & (starts < (shift.ended_at or np.inf)) & (counts > 0)
        swings[during] = shift.before
    return np.asarray(swings)


def _means(values: Floats, weights: Floats) -> Floats:
    return np.asarray((values * weights).sum(axis=1) / weights.sum(axis=1).clip(1e-9))


def _medians(values: Floats, weights: Floats) -> Floats:
    """Return the weighted median of each column."""
    order = values.argsort(axis=0)
    totals = np.take_along_axis(weights, order, 0).cumsum(axis=0)
    middles = np.take_along_axis(order, (totals < totals[-1] / 2).sum(axis=0)[None], 0)
    return np.asarray(np.take_along_axis(values, middles, 0)[0])
