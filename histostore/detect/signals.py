"""The signals that are watched. Each is an amount divided by a count, on a scale of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from histostore.detect import numbers
from histostore.detect.sums import Floats, Sums
from histostore.query import formats


class Size(NamedTuple):
    """The least change that matters: by a factor, and by a gap in the signal's own unit."""

    factor: float
    gap: float


@dataclass(frozen=True)
class Scale:
    """`stabilise` maps an amount and a count to a value whose variance is about 1 / count.

    `natural` turns a mean into the signal's own unit, and `ratio` into what factors apply to.
    """

    stabilise: Callable[[Floats, Floats], Floats]
    natural: Callable[[Floats], Floats]
    ratio: Callable[[Floats], Floats]
    show: Callable[[float], str]
    unknown_movement: float
    problem: Size
    deploy: Size


_SMALLEST_SECONDS = 0.0005
# The mean of logarithms gives the geometric mean, which a long tail does not sway.
LOG_TIME = Scale(
    lambda logs, runs: logs / runs,
    np.exp,
    np.exp,
    formats.duration,
    numbers.UNKNOWN_MOVEMENT,
    Size(numbers.SLOW_FACTOR, _SMALLEST_SECONDS),
    Size(numbers.DEPLOY_FACTOR, _SMALLEST_SECONDS),
)
MEAN_TIME = replace(
    LOG_TIME,
    stabilise=lambda seconds, runs: np.log(seconds / runs + _SMALLEST_SECONDS / 10),
    natural=np.asarray,
    ratio=lambda seconds: seconds + _SMALLEST_SECONDS / 10,
)
# Anscombe's transforms, for binomial and for Poisson counts.
SHARE = Scale(
    lambda hits, runs: 2 * np.arcsin(np.sqrt(np.minimum((hits + 3 / 8) / (runs + 3 / 4), 1))),
    np.asarray,
    lambda share: (share + 0.001) / (1.001 - share),
    formats.share,
    numbers.PRECISION,
    Size(numbers.LARGE_FACTOR, numbers.PROBLEM_SHARE_GAP),
    Size(numbers.RECOVERED_FACTOR, numbers.DEPLOY_SHARE_GAP),
)
RATE = Scale(
    lambda runs, minutes: 2 * np.sqrt((runs + 3 / 8) / minutes),
    np.asarray,
    lambda rate: rate + 0.001,
    lambda rate: f"{rate:,.1f}".removesuffix(".0"),
    numbers.UNKNOWN_MOVEMENT,
    *[Size(numbers.LARGE_FACTOR, 1)] * 2,
)
_LARGE_SHARE = replace(SHARE, deploy=SHARE.problem)
_LONG_WAIT = replace(MEAN_TIME, deploy=Size(numbers.LARGE_FACTOR, 1))


@dataclass(frozen=True, eq=False)
class Signal:
    """`amount` and `count` name columns to add up; with no `count`, it is a rate a minute.

    `problem` is the kind that a lasting rise makes, and `notice` the kind of notice where it makes
    none. `metric` is the figure that regresses at a deploy; without one, a deploy gets the notice.
    """

    name: str
    scale: Scale
    amount: tuple[str, ...]
    count: tuple[str, ...]
    change: str  # how a change is worded
    problem: Literal["slow", "failing"] | None = None
    metric: str | None = None
    notice: Literal["expected", "waiting", "more_runs"] | None = None


