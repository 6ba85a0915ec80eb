"""Classes to simulate, and a way to record chosen outcomes."""

import time
from dataclasses import replace

import histostore
from benchmarks.simulation.week import DAY, JobClass

BUSY = JobClass("busy", "default", runs=40, median_seconds=0.3, sigma=0.5, failure_rate=0.01)
NIGHTLY = JobClass("nightly", "default", 1, 60, 0.2, period=DAY, offset=120)
HOURLY = replace(NIGHTLY, name="hourly", period=60, offset=5)


def now():
    """The fixture `still_clock` replaces this."""
    return time.time()


def kinds(problems):
    return [(each.kind, each.subject) for each in problems]


def record_minutes(job_class, at, minutes, outcomes, **figures):
    """Record so many of each outcome, or failures with that error, in minutes counted from `at`."""
    for minute in minutes:
        for outcome, count in outcomes.items():
            is_error = isinstance(outcome, Exception)
            end = {"outcome": "failure", "error": outcome} if is_error else {"outcome": outcome}
            for _ in range(count):
                histostore.record(job_class, 1, at=at + minute * 60 + 1, **end, **figures)
    assert histostore.flush(timeout=60)
