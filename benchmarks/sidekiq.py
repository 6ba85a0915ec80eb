"""Sidekiq 8's layout in Redis: the baseline for memory, for flushes and for queries."""

import time
from collections import Counter, defaultdict
from itertools import chain

from histostore.buckets import bucket_of

MINUTE_KEEP_SECONDS = 8 * 3600
TEN_MINUTE_KEEP_SECONDS = 72 * 3600


def minute_key(at):
    return time.strftime("j|%y%m%d|%H:%M", time.gmtime(at))


def write(client, runs):
    now = time.time()
    pipeline = client.pipeline(transaction=False)
    expiries = {}
    for run in runs:
        # Without its last digit, a minute's key names the ten minutes around it.
        hashes = {minute_key(run.at)[:-1]: TEN_MINUTE_KEEP_SECONDS}
        is_recent = now - run.at < MINUTE_KEEP_SECONDS
        if is_recent:
            hashes[minute_key(run.at)] = MINUTE_KEEP_SECONDS
        succeeded = run.outcome == "success"
        amounts = {"p": 1, "ms": round(run.seconds * 1000)} if succeeded else {"p": 1, "f": 1}
        for key in hashes:
            for field, amount in amounts.items():
                pipeline.hincrby(key, f"{run.job_class}|{field}", amount)
        if is_recent and succeeded:
            moment = time.gmtime(run.at)
            key = f"h|{run.job_class}-{moment.tm_mday}-{moment.tm_hour}:{moment.tm_min}"
            counter = f"#{bucket_of(run.seconds)}"
            pipeline.execute_command("BITFIELD", key, "INCRBY", "u16", counter, 1)
            expiries[key] = MINUTE_KEEP_SECONDS
        expiries |= hashes
    for key, seconds in expiries.items():
        pipeline.expire(key, seconds)
    pipeline.execute()


def flush(client, runs):
    """Send what one Sidekiq process does for the runs since its last flush: three pipelines."""
    histograms, amounts = defaultdict(Counter), Counter()
    for run in runs:
        amounts[f"{run.job_class}|p"] += 1
        amounts[f"{run.job_class}|ms"] += round(run.seconds * 1000)
        histograms[run.job_class][bucket_of(run.seconds)] += 1
    now = time.time()
    moment, pipeline = time.gmtime(now), client.pipeline(transaction=False)
    for job_class, counts in histograms.items():
        key = f"h|{job_class}-{moment.tm_mday}-{moment.tm_hour}:{moment.tm_min}"
        increments = (("INCRBY", "u16", f"#{bucket}", n) for bucket, n in counts.items())
        pipeline.execute_command("BITFIELD", key, "OVERFLOW", "SAT", *chain(*increments))
        pipeline.expire(key, MINUTE_KEEP_SECONDS)
    pipeline.execute()
    for key, seconds in (
        (minute_key(now), MINUTE_KEEP_SECONDS),
        (minute_key(now)[:-1], TEN_MINUTE_KEEP_SECONDS),
    ):
        for field, amount in amounts.items():
            pipeline.hincrby(key, field, amount)
        pipeline.expire(key, seconds)
        pipeline.execute()


def fetch_eight_hours(client):
    now = time.time()
    pipeline = client.pipeline(transaction=False)
    for age in range(480):
        pipeline.hgetall(minute_key(now - age * 60))
    return pipeline.execute()
