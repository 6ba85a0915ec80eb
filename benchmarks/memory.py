"""Redis memory, beside Sidekiq 8's layout holding the same runs with no cost, id or error."""

import random
import time
from itertools import chain

from benchmarks import sidekiq, workload
from benchmarks.measuring import Figure
from tests.support.servers import RedisServer


def busy_classes(server):
    names = workload.class_names(200)
    # Only coarser rows outlive the ninth hour, so a few minutes can stand for each step.
    older = chain(
        workload.busy_minutes(names, range(539, 479, -1)), workload.busy_steps(names, 10, 4320, 540)
    )
    oldest = workload.busy_steps(names, 60, 15 * 1440, 4320)
    workload.configure(server, insights=True)
    with RedisServer() as baseline:
        empty = _used_megabytes(server), _used_megabytes(baseline)
        recent = workload.busy_minutes(names, range(479, -1, -1))
        ours, theirs = _fill(server, baseline, recent, empty)
        work = "200 classes, every minute, for {}, against Sidekiq's layout for {}"
        yield Figure(work.format("8 hours", "8 hours"), ours, "MB", theirs, at_most=0.7)
        _, theirs = _fill(server, baseline, older, empty)
        ours, _ = _fill(server, baseline, oldest, empty, theirs=False)
        yield Figure(work.format("15 days", "72 hours"), ours, "MB", theirs, at_most=1)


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


def _fill(server, baseline, batches, empty, with_ids=True, theirs=True):
    # One flush for each minute: how a key grows decides how much Redis allocates for it.
    for runs in batches:
        workload.record_with_cost(runs, with_ids)
        workload.flush()
        sidekiq.write(baseline.client, runs if theirs else [])
    return _used_megabytes(server) - empty[0], _used_megabytes(baseline) - empty[1]


def _used_megabytes(server):
    # Redis keeps latency histograms, and the arguments of slow commands. Those are no data.
    server.client.slowlog_reset()
    server.client.config_resetstat()
    memory = server.client.info("memory")
    return (memory["used_memory"] - memory["mem_clients_normal"]) / 1e6
