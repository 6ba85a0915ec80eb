"""The change detector: did this signal change, from when until when, and is that unusual for it?

A likelihood-ratio scan proposes spans. A two-sample test then sets a span against the steps before
it, allowing for chance and for how much the signal ordinarily moves. Page's CUSUM dates the change.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histostore.detect import numbers
from histostore.detect.signals import FAILURES, LOG_TIME, TAIL, Size, Track
from histostore.detect.sums import Floats, Sums
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS

Steps = NDArray[np.intp]

# An hourly job's ten-minute steps lie at least this far apart.
RARE_GAP_SECONDS = HOUR_SECONDS - 600


@dataclass(frozen=True)
class Shift:
    """A change in one track. Means are of the track's amounts, and instants are epoch seconds.

    It began between `earliest` and `latest`, most likely at `began_at`. `ended_at` is None unless
    later runs show that it ended. The test set the steps of `span` against those of `baseline`.
    """

    track: Track
    before: float
    after: float
    score: float
    baseline: slice
    span: slice
    earliest: float
    began_at: float
    latest: float
    ended_at: float | None

    @property
    def is_rise(self) -> bool:
        return self.after > self.before

    @property
    def factor(self) -> float:
        before, after = self.track.signal.scale.ratio(np.array([self.before, self.after]))
        return float(max(after / before, before / after))

    @property
    def words(self) -> str:
        scale = self.track.signal.scale
        before, after = map(scale.show, scale.natural(np.array([self.before, self.after])).tolist())
        return self.track.signal.change.format(f"{before} → {after}")


def scan(
    track: Track, starts: Steps, stops: Steps, size: Size, before_stops: Steps | None = None
) -> Floats:
    """Give each span of each class a z-score, or 0 where its change cannot be large enough.

    This only proposes spans, so it allows for sampling error alone. A fall has a negative score.
    """
    amounts, counts = totals = np.zeros((2, len(track.counts), len(track.edges)))
    amounts[:, 1:], counts[:, 1:] = track.amounts, track.counts
    totals.cumsum(axis=-1, out=totals)
    amount, count = (sums[:, stops] - sums[:, starts] for sums in (amounts, counts))
    best = np.zeros(amount.shape)
    lenient = Size(size.factor**0.8, size.gap * 0.8)
    ends = starts if before_stops is None else before_stops + 0 * starts
    for first in ((ends - 15).clip(0), ends * 0):
        known = counts[:, ends] - counts[:, first]
        before = (amounts[:, ends] - amounts[:, first]) / known.clip(1e-9)
        may_be_large = is_large(track, before, amount / count.clip(1e-9), lenient)
        cells = np.nonzero(may_be_large & (known * count > 0))
        chance = track.variance[cells[0], 0] * (1 / count[cells] + 1 / known[cells])
        scores = track.distance(amount[cells], count[cells], before[cells]) / np.sqrt(chance)
        best[cells] = np.where(abs(scores) > abs(best[cells]), scores, best[cells])
    return best


def is_large(track: Track, before: Any, after: Any, size: Size) -> NDArray[np.bool_]:
    scale, low, high = track.signal.scale, np.minimum(before, after), np.maximum(before, after)
    is_wide = scale.natural(high) - scale.natural(low) >= size.gap
    return np.asarray(is_wide & (scale.ratio(high) >= size.factor * scale.ratio(low)))


def find(
    track: Track, span: slice, size: Size, *, before: int | None = None, is_problem: bool = False
) -> Shift | None:
    """Test one span of one class against the steps up to `before`, by default its own start.

    A problem must also be above the class's whole past, since a return from a lull is none.
    """
    stop = span.start if before is None else before
    baseline = _baseline(track, stop, 3 * HOUR_SECONDS if is_problem else numbers.SPAN_SECONDS)
    old, new = _active(track, baseline), _active(track, span)
    if not len(old) or not len(new):
        return None
    old = _inliers(track, old)
    was = max(track.mean(old), usual(track, stop)) if is_problem else track.mean(old)
    direction = 1 if track.mean(new) > was else -1
    if track.signal.scale is LOG_TIME:
        new = _inliers(track, new, direction)
    now = track.mean(new)
    swing = float(np.mean(track.swings[new]) - np.mean(track.swings[old]))
    # A class that stood still while the others swung has not changed.
    is_own = not swing or direction * (now - was + swing) >= math.log(size.factor) / 2
    if (now - was) * direction <= 0 or not (is_own and is_large(track, was, now, size)):
        return None
    ordinary = _ordinary(track, stop, minutes_with_runs(track, span))
    variance = sum(_variance(track, steps, *ordinary) for steps in (old, new)) + (swing / 8) ** 2
    # A share of 0 in a few runs is not known to be 0, so the smaller side sets the scale.
    count = min(track.counts[old].sum(), track.counts[new].sum())
    distance = track.distance(now * count, count, was)
    first, ended_at = baseline.start, None
    for _ in range(numbers.HABIT_COUNT):
        steps = _onset(track, first, span.stop, was, now)
        # The span's mean understates a change at its very end, and so blurs when that began.
        if abs((level := track.mean(slice(steps[1], span.stop))) - was) > 4 * abs(now - was):
            steps = _onset(track, first, span.stop, was, level)
        ended_at = end_of(track, steps[1], was, now)
        if not ended_at or ended_at > track.edges[span.start]:
            break
        first = track.step_at(ended_at)  # That was an earlier incident.
    earliest, began_at, latest = track.edges[list(steps)].tolist()
    score = abs(float(distance)) / math.sqrt(variance)
    return Shift(track, was, now, score, baseline, span, earliest, began_at, latest, ended_at)


def _active(track: Track, steps: slice) -> Steps:
    return np.asarray(track.counts[steps].nonzero()[0] + (steps.start or 0))


def _baseline(track: Track, stop: int, least_seconds: float) -> slice:
    """Reach back until the sampling error is small, but not across an earlier change."""
    wanted = track.variance[0] / numbers.PRECISION**2
    enough = stop - 1 - track.counts[:stop][::-1].cumsum().searchsorted(wanted)
    start = int(max(min(enough, track.edges.searchsorted(track.edges[stop] - least_seconds)), 0))
    # Binary segmentation, of which only the last segment is wanted.
    while True:
        steps = _active(track, slice(start, stop))
        sums, counts = (each[steps][::-1].cumsum()[::-1] for each in (track.amounts, track.counts))
        lengths = track.edges[stop] - track.edges[steps]
        splits = np.flatnonzero(lengths >= numbers.SHORTEST_SECONDS)[1:]
        earlier = counts[:1] - counts[splits]
        means = (sums[:1] - sums[splits]) / earlier
        distances = track.distance(sums[splits], counts[splits], means)
        chance = track.variance * (1 / earlier + 1 / counts[splits]) + numbers.UNKNOWN_MOVEMENT**2
        scores = abs(distances) / np.sqrt(chance)
        if scores.max(initial=0) < numbers.LEAST_DEPLOY_SCORE:
            return slice(start, stop)
        start = int(steps[splits[scores.argmax()]])


def level_before(track: Track, stop: int) -> float | None:
    steps = _active(track, _baseline(track, stop, numbers.SPAN_SECONDS))
    return track.mean(_inliers(track, steps)) if len(steps) else None


def _median(values: Floats, weights: Floats) -> float:
    order = values.argsort()
    totals = weights[order].cumsum()
    return float(values[order[totals.searchsorted(totals[-1] / 2)]])


def _step_variances(track: Track, steps: Steps) -> Floats:
    return np.asarray(track.variance / track.counts[steps] + (numbers.UNKNOWN_MOVEMENT / 1.5) ** 2)


def _inliers(track: Track, steps: Steps, direction: int = 0) -> Steps:
    """Leave out the steps that are far from the median: in that direction, or in either."""
    amounts, counts = track.amounts[steps], track.counts[steps]
    variances = _step_variances(track, steps)
    distances = track.distance(amounts, counts, _median(amounts / counts, 1 / variances))
    scores = (distances * direction if direction else abs(distances)) / np.sqrt(variances)
    return np.asarray(steps[scores <= numbers.OUTLIER_SCORE])


def _blocks(track: Track, steps: Steps, seconds: float) -> tuple[Floats, Floats]:
    starts = np.flatnonzero(np.diff(track.edges[steps] // seconds, prepend=-1))
    amounts, counts = track.amounts[steps], track.counts[steps]
    return np.add.reduceat(amounts, starts), np.add.reduceat(counts, starts)


def usual(track: Track, stop: int) -> float:
    """Return the mean of the class's median hour before that step, which must have had runs."""
    amounts, counts = _blocks(track, _active(track, slice(stop)), HOUR_SECONDS)
    return _median(amounts / counts, np.minimum(counts, numbers.FEWEST_RUNS))


