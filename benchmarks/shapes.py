"""Jobs that compute, wait for a query and wait for an API, and time those three themselves."""

import asyncio
import time
from collections import Counter

import histostore


def compute(seconds):
    ends_at = time.perf_counter() + seconds
    while time.perf_counter() < ends_at:
        pass


def query(seconds):
    time.sleep(seconds)


def call_api(seconds):
    time.sleep(seconds)


def job(seconds, spent, order):
    for step, share in order:
        began = time.perf_counter()
        step(share * seconds)
        spent[step.__name__] += time.perf_counter() - began


COMPUTES_FIRST = (compute, 0.4), (query, 0.45), (call_api, 0.15)
COMPUTES_LAST = COMPUTES_FIRST[::-1]


def run_for(name, job_seconds, seconds, order=COMPUTES_FIRST):
    """Return the seconds that each step really took."""
    spent, ends_at = Counter(), time.monotonic() + seconds
    while time.monotonic() < ends_at:
        with histostore.track(name):
            job(job_seconds, spent, order)
    return spent


async def run_coroutines_for(name, job_seconds, seconds):
    spent, ends_at = Counter(), time.monotonic() + seconds

    async def query():
        await asyncio.sleep(0.6 * job_seconds)

    @histostore.track(name)
    async def job():
        began = time.perf_counter()
        compute(0.4 * job_seconds)
        spent["compute"] += (computed := time.perf_counter()) - began
        await query()
        spent["query"] += time.perf_counter() - computed

    while time.monotonic() < ends_at:
        await job()
    return spent


def worst_error(name, spent):
    """Return the largest error of a share in points, and the number of samples."""
    assert histostore.flush(30)
    profile, sampled = histostore.Metrics().profile(name), Counter()
    for place in profile.places:
        sampled[place.location.function if place.location else "compute"] += place.share
    errors = (abs(sampled[step] - spent[step] / spent.total()) for step in {*spent, *sampled})
    return 100 * max(errors), profile.samples
