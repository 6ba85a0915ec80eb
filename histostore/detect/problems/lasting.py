"""`failing` and `slow`: large changes in a class that still last."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from histostore.alerts import Kind, Limit
from histostore.detect import changes, numbers
from histostore.detect.changes import Shift, Steps, adds_time
from histostore.detect.problems.results import Problem, problem
from histostore.detect.signals import ERRORS, FAILURES, LOGGED, TIME, Size, Track
from histostore.detect.sums import Floats, Sums
from histostore.query import formats
from histostore.query.formats import counted, span
from histostore.query.window import HOUR_SECONDS

# The best onset is sought within each of these, so that an old incident hides no new one.
_HORIZONS_SECONDS = (math.inf, 6 * HOUR_SECONDS, HOUR_SECONDS, 900)


class Rise(NamedTuple):
    """What later checks remember of a change, so that it ends only when runs show that it has."""

    since: float
    before: float
    after: float

    @classmethod
    def of(cls, sums: Sums, shift: Shift | None) -> Rise | None:
        if not shift or not adds_time(sums, shift):
            return None
        return cls(float(shift.began_at), shift.before, shift.after)


def still(track: Track, rise: Rise) -> Rise | None:
    """Return the rise if it goes on. Only a failure does so after the good runs have expired."""
    onset = track.step_at(rise.since)
    before = changes.level_before(track, onset)
    if before is None and track.signal.problem != "failing":
        return None
    if before is not None and track.signal is TIME:
        # Each check measures the shared swings from a level of its own.
        before = max(before, changes.usual(track, onset))
        rise = Rise(rise.since, before, before + rise.after - rise.before)
    return None if changes.end_of(track, onset, rise.before, rise.after) else rise


def propose(track: Track, now: float, starts: Steps | None = None) -> dict[int, list[int]]:
    """Return the rows that may have risen for long enough, each with the likeliest first steps."""
    starts = np.arange(len(track.edges) - 1) if starts is None else starts
    # The step in progress counts as whole.
    starts = starts[now - track.edges[starts] > numbers.SHORTEST_SECONDS - 60]
    has_runs = track.counts.sum(axis=1) >= numbers.FEWEST_RUNS
    rows = np.flatnonzero(has_runs & track.amounts.any(axis=1))
    if not len(rows) or not len(starts):
        return {}
    size = _size(track, Limit(numbers.PROBLEM_SHARE_GAP))
    scores = changes.scan(track.of(rows), starts, np.array([len(track.edges) - 1]), size)
    found: dict[int, list[int]] = {}
    for horizon in _HORIZONS_SECONDS:
        near = scores * (now - track.edges[starts] <= horizon)
        for place in np.flatnonzero(near.max(axis=1) >= numbers.PROBLEM_SCORE * 0.8).tolist():
            found.setdefault(int(rows[place]), []).append(int(starts[near[place].argmax()]))
    return found


def _size(track: Track, limit: Limit) -> Size:
    size = track.signal.scale.problem
    is_lower = track.signal.problem == "failing" and 0 < limit.value < 2 * size.gap
    return size._replace(gap=limit.value / 2) if is_lower else size


def lasting(track: Track, starts: list[int], limit: Limit) -> Shift | None:
    """Return one class's oldest rise that is significant, has not ended, and does not recur."""
    for start in dict.fromkeys(starts):
        steps = slice(start, len(track.counts))
        is_brief = changes.minutes_with_runs(track, steps) * 60 < numbers.SHORTEST_SECONDS
        if is_brief or track.counts[steps].sum() < numbers.FEWEST_RUNS:
            continue
        # The rise may have begun within the step before. A long one would pass for the baseline.
        is_long = track.edges[start] - track.edges[start - 1] > 60
        before = start - bool(is_long and track.counts[: start - 1].any())
        shift = changes.find(track, steps, _size(track, limit), before=before, is_problem=True)
        if not shift or not shift.is_rise or shift.score < numbers.PROBLEM_SCORE or shift.ended_at:
            continue
        if track.mean(_latest_runs(track, shift.began_at)) <= shift.before:
            continue  # Too few runs have followed to prove its end, but none shows that it goes on.
        # Failures that come often, at no set time, are still failures.
        is_excused = track.signal.problem != "failing" and changes.is_frequent(shift)
        if not is_excused and not changes.is_seasonal(shift):
            return shift
    return None


def always_wrong(track: Track) -> Shift | None:
    """Find runs that go wrong with no better past to be tested against, or too few of them."""
    stop = len(track.counts)
    first = int(np.flatnonzero(track.counts > track.amounts).max(initial=-1)) + 1
    shift = changes.streak(track, first, stop)
    if not shift and track.signal in (FAILURES, LOGGED):
        shift = changes.from_the_start(track, stop, 0.5)
    return None if shift and shift.ended_at else shift