def _ordinary(track: Track, stop: int, minutes: float) -> tuple[float, float]:
    """Return a block length near `minutes`, and the variance that past blocks add to sampling's.

    Each block is set against the last but one, so a lasting change or a slow drift adds little.
    """
    for block in (60, 30, 10):
        amounts, counts = _blocks(track, _active(track, slice(stop))[-600:], block * 60)
        if block <= minutes * 1.2 and len(counts) >= numbers.FEWEST_RUNS:
            break
    is_known = len(counts) * block * 60 >= 2 * HOUR_SECONDS
    least = (numbers.PRECISION if is_known else track.signal.scale.unknown_movement) ** 2
    if (size := len(counts) - 2) < 8:
        return block, least
    # One incident makes four large differences: two as it begins, and two as it ends.
    rank = min(int(numbers.ORDINARY_QUANTILE * size), size - 4)
    spread = NormalDist().inv_cdf((1 + rank / (size + 1)) / 2)
    if track.swings.any():
        # Little is left once shared swings are out, so a short past must prove that there is more.
        rank -= round(math.sqrt(size) / 2)
    distances = track.distance(amounts[2:], counts[2:], amounts[:-2] / counts[:-2])
    # The sampling error is known only roughly from few blocks, so more of it is allowed for.
    chance = track.variance * (1 / counts[2:] + 1 / counts[:-2]) * (1 + 3 / math.sqrt(size))
    excess = (distances / spread) ** 2 - chance
    return block, max(float(np.sort(excess)[rank - 1]) / 2, least)