_SUCCESSES, _RAN = ("successes",), ("successes", "errors", "expected")
# Of those that make one kind of problem or regress in one metric, the first that changed is told.
SIGNALS = TIME, TAIL, CPU, ERRORS, FAILURES, LOGGED, SKIPPED, _, _, WAIT, TRAFFIC = (
    Signal("time", LOG_TIME, ("logs",), _SUCCESSES, "typical time {}", "slow", "run_time"),
    Signal("tail", _LARGE_SHARE, ("tail",), _SUCCESSES, "very slow runs {}", "slow", "run_time"),
    Signal("cpu", MEAN_TIME, ("cpu_seconds",), ("cpu_runs",), "CPU {}", None, "mean_cpu_seconds"),
    Signal(
        "errors", SHARE, ("errors",), ("successes", "errors"),
        "failure rate {}", "failing", "failure_rate",
    ),
    Signal(
        "failures", SHARE, ("failures",), ("successes", "failures"),
        "final failure rate {}", "failing", "failure_rate",
    ),
    Signal(
        "logged", SHARE, ("logged",), ("watched",),
        "successes that logged an error {}", "failing", "logged_share",
    ),
    Signal(
        "skipped", _LARGE_SHARE, ("skipped",), ("successes", "failures", "skipped"),
        "skipped jobs {}", "failing", "skipped_share",
    ),
    Signal(
        "expected", _LARGE_SHARE, ("expected",), _RAN,
        "expected failures and retries {}", notice="expected",
    ),
    Signal(
        "expected_logs", _LARGE_SHARE, ("expected_logs",), ("watched",),
        "successes that logged an expected error {}", notice="expected",
    ),
    Signal("wait", _LONG_WAIT, ("wait_seconds",), ("wait_runs",), "wait {}", notice="waiting"),
    Signal("traffic", RATE, (*_RAN, "skipped"), (), "{} runs a minute", notice="more_runs"),
)  # fmt: skip
EXPECTED = tuple(each for each in SIGNALS if each.notice == "expected")


@dataclass(frozen=True)
class Track:
    """One signal of one class, or of many with a row for each.

    `variance` is that of a single run. The `swings` that all classes share are out of `amounts`.
    """

    signal: Signal
    edges: Floats
    amounts: Floats
    counts: Floats
    variance: Floats
    swings: Floats

    @classmethod
    def read(cls, signal: Signal, sums: Sums, swings: Floats | None = None) -> Track:
        amounts = sums.total(*signal.amount)
        if signal.count:
            counts = sums.total(*signal.count)
        else:
            counts = np.diff(sums.edges) / 60 * (amounts.cumsum(axis=-1) > 0)
        variance, no_swings = np.ones((*amounts.shape[:-1], 1)), np.zeros(len(sums.edges) - 1)
        if signal is not TIME:
            return cls(signal, sums.edges, amounts, counts, variance, no_swings)
        swings = no_swings if swings is None else swings
        return cls(TIME, sums.edges, amounts - counts * swings, counts, _run_variance(sums), swings)

    def of(self, row: int | np.ndarray) -> Track:
        amounts, counts = self.amounts[row].astype(float), self.counts[row].astype(float)
        return replace(self, amounts=amounts, counts=counts, variance=self.variance[row])

    def distance(self, amounts: Floats, counts: Floats, mean: Floats | float) -> Floats:
        """How far the amounts lie above what that mean would give, on the stabilised scale."""
        stabilise, counts = self.signal.scale.stabilise, np.maximum(counts, 1e-9)
        return stabilise(amounts, counts) - stabilise(mean * counts, counts)

    def step_at(self, at: float) -> int:
        """Return the step that holds this instant, or the first."""
        return max(int(self.edges.searchsorted(at, "right")) - 1, 0)

    def mean(self, steps: slice | np.ndarray) -> float:
        return float(self.amounts[steps].sum() / max(self.counts[steps].sum(), 1e-9))


def _run_variance(sums: Sums) -> Floats:
    """Pool the variance within steps. A class with one run a step has only that between them."""

    def total(values: Floats) -> Floats:
        return np.asarray(values.sum(axis=-1, keepdims=True, dtype=float))

    runs, logs = sums["successes"], sums["logs"]
    mean = total(logs) / total(runs).clip(1)
    between = total((logs - runs * mean) ** 2 / runs.clip(1)) / (total(runs) - 1).clip(1)
    pooled = (total(sums["squares"]) + 5 * between) / (total((runs - 1).clip(0)) + 5)
    return np.asarray(pooled + numbers.PRECISION**2)
