"""`stopped`: a class that ran steadily or at regular times, and is well past its longest gap."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from histostore.detect.problems.history import Series
from histostore.detect.problems.results import span
from histostore.detect.steps import Floats
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS

SHORTEST_SILENCE_SECONDS = 600
_STEP_SECONDS = 600
_GAP_BETWEEN_TURNS_SECONDS = 1800
_LONGEST_STEADY_GAP_SECONDS = 2 * HOUR_SECONDS
# With this many runs in its quietest step, one empty step is no accident.
_BUSY_RUNS = 20


class Habit(NamedTuple):
    """How long a class may be silent, and how it usually runs, in words."""

    limit_seconds: float
    text: str
    is_regular: bool = False


def learn_habit(past: Series, first_at: float) -> Habit | None:
    """`first_at` is the oldest step in which any class ran."""
    ran = np.flatnonzero(past.runs)
    if len(ran) < 2:
        return None
    at = past.at[ran]
    # One batch of an hour or so is no habit, unless it is all that has been recorded.
    is_lasting = at[-1] - at[0] >= 1.5 * HOUR_SECONDS or at[0] <= first_at + _STEP_SECONDS
    return _regular(at) or (_steady(at, past.runs[ran]) if is_lasting else None)


def _regular(at: Floats) -> Habit | None:
    gaps = np.diff(at)
    is_pause = gaps >= _GAP_BETWEEN_TURNS_SECONDS
    # The ends of the turns, since the oldest turn's beginning may have expired.
    periods = np.diff([*at[:-1][is_pause], at[-1]])
    if not len(periods) or gaps[is_pause].min() < 0.7 * periods.max():
        return None
    # Three days of rows hold only two turns of a nightly job by the time that the third is late.
    is_daily = bool((abs(periods - DAY_SECONDS) <= 1.2 * HOUR_SECONDS).all())
    period = DAY_SECONDS if is_daily else float(np.median(periods))
    # A few gaps of a quiet class can be roughly alike by chance.
    leeway = min(2 * _STEP_SECONDS, period * len(periods) / 18)
    if not is_daily and (len(periods) < 3 or np.ptp(periods) > leeway):
        return None
    return Habit(period + min(period / 2, 2 * HOUR_SECONDS), f"every {span(period)}", True)


def _steady(at: Floats, runs: Floats) -> Habit | None:
    longest, known_seconds = float(np.diff(at).max()), at[-1] - at[0]
    if longest > _LONGEST_STEADY_GAP_SECONDS or known_seconds < max(6 * longest, HOUR_SECONDS):
        return None
    rate = float(runs.sum() * HOUR_SECONDS / (known_seconds + _STEP_SECONDS))
    text = f"{rate:,.0f} times an hour"
    if longest == _STEP_SECONDS and runs[1:-1].min() >= _BUSY_RUNS:
        return Habit(SHORTEST_SILENCE_SECONDS, text)
    # Until a night has been seen, its gaps may be far longer than any so far.
    is_exact = np.ptp(runs[1:-1]) <= 2 and longest == _STEP_SECONDS
    factor = 3 if known_seconds >= DAY_SECONDS or is_exact else 9
    return Habit(factor * longest, text)
