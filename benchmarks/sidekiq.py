"""Sidekiq 8's layout in Redis: the baseline for memory and for queries."""

import time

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


def fetch_eight_hours(client):
    now = time.time()
    pipeline = client.pipeline(transaction=False)
    for age in range(480):
        pipeline.hgetall(minute_key(now - age * 60))
    return pipeline.execute()
