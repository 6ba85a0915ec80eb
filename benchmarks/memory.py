"""Redis memory, beside Sidekiq 8's layout holding the same runs with no cost, id or error."""

import random
import time

from benchmarks import sidekiq, workload
from benchmarks.measuring import Figure
from tests.support.servers import RedisServer


def busy_classes(server):
    names = workload.class_names(200)
    recent = workload.busy_minutes(names, range(479, -1, -1))
    # Only 10-minute rows outlive the ninth hour, so one minute in ten leaves the same data.
    older = workload.busy_minutes(names, [*range(4319, 540, -10), *range(539, 479, -1)])
    stages = (("8 hours", recent), ("72 hours", older))
    workload.configure(server, insights=True)
    with RedisServer() as baseline:
        empty = _used_megabytes(server), _used_megabytes(baseline)
        for age, batches in stages:
            ours, theirs = _fill(server, baseline, batches, empty)
            work = f"200 classes, every minute, after {age}, against Sidekiq's layout"
            yield Figure(work, ours, "MB", theirs, at_most=0.75)


def hourly_classes(server):
    names = workload.class_names(1500)
    chance = random.Random(0)
    now = time.time()
    batches = (
        [
            workload.Run(name, workload.run_seconds(chance), "success", now - age * 60)
            for name in names[age % 60 :: 60]
        ]
        for age in range(479, -1, -1)
    )
    workload.configure(server, insights=True)
    with RedisServer() as baseline:
        empty = _used_megabytes(server), _used_megabytes(baseline)
        ours, theirs = _fill(server, baseline, batches, empty, with_ids=False)
    workload.check_stored(len(names) * 8, "9h")
    work = "1,500 classes, hourly for 8 hours, against Sidekiq's layout"
    yield Figure(work, ours, "MB", theirs, at_most=1.25)


def _fill(server, baseline, batches, empty, with_ids=True):
    # One flush for each minute: how a key grows decides how much Redis allocates for it.
    for runs in batches:
        workload.record_with_cost(runs, with_ids)
        workload.flush()
        sidekiq.write(baseline.client, runs)
    return _used_megabytes(server) - empty[0], _used_megabytes(baseline) - empty[1]


def _used_megabytes(server):
    # Redis 7 keeps a latency histogram for each kind of command that it has seen. That is no data.
    server.client.config_resetstat()
    memory = server.client.info("memory")
    return (memory["used_memory"] - memory["mem_clients_normal"]) / 1e6