def lately(counts: Floats, edges: Floats, since: float = 0, fewest: int = 0) -> slice:
    """The last ten minutes, or as many more as hold so many runs, but nothing before `since`."""
    enough = len(counts) - 1 - counts[::-1].cumsum().searchsorted(fewest)
    first = min(enough, edges.searchsorted(edges[-1] - numbers.LATELY_SECONDS, "right") - 1)
    return slice(int(max(first, edges.searchsorted(since), 0)), len(counts))


def _latest_runs(track: Track, since: float) -> slice:
    return lately(track.counts, track.edges, since, numbers.FEWEST_RUNS)


def describe(sums: Sums, track: Track, rise: Rise, limit: Limit) -> Problem | None:
    """Word a rise by its latest runs. Return None if they are under the limit of its kind."""
    signal, [name], (since, before, _) = track.signal, sums.names, rise
    steps = _latest_runs(track, since)
    if track.mean(steps) <= before and not limit.value:  # A few lucky runs would not show it.
        steps = slice(track.step_at(since), None)
    runs, now = float(track.counts[steps].sum()), track.mean(steps)
    if (sums.mean_seconds(steps) if signal.problem == "slow" else now) < limit.value:
        return None
    if signal is not TIME:
        was = f"{formats.share(before)} → " if track.counts[: track.step_at(since)].any() else ""
        text = signal.change.format(was + formats.share(now))
        text += f" over its last {counted(round(runs), 'run')}"
    else:
        swing = float(np.mean(track.swings[steps]))
        was, taken = (formats.duration(math.exp(each + swing)) for each in (before, now))
        text = f"a typical run takes {taken}, {math.exp(now - before):.1f}× its usual {was}"
    return problem(signal.problem or signal.notice, name, since, text)  # type: ignore[arg-type]


def is_harmless(sums: Sums, rise: Rise) -> bool:
    """Say whether a slowdown adds little to a run, and to the slots that the class keeps busy."""
    onset = max(int(sums.edges.searchsorted(rise.since)), 1)
    span = slice(onset, None)
    earlier = lately(sums["successes"][:onset], sums.edges[: onset + 1], fewest=200)
    added = sums.mean_seconds(span) - sums.mean_seconds(earlier)
    slots = added * sums["successes"][span].sum() / (sums.edges[-1] - rise.since)
    return bool(added < numbers.HARMFUL_SECONDS and slots < numbers.HARMFUL_SLOTS)


def stalled(sums: Sums, success_at: float | None, now: float) -> Iterator[Problem]:
    """Report a class that used to succeed, and has only retried for far longer than ever before."""
    retries = sums.total("polls", "errors") - sums["failures"]
    succeeded = np.flatnonzero(sums["successes"])
    if not success_at or not len(succeeded):
        return
    stretches = (sums["successes"] > 0).cumsum()
    retrying = np.minimum(np.diff(sums.edges) / 60, retries) * (sums["successes"] == 0)
    *earlier, minutes = np.bincount(stretches, retrying)
    count = retries[succeeded[-1] + 1 :].sum()
    usual = (retries.sum() - count) / sums["successes"].sum()
    if (
        minutes >= max(numbers.LARGE_FACTOR * max(earlier), numbers.LATELY_SECONDS / 60)
        and count >= numbers.FEWEST_RUNS * (usual + 1)
        and retries[lately(retries, sums.edges)].any()
    ):
        text = f"{counted(round(count), 'retry', 'retries')} and no success"
        yield problem("failing", sums.names[0], success_at, f"{text} in {span(now - success_at)}")


def over_limit(sums: Sums, kind: Kind, limit: float) -> Iterator[Problem]:
    """Judge the last ten minutes by a limit that was set for this class alone."""
    track, [name] = Track.read(ERRORS, sums), sums.names
    slow = kind == "slow"
    amounts = sums["seconds"] if slow else track.amounts
    counts = sums["successes"] if slow else track.counts
    steps = lately(counts, sums.edges)
    if (mean := amounts[steps].sum() / max(counts[steps].sum(), 1)) >= limit:
        excess = (amounts - limit * counts)[::-1].cumsum()
        since = sums.edges[len(counts) - 1 - excess.argmax()]
        show = formats.duration if slow else formats.share
        text = f"runs take {show(mean)}" if slow else f"{show(mean)} of runs failed in 10 min"
        yield problem(kind, name, since, f"{text}; the limit is {show(limit)}")