def _variance(track: Track, steps: Steps, block_minutes: float, ordinary: float) -> float:
    """Return the variance of these steps' mean, which is larger if they disagree."""
    amounts, counts = track.amounts[steps], track.counts[steps]
    scatter = (counts * track.distance(amounts, counts, track.mean(steps)) ** 2).sum()
    chance = max(track.variance[0], scatter / max(len(steps) - 1, 1)) / counts.sum()
    if len(steps) < numbers.HABIT_COUNT:
        # So few steps cannot show that one of them holds a bad minute.
        chance += track.signal.scale.unknown_movement**2 / len(steps)
    # Neighbouring blocks move together, so this averages out more slowly than sampling error.
    blocks = max(minutes_with_runs(track, steps) / block_minutes, 1)
    return float(chance + ordinary / math.sqrt(blocks))


def minutes_with_runs(track: Track, steps: slice | Steps) -> float:
    minutes = (track.edges[1:][steps] - track.edges[:-1][steps]) / 60
    return float(np.minimum(minutes, track.counts[steps]).sum())


def _evidence(track: Track, steps: Steps, before: float, after: float, most: float) -> Floats:
    """Return each step's log-likelihood ratio for `after`, or for a change of `most` if less."""
    counts, variances = track.counts[steps], _step_variances(track, steps)
    gap = track.distance(after * counts, counts, before)
    distances = track.distance(track.amounts[steps], counts, before) * np.sign(gap)
    gap, room = np.minimum(abs(gap), most), numbers.OUTLIER_SCORE * np.sqrt(variances)
    return np.asarray(gap * (distances.clip(-room, gap + room) - gap / 2) / variances)


