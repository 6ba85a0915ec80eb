"""The runs that the benchmarks record."""

import random
import time
import uuid
from collections import Counter
from itertools import chain
from typing import NamedTuple

import histostore
from histostore.storage.schema.lines import SampledPlace


class Run(NamedTuple):
    job_class: str
    seconds: float
    outcome: str
    at: float


def configure(server, **settings):
    """Record into this server. Unless told otherwise, only `flush()` writes."""
    histostore.configure(server.url, **{"flush_interval": "1h", **settings})


def flush():
    assert histostore.flush(timeout=600), "the flush failed"


def class_names(count):
    return [f"billing.tasks.SendInvoiceEmail{number:05}" for number in range(count)]


def run_seconds(chance):
    """Draw a skewed time: the median is 135 ms, and one run in twenty takes over 1.6 s."""
    return chance.lognormvariate(-2, 1.5)


def busy_minutes(names, minutes_ago, outcomes=("success", "failure"), seed=0):
    """Yield, for each of the minutes, a list with a run of each outcome for each class.

    Every second class has only the successes. If all 200 failed, Sidekiq's hashes would outgrow
    Redis's compact encoding, which would flatter the comparison.
    """
    chance = random.Random(seed)
    now = time.time()
    for age in minutes_ago:
        yield [
            Run(name, run_seconds(chance), outcome, now - age * 60)
            for position, name in enumerate(names)
            for outcome in outcomes
            if outcome == "success" or position % 2
        ]


def busy_steps(names, step_minutes, oldest, newest):
    """Yield, for each step between these ages in minutes, runs that leave a busy step's rows.

    Three minutes give every kind of error. The others add only their chance of a run under 20 ms.
    """
    chance, now = random.Random(0), int(time.time() // 60)
    for age in range(oldest - (oldest - now) % step_minutes, newest, -step_minutes):
        runs = [*chain(*busy_minutes(names, range(age, age - len(ERRORS), -1), seed=age))]
        others = range(step_minutes - len(ERRORS))
        fast = [name for name in names if min(run_seconds(chance) for _ in others) < 0.02]
        yield [*runs, *(Run(name, 0.01, "success", runs[0].at) for name in fast)]


def deep_error(kind=ValueError, frames=30):
    """Return an exception whose traceback has this many frames."""

    def descend(depth):
        if depth == frames:
            raise kind("order 1234 has no address")
        descend(depth + 1)

    try:
        descend(2)
    except kind as error:
        return error


ERRORS = [deep_error(kind) for kind in (ValueError, KeyError, TimeoutError)]


PLACES = [
    SampledPlace(
        *(f"billing/services/module_{n % 9}.py", str(40 + 7 * n), f"load_invoice_part_{n}"),
        *("billing/tasks.py", str(20 + n % 6), "send_invoice_email", "django"),
        f"{n * 40_503 % 65_536:x}",
    ).name
    for n in range(40)
]
_PLACE_WEIGHTS = [1 / rank**1.5 for rank in range(1, len(PLACES) + 1)]


def samples(chance, count):
    """Draw a tally of places, of which the first has 43%."""
    counts = Counter(chance.choices(PLACES, _PLACE_WEIGHTS, k=count))
    return {place: [own, 200 * own] for place, own in counts.items()}


def record_with_cost(runs, with_ids=True):
    """Record with a wait, cost and a UUID. A class's failures take three kinds of error in turn."""
    for run in runs:
        histostore.record(
            run.job_class,
            run.seconds,
            outcome=run.outcome,
            wait_seconds=0.25,
            cpu_seconds=run.seconds / 2,
            peak_memory_bytes=180_000_000,
            heap_growth_bytes=4096,
            at=run.at,
            job_id=uuid.uuid4() if with_ids else None,
            error=None if run.outcome == "success" else ERRORS[int(run.at // 60) % 3],
        )


def check_stored(executions, period="1h"):
    """Refuse a figure whose runs did not all reach Redis."""
    stored = sum(queue.executions for queue in histostore.Metrics().queues(period=period).queues)
    assert stored == executions, f"{stored:,} runs were stored, of {executions:,}"
