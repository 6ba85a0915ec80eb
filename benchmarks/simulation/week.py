"""Draw the runs of 200 classes, one by one, and count them by the minute as a worker would."""

import math
from dataclasses import dataclass, replace

import numpy as np

from histostore.buckets import (
    BUCKET_COUNT,
    FAST_BUCKETS,
    FINE_EDGES_MICROSECONDS,
    UPPER_EDGES_MICROSECONDS,
)
from histostore.storage.schema.tables import JOBS

DAY, WEEK = 1440, 7 * 1440
# Minute 0 is midnight before a Monday.
EPOCH = 1_767_571_200
# The columns of a class's minutes, which are the first fields of a job row.
FAILURES, RETRIES, TOTAL_US, LONGEST_US = (
    JOBS.positions[name] for name in ("failures", "retries", "total_us", "longest_us")
)
# After them come the finer buckets of the runs under 20 ms.
FAST = slice(LONGEST_US + 1, LONGEST_US + 1 + len(FAST_BUCKETS))


@dataclass(frozen=True)
class JobClass:
    """Log-normal run times, of which `slow_share` are `hump_gap` times slower.

    `runs` is the rate a minute by day or, for a class with a `period`, the runs of each turn,
    which are spread over `turn_minutes`. It runs only on its `days` (Monday is 0) and `hours`.
    """

    name: str
    queue: str
    runs: float
    median_seconds: float
    sigma: float
    slow_share: float = 0.0
    hump_gap: float = 1.0
    failure_rate: float = 0.0
    retry_rate: float = 0.0
    night_share: float = 1.0
    period: int = 0
    offset: int = 0
    turn_minutes: int = 1
    sensitivity: float = 1.0
    days: range = range(7)
    hours: range = range(24)


@dataclass(frozen=True)
class Effects:
    """What makes healthy traffic untidy. The defaults have everything."""

    cold_starts: bool = True  # three times slower for two minutes on each worker
    roll_outs: bool = True  # workers are replaced over up to five minutes
    swings: bool = True  # shared, AR(1) at 0.8 a minute, with a deviation of 15%
    slow_minutes: bool = True  # 3% of a class's minutes are three times slower; a third are shared
    ramps: bool = True  # for an hour each morning run time rises by 7% every ten minutes
    bursts: bool = True  # a few times a day a class has ten times its traffic for some minutes
    ramp_period: int = DAY


WEEKDAYS = {"days": range(5)}
OFFICE_HOURS = {**WEEKDAYS, "hours": range(9, 18)}
TIDY = Effects(False, False, False, False, False, False)


@dataclass(frozen=True)
class Fault:
    """From `start` up to `end`, the class is slower, fails more often, or does not run."""

    job_class: str
    start: int
    end: int
    factor: float = 1.0
    failure_rate: float | None = None
    stopped: bool = False
    tail_share: float = 0.0  # of runs that take 50 times as long


def log_uniform(random, low, high):
    return math.exp(random.uniform(math.log(low), math.log(high)))


def any_class(random, name, runs, **traits):
    has_two_humps = random.random() < 0.3
    drawn = JobClass(
        name=name,
        queue=f"queue{random.integers(4)}",
        runs=runs,
        median_seconds=log_uniform(random, 0.005, 5),
        sigma=random.uniform(0.2, 1.2),
        slow_share=random.uniform(0.02, 0.4) if has_two_humps else 0.0,
        hump_gap=log_uniform(random, 5, 50),
        failure_rate=random.choice([0, 0, 0.001, 0.01, 0.05]),
        sensitivity=random.uniform(0.7, 1.3),
    )
    return replace(drawn, **traits)


def application(random, size=200):
    """Return classes that run on demand, poll, run on a schedule, or fan out each night.

    One in six keeps a calendar: weekdays, office hours or Sundays.
    """

    def on_demand(name, **traits):
        runs, night_share = log_uniform(random, 0.2, 120), log_uniform(random, 0.05, 1)
        return any_class(random, name, runs, night_share=night_share, **traits)

    def scheduled(name, period, runs=1, **traits):
        # One that fails for good is a true problem, so these only retry.
        offset = int(random.integers(min(period, 300)))
        timing = {"period": period, "offset": offset, "failure_rate": 0, "retry_rate": 0.02}
        return any_class(random, name, runs, **timing, **traits)

    def fan_out(name):
        minutes = int(random.integers(15, 60))
        return scheduled(name, DAY, minutes * 200, turn_minutes=minutes, queue="bulk")

    kinds = (
        *[("app", on_demand)] * 23,
        *[("weekday", lambda name: on_demand(name, **WEEKDAYS))] * 2,
        *[("office", lambda name: on_demand(name, **OFFICE_HOURS))] * 2,
        ("office-cron", lambda name: scheduled(name, 15, **OFFICE_HOURS)),
        ("weekday-nightly", lambda name: scheduled(name, DAY, **WEEKDAYS)),
        ("sunday", lambda name: scheduled(name, 60, days=range(6, 7))),
        *[("poll", lambda name: on_demand(name, retry_rate=random.uniform(0.5, 0.85)))] * 2,
        *[("cron", lambda name: scheduled(name, int(random.choice([5, 15]))))] * 2,
        *[("hourly", lambda name: scheduled(name, 60))] * 3,
        *[("nightly", lambda name: scheduled(name, DAY))] * 2,
        ("fanout", fan_out),
    )
    chosen = (kinds[number % len(kinds)] for number in range(size))
    return [draw(f"{kind}.Job{number}") for number, (kind, draw) in enumerate(chosen)]