def _onset(
    track: Track, first: int, stop: int, before: float, after: float
) -> tuple[int, int, int]:
    """Return the edges at which the change began at the earliest, most likely and at the latest."""
    steps = _active(track, slice(first, stop))
    sums = _evidence(track, steps, before, after, math.inf)[::-1].cumsum()[::-1]
    plausible = np.flatnonzero(sums >= sums.max() - numbers.LIKELIHOOD_MARGIN)
    # It may have begun at any time since the run before.
    earliest = steps[plausible[0] - 1] + 1 if plausible[0] else steps[0]
    return int(earliest), int(steps[sums.argmax()]), int(steps[plausible[-1]] + 1)


def end_of(track: Track, onset: int, before: float, after: float) -> float | None:
    """Return when the change ended, if later runs show that. A lack of runs does not."""
    steps = _active(track, slice(onset, None))
    if not len(steps):
        return None
    sums = _evidence(track, steps, before, after, 2 * math.log(numbers.RECOVERED_FACTOR)).cumsum()
    peaks = np.maximum.accumulate(np.where(sums >= np.maximum.accumulate(sums), steps, 0)) + 1
    falls, since = np.maximum.accumulate(sums) - sums, track.edges[steps + 1] - track.edges[peaks]
    # A long and clear recovery is final, whatever happens to the class afterwards.
    is_over = (falls >= numbers.LIKELIHOOD_MARGIN**3) & (since >= numbers.SPAN_SECONDS)
    is_over[-1] = falls[-1] >= numbers.LIKELIHOOD_MARGIN and since[-1] >= numbers.SHORTEST_SECONDS
    return float(track.edges[peaks[is_over.argmax()]]) if is_over.any() else None


def adds_time(sums: Sums, shift: Shift) -> bool:
    """A tail also grows when most runs get faster, so it counts only if the mean moves with it."""
    spans = (shift.baseline, shift.span) if shift.is_rise else (shift.span, shift.baseline)
    low, high = map(sums.mean_seconds, spans)
    return shift.track.signal is not TAIL or high >= numbers.SLOW_FACTOR * low


