"""Writers are killed between any two commands, also while they fold. Nothing counts twice."""

import json
from collections import Counter

import pytest

from histostore.storage.schema.tables import JOBS
from tests.support.programs import run_program
from tests.support.waiting import wait_until

WRITERS = """
import hashlib, json, os, random, signal, time
from histostore import settings
from histostore.storage.write import batches
from histostore.storage.write import fold
from histostore.storage import scripts
from histostore.storage.connection import Connection
from histostore.storage.write.writer import Writer
from tests.support.rows import rows_of

# A fold then takes several pages, several calls for each shard and several passes.
batches._WEIGHT_PER_CALL, fold._BATCHES_PER_ROUND_TRIP, fold._ROWS_PER_FOLD = 40, 2, 200

# With a lease of 10 ms, nobody waits for the dead, and the living often fold at the same time.
# And a script call admits only three batches.
script = scripts._script
hasty = script("inbox")[1].replace(b"= 1e6,", b"= 1e4,").replace(b"32, 100,", b"32, 3,")
assert b"= 1e4," in hasty and b"32, 3," in hasty
scripts._script = lambda n: (hashlib.sha1(hasty).hexdigest(), hasty) if n == "inbox" else script(n)

def write(chance):
    round_trip, fate = Connection._round_trip, chance.randrange(1, 120)

    def mortal_round_trip(connection, commands):
        nonlocal fate
        commands = list(commands)
        replies = round_trip(connection, commands[:fate])
        # A batch has arrived. This is what the test expects to find.
        if unsent and commands[0][0] == "ZADD" and not isinstance(replies[0], Exception):
            os.write(1, json.dumps(unsent).encode() + b"\\n")
            unsent.clear()
        if (fate := fate - len(commands)) <= 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return replies

    Connection._round_trip = mortal_round_trip
    writer = Writer(settings.current(), print)
    while True:
        unsent = [(f"job{n}", chance.random() < 0.2) for n in chance.sample(range(60), 30)]
        rows = rows_of(
            (name, 0.002, "failure" if failed else "success", time.time() - chance.choice((0, 60)))
            for name, failed in unsent
        )
        is_urgent = chance.random() < 0.3
        [call] = writer.seal(rows, [])
        # Some batches are sent again, as after a lost reply, even when they have been folded.
        while not call.is_confirmed:
            writer.send([call], [], is_urgent=is_urgent)
            writer.catch_up() if is_urgent else writer.fold_if_due()
            call.is_confirmed, is_urgent = chance.random() < 0.7, chance.random() < 0.3

for generation in range(10):
    for number in range(3):
        if not os.fork():
            write(random.Random(f"{SEED} {generation} {number}"))
    assert [os.wait()[1] for _ in range(3)] == [signal.SIGKILL] * 3
"""


@pytest.mark.parametrize("seed", [1, 2])
def test_each_run_that_reached_redis_counts_once(seed, worker_env, metrics):
    env = {**worker_env, "HISTOSTORE_FLUSH_INTERVAL": "0.01"}
    lines = run_program(f"SEED = {seed}{WRITERS}", env).stdout.splitlines()
    runs = [run for line in lines for run in json.loads(line)]
    sent, failed = Counter(name for name, _ in runs), sum(failed for _, failed in runs)

    def stored(period):
        return {job.job_class: job.executions for job in metrics.jobs(period=period).jobs}

    # No worker is left, so the reader folds the rest.
    wait_until(lambda: sum(stored("5m").values()) >= len(runs), "the last batches")
    assert stored("5m") == stored("72h") == sent
    assert {
        names[0]: sums["wait_count"] for names, sums in metrics._store.snapshot().totals(JOBS)
    } == sent
    errors = metrics.errors()
    assert (sum(error.count for error in errors.errors), errors.warnings) == (failed, ())
    assert metrics.jobs().warnings == ()
