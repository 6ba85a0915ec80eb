"""A plain model of what the reports must say, and seeded runs to feed it.

It shares no code with the package: the edges and the arithmetic are written out again.
"""

import math
import random
import time
from collections import defaultdict
from dataclasses import asdict, dataclass

import pytest

import histostore

EDGES_MS = (
    20, 30, 45, 65, 100, 150, 225, 335, 500, 750, 1100, 1700, 2500, 3800, 5750, 8500,
    13000, 20000, 30000, 45000, 65000, 100000, 150000, 225000, 335000,
)  # fmt: skip
CLASSES = ("App::Job", "a|b", "a", "{x}", "a/b", " two  words ", "Отчёт", "🚀", "<b>\n\x00*")
QUEUES = ("default", "b|default", "почта")
COST_FIGURES = ("mean_cpu_seconds", "cpu_share", "peak_memory_bytes", "heap_growth_bytes")


@dataclass(frozen=True)
class Run:
    job_class: str
    seconds: float
    queue: str
    outcome: str
    at: float
    wait_seconds: float | None
    cpu_seconds: float | None
    peak_memory_bytes: int | None
    heap_growth_bytes: int | None


def random_runs(seed, count, span_seconds):
    """Return runs in no order, bunched into shared minutes, many on a bucket's edge."""
    chance = random.Random(seed)
    now = time.time()
    minutes = [(now - 60 - chance.uniform(0, span_seconds)) // 60 * 60 for _ in range(25)]

    def sometimes(value):
        return value if chance.random() < 0.6 else None

    def microseconds():
        if chance.random() < 0.3:
            return chance.choice((0, chance.choice(EDGES_MS) * 1000 + chance.choice((-1, 0, 1))))
        return round(10 ** chance.uniform(1, 10))

    return [
        Run(
            job_class=chance.choice(CLASSES),
            seconds=(run_us := microseconds()) / 1e6,
            queue=chance.choice(QUEUES),
            outcome=chance.choices(("success", "failure", "retry"), (6, 2, 1))[0],
            at=chance.choice(minutes) + chance.choice((0, 59.999, chance.uniform(0, 59))),
            wait_seconds=sometimes(chance.randint(-2_000_000, 30_000_000) / 1e6),
            cpu_seconds=sometimes(chance.randint(0, run_us) / 1e6),
            peak_memory_bytes=sometimes(chance.choice((0, chance.randint(1, 2**36)))),
            heap_growth_bytes=sometimes(chance.choice((0, chance.randint(-(2**33), 2**33)))),
        )
        for _ in range(count)
    ]


def record_all(runs, flushes=4):
    """Record the runs over several flushes, so that Redis has to merge into existing rows."""
    for part in range(flushes):
        for run in runs[part::flushes]:
            histostore.record(**asdict(run))
        assert histostore.flush(timeout=60)


def grouped(runs, key):
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def bucket(seconds):
    return sum(round(seconds * 1e6) >= edge * 1000 for edge in EDGES_MS)


def histogram(runs):
    buckets = [bucket(run.seconds) for run in runs if run.outcome == "success"]
    return [buckets.count(index) for index in range(26)]


def mean(values):
    return math.fsum(values) / len(values) if values else None


def known(runs, figure):
    return [getattr(run, figure) for run in runs if getattr(run, figure) is not None]


def assert_summarises(document, runs, insights):
    by_outcome = grouped(runs, lambda run: run.outcome)
    successes = by_outcome["success"]
    times = sorted(run.seconds for run in successes)
    exact = {
        "executions": len(runs),
        "successes": len(successes),
        "failures": len(by_outcome["failure"]),
        "retries": len(by_outcome["retry"]),
        "max_seconds": max(times, default=None),
    }
    close = {
        "total_seconds": math.fsum(times),
        "mean_seconds": mean(times),
        "mean_wait_seconds": mean([max(wait, 0) for wait in known(runs, "wait_seconds")]),
    }
    if insights:
        cpu, growth = known(successes, "cpu_seconds"), known(successes, "heap_growth_bytes")
        cpu_run_seconds = sum(run.seconds for run in successes if run.cpu_seconds is not None)
        exact["peak_memory_bytes"] = max(known(successes, "peak_memory_bytes"), default=None)
        exact["heap_growth_bytes"] = sum(growth) if growth else None
        close["mean_cpu_seconds"] = mean(cpu)
        close["cpu_share"] = sum(cpu) / cpu_run_seconds if cpu_run_seconds else None
    else:
        assert not document.keys() & COST_FIGURES
    assert {name: document[name] for name in exact} == exact
    assert {name: document[name] for name in close} == {
        name: None if value is None else pytest.approx(value, rel=1e-12, abs=1e-9)
        for name, value in close.items()
    }

    for percent in (50, 95, 99):
        estimate = document[f"p{percent}_seconds"]
        if times:
            true_value = times[math.ceil(len(times) * percent / 100) - 1]
            assert bucket(estimate) == bucket(true_value)
            assert estimate <= times[-1]
        else:
            assert estimate is None
