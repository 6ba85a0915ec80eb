"""`failing` and `slow`: a class's latest minutes against its past from before they turned bad."""

from __future__ import annotations

import math

import numpy as np

from histostore.alerts import Limit
from histostore.detect.evidence import rate_score
from histostore.detect.problems.history import Series
from histostore.detect.problems.results import Problem, counted, problem, span
from histostore.detect.steps import Flags, Floats, steps_holding
from histostore.query import formats
from histostore.storage.read.single_runs import LastRuns

# The shorter window is quick to see a busy class, and the longer has enough of a quiet one.
_WINDOW_MINUTES = (5, 10)
FEWEST_RUNS = 20
FEWEST_FAILED = 5
# In standard deviations: a week of checks on 200 classes is a million chances of a false alarm.
_SCORE = 5.2
_CHANCE = 1e-7
_RATE_GAP, _RATE_GAP_AT_ONCE = 0.12, 0.25
_SLOW_FACTOR, _SLOW_FACTOR_FOR_ALL = 2.0, 2.3
# While all others are faster than usual, a class that doubled against them may show only this.
_LEAST_SLOW_FACTOR = 1.6
_LASTING_FACTOR, _LASTING_FACTOR_AFTER_BRIEF_PAST = 2.21, 2.8
_SMALLEST_RISE_SECONDS = 0.002
_OWN_MOVEMENT = 0.08
_FEWEST_CLASSES_IN_A_FLEET = 5
_RARE_GAP_SECONDS = 50 * 60


def failing(name: str, recent: Series, past: Series, limit: Limit) -> Problem | None:
    for minutes in _WINDOW_MINUTES[::-1]:
        window = _latest(recent, minutes)
        failed, runs = float(window.failed.sum()), float(window.runs.sum())
        rate = failed / max(runs, 1)
        if not failed or rate < max(
            limit.value, 0 if limit.stands_alone or limit.value else _RATE_GAP
        ):
            continue
        # A step is bad from a third of the present odds of failing.
        bad_rate = min(rate, 0.98) / (3 - 2 * min(rate, 0.98))
        excess = (steps.failed - bad_rate * steps.runs for steps in (past, recent))
        before, since = _onset(past, recent, *excess)
        text = f"{formats.share(rate)} of {counted(round(runs), 'run')} failed in {minutes} min"
        if limit.stands_alone:
            return problem(
                "failing", name, since, f"{text}; the limit is {formats.share(limit.value)}"
            )
        usual_runs = float(before.runs.sum())
        if usual_runs < FEWEST_RUNS:
            if window.failures.sum() >= max(0.9 * runs, 2 * FEWEST_FAILED):
                return problem("failing", name, since, text)
            continue
        usual = _usual_rate(before)
        # Failure rates swing with the load, so chance is counted from twice the usual odds.
        swung = 2 * usual / (1 + usual)
        score = rate_score(*(np.array([each]) for each in (swung, usual_runs, rate, runs)))[0]
        bad_steps = np.count_nonzero(window.failed > window.runs * (usual + rate) / 2)
        is_brief = bad_steps < 3 and (minutes < 10 or rate - usual < _RATE_GAP_AT_ONCE)
        gap = min(_RATE_GAP, limit.value / 2) if limit.value else _RATE_GAP
        if (
            score >= _SCORE
            and rate - usual >= gap
            and rate * (1 - usual) >= 3 * usual * (1 - rate)
            and not is_brief
        ):
            return problem("failing", name, since, f"{text}, usually {formats.share(usual)}")
    return None


def _usual_rate(before: Series) -> float:
    """The rate of its worse hours, or of the last two if that is higher."""
    hours = np.arange(0, len(before.at), 6)
    failed, runs = (np.add.reduceat(values, hours) for values in (before.failed, before.runs))
    # Medians and the like, so that one incident does not hide the next.
    often = _quantile(failed / np.maximum(runs, 1), runs, 0.8)
    lately = before.part(slice(-12, None))
    lately_rate = _quantile(lately.failed / np.maximum(lately.runs, 1), lately.runs, 0.5)
    return max(often, lately_rate, min(float(failed.sum() / runs.sum()), 0.02))