def deploy_times(random, start, end, mean_gap=58):
    """About 25 a day, in minutes, each with half an hour to itself."""
    gaps = 33 + random.exponential(mean_gap - 33, (end - start) // 33)
    times = start + gaps.cumsum()
    return times[times < end - 33].tolist()


def simulate(*arguments, **options):
    return list(each_class(*arguments, **options))


def each_class(random, classes, start, end, effects=None, deploys=(), faults=()):
    """Yield for each class a matrix of the minutes from `start` up to `end` by row fields."""
    effects = effects or Effects()
    minutes = np.arange(start, end)
    shared = np.zeros(len(minutes))
    if effects.swings:
        shared += _swings(random, len(minutes), 0.15)
    if effects.ramps:
        since, period = (minutes - 8 * 60) % effects.ramp_period, effects.ramp_period
        shared += (
            np.interp(since, [0, 60, period * 0.4, period * 0.7], [0, 1, 1, 0]) * 6 * math.log(1.07)
        )
    slow_for_all = random.random(len(minutes)) < 0.01
    cold_share = np.zeros(len(minutes))
    for at in deploys if effects.cold_starts else ():
        for worker_start in at + np.linspace(0, random.uniform(0, 5) * effects.roll_outs, 10):
            overlap = np.minimum(minutes + 1, worker_start + 2) - np.maximum(minutes, worker_start)
            cold_share += np.maximum(overlap, 0) / 10

    for each in classes:
        slowness = shared * each.sensitivity
        if effects.swings:
            slowness = slowness + _swings(random, len(minutes), 0.04)
        failure_rate = each.failure_rate * np.exp(slowness)
        if effects.slow_minutes:
            slowness = slowness + math.log(3) * (
                slow_for_all | (random.random(len(minutes)) < 0.02)
            )
        runs = _runs(random, each, minutes, effects)
        runs *= np.isin(minutes // DAY % 7, each.days) & np.isin(minutes // 60 % 24, each.hours)
        tail_share = np.zeros(len(minutes))
        for fault in (fault for fault in faults if fault.job_class == each.name):
            during = (fault.start <= minutes) & (minutes < fault.end)
            slowness = slowness + during * math.log(fault.factor)
            runs = runs * ~(during & fault.stopped)
            tail_share += during * fault.tail_share
            if fault.failure_rate is not None:
                failure_rate = np.where(during, fault.failure_rate, failure_rate)
        yield count(random, each, runs, slowness, cold_share, failure_rate, tail_share)


def _swings(random, length, deviation):
    memory = 0.8 ** np.arange(40)
    shocks = random.normal(0, deviation * math.sqrt(1 - 0.8**2), length + len(memory) - 1)
    return np.convolve(shocks, memory, "valid")


def _runs(random, each, minutes, effects):
    if each.period:
        # A scheduled run ends up to two minutes late.
        turns = minutes // each.period - minutes[0] // each.period
        late = random.integers(3, size=turns[-1] + 1)[turns]
        into_turn = minutes % each.period - min(each.offset, each.period - 3) - late
        in_turn = (into_turn >= 0) & (into_turn < each.turn_minutes)
        return in_turn * round(each.runs / each.turn_minutes)
    by_day = np.interp(minutes % DAY / 60, [7, 9, 18, 23], [0, 1, 1, 0])
    by_day = by_day * np.where(minutes % WEEK < 5 * DAY, 1, 0.3)
    rate = each.runs * (each.night_share + (1 - each.night_share) * by_day)
    if effects.bursts and each.night_share < 1:
        for first in np.flatnonzero(random.random(len(minutes)) < 3 / DAY):
            rate[first : first + random.integers(2, 11)] *= 10
    return random.poisson(np.minimum(rate, 3000))


def count(random, each, runs, slowness, cold_share, failure_rate, tail_share):
    counted = np.zeros((len(runs), FAST.stop), np.int64)
    counted[:, RETRIES] = random.binomial(runs, each.retry_rate)
    counted[:, FAILURES] = random.binomial(runs - counted[:, RETRIES], np.minimum(failure_rate, 1))
    minute = np.repeat(np.arange(len(runs)), runs - counted[:, RETRIES] - counted[:, FAILURES])
    seconds = each.median_seconds * np.exp(
        random.normal(0, each.sigma, len(minute)) + slowness[minute]
    )
    seconds *= np.where(random.random(len(minute)) < each.slow_share, each.hump_gap, 1)
    seconds *= np.where(random.random(len(minute)) < cold_share[minute], 3, 1)
    if tail_share.any():
        seconds *= np.where(random.random(len(minute)) < tail_share[minute], 50, 1)
    run_us = np.rint(seconds * 1e6).astype(np.int64)
    cells = minute * BUCKET_COUNT + np.searchsorted(UPPER_EDGES_MICROSECONDS, run_us, "right")
    counted[:, :BUCKET_COUNT] = np.bincount(cells, minlength=len(runs) * BUCKET_COUNT).reshape(
        -1, BUCKET_COUNT
    )
    is_fast, width = run_us < UPPER_EDGES_MICROSECONDS[0], len(FAST_BUCKETS)
    fine = np.searchsorted(FINE_EDGES_MICROSECONDS, run_us[is_fast], "right")
    cells = minute[is_fast] * width + fine
    counted[:, FAST] = np.bincount(cells, minlength=len(runs) * width).reshape(-1, width)
    counted[:, TOTAL_US] = np.bincount(minute, run_us, len(runs))
    np.maximum.at(counted[:, LONGEST_US], minute, run_us)
    return counted