def fades(shift: Shift, by: float) -> bool:
    """Say whether the change ended by then, or is mostly gone in the later half of its span."""
    track, span = shift.track, shift.span
    if shift.ended_at:
        return shift.ended_at <= by
    later = _active(track, slice((span.start + span.stop) // 2, span.stop))
    kept_share = (track.mean(later) - shift.before) / (shift.after - shift.before)
    return bool(len(later)) and kept_share < 0.5


def undoes(shift: Shift) -> bool:
    """Say whether the class went back to its usual level, which it had left within the last day."""
    track = shift.track
    _, left, _ = _onset(track, 0, shift.baseline.stop, shift.after, shift.before)
    runs = track.counts[:left].sum()
    is_known = math.log(shift.factor) ** 2 * runs >= numbers.PROBLEM_SCORE**2 * track.variance[0]
    is_known &= minutes_with_runs(track, slice(left)) * 60 >= numbers.ROLL_OUT_SECONDS
    if not is_known or shift.began_at - track.edges[left] > DAY_SECONDS:
        return False
    size = Size(min(numbers.RECOVERED_FACTOR, shift.factor**0.5), 0)
    return not is_large(track, usual(track, left), shift.after, size)


def _alike(shift: Shift, steps: Steps, means: Floats | float, share: float) -> NDArray[np.bool_]:
    """Say which earlier steps stood out from these means, by this share of the change."""
    track, counts = shift.track, shift.track.counts[steps]
    size = track.distance(shift.after * counts, counts, shift.before)
    distances = track.distance(track.amounts[steps], counts, means) * np.sign(size)
    _, ordinary = _ordinary(track, shift.baseline.stop, 0)
    least = np.maximum(share * abs(size), numbers.OUTLIER_SCORE * np.sqrt(track.variance / counts))
    return np.asarray(distances >= least.clip(numbers.LEAST_DEPLOY_SCORE * ordinary**0.5))


def _half_length(shift: Shift) -> float:
    end = min(shift.ended_at or math.inf, shift.track.edges[shift.span.stop])
    return float(end - shift.began_at) / 2


def is_seasonal(shift: Shift) -> bool:
    """Say whether the class does the like at this time of the day or week."""
    track, steps = shift.track, _active(shift.track, slice(shift.track.step_at(shift.earliest)))
    first = shift.began_at - np.arange(1, 15)[:, None] * DAY_SECONDS - HOUR_SECONDS
    last = first + 2 * (_half_length(shift) + HOUR_SECONDS)
    overlaps = np.minimum(track.edges[steps + 1], last) - np.maximum(track.edges[steps], first)
    seconds = overlaps[:, _alike(shift, steps, shift.before, 2 / 3)].clip(0).sum(axis=1)
    repeats, is_seen = seconds >= _half_length(shift), (overlaps > 0).sum(axis=1) > 0
    # A change of load is only a notice, so one earlier day can excuse it, as one earlier week can.
    days = slice(None) if track.signal.notice else slice(6, None, 7)
    seen = repeats[days][is_seen[days]]
    return bool(repeats.sum() >= numbers.HABIT_COUNT - 1 or (len(seen) and seen.all()))


def is_frequent(shift: Shift) -> bool:
    """Say whether the class often has such bursts, at no set time."""
    track, steps = shift.track, _active(shift.track, slice(shift.track.step_at(shift.earliest)))
    # A burst stands out from the steps before it, which a slow part of each day does not.
    amounts, counts = (
        np.convolve(np.append(0, each[steps]), np.ones(numbers.FEWEST_RUNS))[: len(steps)]
        for each in (track.amounts, track.counts)
    )
    means = np.where(counts > 0, amounts / counts.clip(1e-9), shift.before).clip(shift.before)
    # Older steps are longer, and dilute a burst.
    is_alike = _alike(shift, steps, means, 1 / 2)
    bursts = np.bincount((~is_alike).cumsum(), np.diff(track.edges)[steps] * is_alike)
    return bool((bursts >= _half_length(shift)).sum() >= numbers.HABIT_COUNT)


def streak(track: Track, first: int, stop: int) -> Shift | None:
    """Find that every run from `first` up to `stop` went wrong, in a class too quiet to test.

    One run is enough where a class that has succeeded runs hourly or less often.
    """
    old, new = _active(track, slice(first)), _active(track, slice(first, stop))
    runs = float(track.counts[new].sum())
    if not len(new) or track.mean(new) < 1:
        return None
    was = track.mean(old)
    if usual_gap_seconds(track, stop) >= RARE_GAP_SECONDS:
        is_news = runs >= (1 if len(old) and track.signal is FAILURES else numbers.HABIT_COUNT)
    else:
        chance = NormalDist().cdf(-numbers.PROBLEM_SCORE)
        is_news = len(new) > 1 and max(was, numbers.PROBLEM_SHARE_GAP) ** runs < chance
    if not is_news:
        return None
    began_at, latest = track.edges[new[0]], track.edges[new[0] + 1]
    earliest = track.edges[old[-1] + 1] if len(old) else began_at
    baseline = slice(int(old[-numbers.FEWEST_RUNS :].min(initial=first)), first)
    span = slice(int(new[0]), int(new[-1]) + 1)
    return Shift(track, was, 1, math.inf, baseline, span, earliest, began_at, latest, None)


def from_the_start(track: Track, stop: int, share: float) -> Shift | None:
    """Find that a class with no better past has gone wrong in this share of its runs."""
    steps = _active(track, slice(stop))
    if track.amounts[steps].sum() < numbers.FEWEST_RUNS / 2 or (mean := track.mean(steps)) < share:
        return None
    first = int(steps[0])
    began_at, latest = track.edges[first : first + 2]
    spans, ended_at = (slice(first, first), slice(first, stop)), end_of(track, first, 0, mean)
    return Shift(track, 0, mean, math.inf, *spans, began_at, began_at, latest, ended_at)


def usual_gap_seconds(track: Track, stop: int | None = None) -> float:
    """Return how far apart the class's latest steps with runs are."""
    steps = _active(track, slice(stop))[-numbers.FEWEST_RUNS :]
    # A row of an hour hides the gaps within it.
    parts = np.where(np.diff(track.edges)[steps] < HOUR_SECONDS, 1, track.counts[steps])
    return float(np.median(np.diff(track.edges[steps]) / parts[:-1])) if len(steps) > 1 else 0
