"""Whether a class's silence is out of the ordinary.

Silence is measured in the runs that the same hours of an earlier week or day had (time rescaling),
so that a night or a weekend counts for nothing. It is set against the class's own earlier gaps.
"""

from typing import NamedTuple

import numpy as np

from histostore.detect import numbers
from histostore.detect.sums import Floats
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS, WEEK_SECONDS

# Somewhere it is the weekend from Friday noon to Monday noon, UTC. The epoch was a Thursday.
_FRIDAY_NOON_SECONDS, _WEEKEND_SECONDS = 1.5 * DAY_SECONDS, 3 * DAY_SECONDS


class Silence(NamedTuple):
    """It `is_seen` if the store knows this time of the week. `missed` is a number of runs."""

    is_overdue: bool
    is_seen: bool
    missed: float


def judge_silence(edges: Floats, runs: Floats, last_at: float, now: float) -> Silence | None:
    """Return None for a class whose past does not foretell its runs."""
    ran = np.flatnonzero(runs)
    if len(ran) < 2:
        return None
    first_at, totals = edges[ran[0]], np.append(0, runs.cumsum(dtype=float))
    known_seconds = last_at - first_at
    periods = (each for each in (WEEK_SECONDS, DAY_SECONDS) if known_seconds + HOUR_SECONDS >= each)
    period = next(periods, 0)
    # Clocks change by an hour, and jobs start late.
    lags = period + HOUR_SECONDS * np.array([-1, 0, 1] if period else [1])[:, None]

    def until(at: Floats) -> Floats:
        """Count the runs up to each instant, taking the last period to repeat after `last_at`."""
        periods = np.ceil((at - last_at) / lags).clip(0)
        end = edges[ran[-1] + 1]
        repeated = totals[-1] - np.interp(end - lags, edges, totals)
        return np.asarray(np.interp(at - periods * lags, edges, totals) + periods * repeated)

    def expected(start: Floats | float, stop: Floats | float) -> Floats:
        """The first period has none before it, and is foretold by the one after."""
        shift = np.where(start - lags >= first_at, -lags, lags)
        return np.asarray(until(stop + shift) - until(start + shift)).clip(0)

    starts, stops = edges[ran], edges[ran + 1]
    has_other = (starts - lags.max() >= first_at) | (stops + lags.max() <= last_at)
    is_foretold = expected(starts, stops).max(axis=0)[has_other] > 0
    if known_seconds < HOUR_SECONDS or is_foretold.sum() < len(is_foretold) / 2:
        return None
    # A step hides the gaps within it, which for random arrivals seldom hold more than a few runs.
    hidden = expected(starts[1:], stops[1:]).min(axis=0).clip(0, numbers.FEWEST_RUNS)
    gaps = expected(stops[:-1], starts[1:]).min(axis=0) + hidden
    is_short = stops[1:] - starts[1:] < HOUR_SECONDS
    gaps = np.sort(gaps[is_short] if is_short.sum() >= 3 * numbers.FEWEST_RUNS else gaps).clip(1)
    # The longest in a hundred are left out, so that one outage does not hide the next.
    longest, middle = gaps[-1 - (len(gaps) + 95) // 100], gaps[len(gaps) // 2]
    # Tukey's outer fence, which is tight for a regular class and wide for a random one.
    limit = (longest + 3 * (longest - middle)) * 0.99

    now -= min((now - last_at) / 3, 1.5 * HOUR_SECONDS)
    missed = float(expected(last_at, now).min())
    friday = last_at - (last_at - _FRIDAY_NOON_SECONDS) % WEEK_SECONDS
    weeks = friday + WEEK_SECONDS * np.arange(2)
    midweek = np.clip([weeks + _WEEKEND_SECONDS, weeks + WEEK_SECONDS], last_at, now)
    # Until a whole week is known, one working day stands for another.
    is_seen = period == WEEK_SECONDS or (period and expected(*midweek).sum(axis=1).min() >= limit)
    return Silence(missed >= limit, bool(is_seen), missed)