def failed_rarely(
    name: str, last: LastRuns, past: Series | None, now: float, kept_seconds: float
) -> Problem | None:
    """Report a class that runs rarely, used to succeed, and whose latest run failed for good."""
    success_at, failure_at = last
    if not success_at or not failure_at or failure_at - success_at < _RARE_GAP_SECONDS / 2:
        return None
    if now - failure_at > max(kept_seconds, failure_at - success_at):
        return None
    instants = {success_at // 600 * 600, failure_at // 600 * 600}
    since = failure_at
    if past:
        instants.update(past.at[(past.runs > past.retries)].tolist())
        step = np.searchsorted(past.at, failure_at, "right") - 1
        if step >= 0 and past.successes[step] > past.failures[step]:
            return None  # It was the last of a batch that mostly succeeded.
        first = past.at[(past.failures > 0) & (past.at > success_at)][:1].tolist()
        since = first[0] if first and first[0] + 600 <= failure_at else failure_at
    if max(instants) - min(instants) < _RARE_GAP_SECONDS * max(len(instants) - 1, 1):
        return None
    ago = (span(now - at) for at in (failure_at, success_at))
    text = "its latest run failed {} ago; it last succeeded {} ago".format(*ago)
    return problem("failing", name, since, text)


def failed_in_a_row(name: str, success_at: float, past: Series, now: float) -> Problem | None:
    """Report a class too quiet to judge in ten minutes, whose every run has failed for a while."""
    first = int(np.searchsorted(past.at, success_at, "right"))
    before, since = past.part(slice(first)), past.part(slice(first, None))
    failures, failing_at = int(since.failures.sum()), since.at[since.failures > 0]
    if len(failing_at) < 2 or failures < FEWEST_FAILED or since.successes.any():
        return None
    usual = max(float(before.failures.sum() / max(before.runs.sum(), 1)), 0.02)
    if usual**failures > _CHANCE:
        return None
    text = f"its last {failures:,} runs failed; it last succeeded {span(now - success_at)} ago"
    return problem("failing", name, float(failing_at[0]), text)


def fleet_rise(recent: Series, past: Series) -> float | None:
    """How much slower the median busy class is than an hour or so ago, as a logarithm."""
    window = recent.part(slice(-_WINDOW_MINUTES[0], None))
    rises = window.levels - _level(past.part(slice(-8, -2)))[:, None]
    is_known = np.isfinite(rises) & (window.successes >= FEWEST_RUNS / _WINDOW_MINUTES[0])
    by_minute = sorted(
        float(np.median(each[known]))
        for each, known in zip(rises.T, is_known.T, strict=True)
        if known.sum() >= _FEWEST_CLASSES_IN_A_FLEET
    )
    # The slowest minute is left out, as it is for each class.
    return float(np.mean(by_minute[:-1])) if len(by_minute) > 1 else None


def may_be_slow(recent: Series, past: Series) -> Flags:
    """Pick out, cheaply, the classes that are far slower than in some stretch of their past."""
    windows = (
        slice(-minutes - early, -early or None) for minutes in _WINDOW_MINUTES for early in (0, 1)
    )
    levels = np.fmax.reduce([_level(recent.part(window)) for window in windows])
    stretches = (slice(-8, -2), *(slice(first, first + 18) for first in range(0, len(past.at), 18)))
    lowest = np.fmin.reduce([_level(past.part(stretch)) for stretch in stretches])
    # The good part of a new class's past may be much shorter than a stretch.
    runs = past.successes.cumsum(axis=1)
    so_far = past.log_seconds.cumsum(axis=1) / np.where(runs >= 2 * FEWEST_RUNS, runs, np.nan)
    lowest = np.fmin(lowest, np.fmin.reduce(so_far, axis=1))
    return np.asarray(levels - lowest >= math.log(_LEAST_SLOW_FACTOR))


def _level(steps: Series, fewest_runs: int = FEWEST_RUNS) -> Floats:
    runs = steps.successes.sum(axis=-1)
    return np.asarray(steps.log_seconds.sum(axis=-1) / np.where(runs >= fewest_runs, runs, np.nan))


def slow(
    name: str, recent: Series, past: Series, limit: Limit, fleet: float | None
) -> Problem | None:
    for minutes in _WINDOW_MINUTES[::-1]:
        window = _latest(recent, minutes)
        runs = float(window.successes.sum())
        mean = float(window.seconds.sum()) / max(runs, 1)
        if limit.stands_alone:
            text = (
                f"runs take {formats.duration(mean)}; the limit is {formats.duration(limit.value)}"
            )
            is_over = mean >= limit.value
            return (
                problem("slow", name, _slow_since(past, recent, _level(window, 1))[1], text)
                if is_over
                else None
            )
        if (
            runs < FEWEST_RUNS
            or mean < limit.value
            or np.count_nonzero(window.successes) < min(minutes, 8)
        ):
            continue
        # A few slow minutes, or a cold start, are no problem, so the slowest fifth is left out.
        ran = np.flatnonzero(window.successes)
        kept = ran[np.argsort(window.levels[ran])[: -minutes // 5]]
        level = float(np.average(window.levels[kept], weights=_weights(window)[kept]))
        before, since = _slow_since(past, recent, level)
        usual = _usual_level(before, past.part(slice(len(before.at) + 1, None)), level)
        if usual is None:
            continue
        rise = level - usual
        variance = max(float(window.log_squares.sum()) / runs - float(_level(window)) ** 2, 0)
        by_chance = variance / runs + variance / float(before.successes.sum())
        least = max(math.log(_SLOW_FACTOR), _SCORE * math.sqrt(by_chance + _OWN_MOVEMENT**2))
        # A swing that all classes share must be larger than one that a class has alone.
        if fleet is None or fleet >= math.log(_SLOW_FACTOR_FOR_ALL):
            stands_out = rise >= max(least, math.log(_SLOW_FACTOR_FOR_ALL))
        else:
            stands_out = rise - fleet >= least and rise >= math.log(_LEAST_SLOW_FACTOR)
        is_throughout = np.count_nonzero(
            window.levels[ran] >= level - 0.55 * (rise - min(fleet or 0, rise / 3))
        ) >= min(minutes, 9, len(ran))
        if stands_out and is_throughout and mean * -math.expm1(-rise) >= _SMALLEST_RISE_SECONDS:
            typical = float(_level(window))
            was, now = (formats.duration(math.exp(each)) for each in (usual, typical))
            text = f"a typical run takes {now}, {math.exp(typical - usual):.1f}× its usual {was}"
            return problem("slow", name, since, text)
    return None


def _weights(steps: Series) -> Floats:
    """Busy steps count little more than quiet ones, so that neither a burst nor a day decides."""
    return steps.successes / (steps.successes + FEWEST_RUNS)


def _slow_since(past: Series, recent: Series, level: float | Floats) -> tuple[Series, float]:
    halfway = level - math.log(_SLOW_FACTOR) / 2
    return _onset(
        past, recent, *((each.levels - halfway) * _weights(each) for each in (past, recent))
    )


def _usual_level(before: Series, since: Series, level: float) -> float | None:
    """Return what the class took before it slowed, or None if `level` is nothing new for it."""
    if before.successes.sum() < 2 * FEWEST_RUNS:
        return None
    levels, weights = before.levels, _weights(before)
    highest = _quantile(levels, weights, 0.95)
    ran = np.flatnonzero(before.successes)[::-1]
    last_hour = ran[: steps_holding(before.successes[ran], 200, 6)]
    usual = min(_quantile(levels[last_hour], weights[last_hour], 0.5), highest)
    if len(since.at) >= 3 and since.successes.any():
        # A swing on top of a busy day is not a slowdown that began in the morning.
        usual = max(usual, _quantile(levels, weights, 0.5))
        # Less than an hour of past may itself have been a swing the other way.
        factor = _LASTING_FACTOR if len(ran) >= 6 else _LASTING_FACTOR_AFTER_BRIEF_PAST
        if _quantile(since.levels, _weights(since), 0.5) < usual + math.log(factor):
            return None
    return usual if level >= highest + 0.1 else None


def _latest(recent: Series, minutes: int) -> Series:
    """Return so many minutes. The one in progress counts once it has half of their runs."""
    runs = recent.runs
    stop = len(runs) - (runs[-1] * 2 * minutes < runs[-minutes - 1 : -1].sum())
    return recent.part(slice(max(stop - minutes, 0), stop))


def _onset(past: Series, recent: Series, *excesses: Floats) -> tuple[Series, float]:
    """Return the steps from before the trouble, and when it began.

    It began where the sum of the excess from then until now is greatest. So however long it
    lasts, it never becomes the past that it is compared with.
    """
    step, minute = (len(each) - 1 - int(each[::-1].cumsum().argmax()) for each in excesses)
    is_recent = past.at[step] >= recent.at[0] and minute > 0
    since = float(recent.at[minute] if is_recent else past.at[step])
    return past.part(slice(int(np.searchsorted(past.at, since - 600, "right")))), since


def _quantile(values: Floats, weights: Floats, share: float) -> float:
    order = np.argsort(values)
    totals = weights[order].cumsum()
    return float(values[order[np.searchsorted(totals, share * totals[-1])]])
