"""What a fleet's flushes cost Redis, with real writers at their real pace."""

import contextlib
import os
import random
import resource
import tempfile
import threading
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import Manager, get_context
from pathlib import Path

import redis

import histostore
from benchmarks import sidekiq, workload
from benchmarks.measuring import Figure
from histostore import settings
from histostore.journal.files import directory
from histostore.journal.records import details_of
from histostore.process.live import WorkerInfo
from histostore.process.runtime import Role, Runtime
from histostore.storage.schema.live import Waiting
from tests.support.servers import RedisServer
from tests.support.topologies import cluster

CLASSES = workload.class_names(200)
INTERVAL_SECONDS = settings.Settings().flush_interval
# A whole minute, since the first write of each minute costs both sides more.
WARM_UP_FLUSHES, MEASURED_FLUSHES = 8, 12
# Starting a thousand runtimes at once would be more than two cores can do.
STARTING_FLUSHES = 6
PROCESSES = 4
FAILING_SHARE = 0.02
# Workers, series in each flush, and the most Redis CPU allowed against Sidekiq's.
FLEETS = ((10, 3, None), (100, 3, 1.0), (100, 20, 0.6), (1000, 20, 0.3))


def against_sidekiq(server):
    for workers, series, at_most in FLEETS:
        yield from _measure(server.url, [server], workers, series, at_most)


def with_a_reader(server):
    """A reader folds sooner than workers do, so one that never pauses is the dearest case."""
    for workers, series, _ in FLEETS[:3]:
        at_most = 0.8 if (workers, series) == (100, 3) else None
        yield from _measure(server.url, [server], workers, series, at_most, is_watched=True)


def on_a_cluster(server):
    with cluster() as servers:
        yield from _measure(servers.url, servers.nodes, 1000, 20)


def _measure(url, nodes, workers, series, at_most=None, *, is_watched=False):
    namespace, work = f"fleet{workers}x{series}", f"{workers:,} workers x {series} series"
    histostore.configure(url, namespace=namespace, flush_interval="1h")
    # With an hour behind them, the keys have their usual size.
    for runs in workload.busy_minutes(CLASSES, range(60, 0, -1), ("success",)):
        workload.record_with_cost(runs)
    workload.flush()
    metrics = histostore.Metrics()
    histostore.report_exit("shutdown")  # while the server is there to free the guard
    with contextlib.ExitStack() as stack:
        theirs = stack.enter_context(RedisServer())
        # Redis uses some CPU with no client at all.
        servers = [theirs, stack.enter_context(RedisServer()), *nodes]
        for each in servers:
            # At its usual ten ticks a second, that varies by more than ten workers cost.
            each.client.config_set("hz", 1)
        ready = stack.enter_context(Manager()).Barrier(PROCESSES + 1)
        pool = stack.enter_context(ProcessPoolExecutor(PROCESSES, get_context("spawn")))
        share = partial(_run_workers, url, namespace, theirs.url, workers, series, ready)
        results = pool.map(share, range(PROCESSES))
        ready.wait(300)
        time.sleep(WARM_UP_FLUSHES * INTERVAL_SECONDS)
        before, started = [*map(_cpu_seconds, servers)], time.monotonic()
        while time.monotonic() < started + MEASURED_FLUSHES * INTERVAL_SECONDS:
            time.sleep(INTERVAL_SECONDS)
            if is_watched:
                metrics.deploys()
        sidekiq_cores, idle_cores, *cores = (
            (_cpu_seconds(each) - earlier) / (time.monotonic() - started)
            for each, earlier in zip(servers, before, strict=True)
        )
        run_counts, sender_shares = zip(*results, strict=True)
    workload.check_stored(60 * len(CLASSES) + sum(run_counts), "2h")
    ours = [100 * (each - idle_cores) for each in cores]
    baseline = 100 * (sidekiq_cores - idle_cores)
    yield Figure(f"{work}, Redis CPU", sum(ours), "% of a core", baseline, at_most=at_most)
    if len(nodes) > 1:
        yield Figure(f"the busiest of {len(nodes)} primaries", max(ours), "% of a core")
    shares = [100 * each for own in sender_shares for each in own]
    yield Figure("a sender thread, on average", sum(shares) / len(shares), "% of a core")
    yield Figure("the busiest sender thread", max(shares), "% of a core")


def _cpu_seconds(server):
    """Unlike INFO, this asks nothing of the server, and counts in nanoseconds."""
    threads = Path(f"/proc/{server.process.pid}/task").glob("*/schedstat")
    return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


class _Broker:
    def queue_names(self):
        return ["default"]

    def measure(self, queues):
        return dict.fromkeys(queues, Waiting(3, 0, 0.2))


def _run_workers(url, namespace, sidekiq_url, workers, series, ready, process):
    """Each worker is a whole runtime, with its own threads, writer id and status."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    chance = random.Random(process)
    own = settings.load(url=url, namespace=namespace, release="v1")
    if "+cluster" in url:
        # A cluster client takes so long to make that one for each worker would starve the rest.
        own = replace(
            own,
            client=redis.RedisCluster.from_url(
                url.replace("+cluster", ""), max_connections=workers, protocol=2
            ),
        )
    info = WorkerInfo("", lambda: ["default"], lambda: 4, broker=_Broker())
    fleet, hosts = [], tempfile.TemporaryDirectory(dir=directory())
    for number in range(process, workers, PROCESSES):
        # Each has a host's folder to itself, or it would list all the others' journals.
        os.environ["TMPDIR"] = tempfile.mkdtemp(dir=hosts.name)
        runtime = Runtime(own, Role(replace(info, name=f"celery@worker-{number}")))
        runtime.live.worker_id = number + 1
        fleet.append((chance.uniform(0, INTERVAL_SECONDS), runtime, redis.from_url(sidekiq_url)))
    fleet.sort(key=lambda worker: worker[0])
    ready.wait(300)
    started, run_count, flushes = time.monotonic(), 0, WARM_UP_FLUSHES + MEASURED_FLUSHES + 1
    for flush in range(flushes):
        if flush == WARM_UP_FLUSHES:
            senders = [each for each in threading.enumerate() if each.name == "histostore-sender"]
            clocks = [time.pthread_getcpuclockid(each.ident) for each in senders]
            before = [*map(time.clock_gettime, clocks)]
        for place, (phase, runtime, sidekiq_client) in enumerate(fleet):
            if flush < place % STARTING_FLUSHES:
                continue
            early_seconds = started + flush * INTERVAL_SECONDS + phase - time.monotonic()
            assert early_seconds > -INTERVAL_SECONDS, "this machine is too busy to keep the pace"
            time.sleep(max(early_seconds, 0))
            runtime.start()
            runs = [_draw_run(name, chance) for name in chance.sample(CLASSES, series)]
            sidekiq.flush(sidekiq_client, runs)
            for run in runs:
                _record(runtime, run, chance)
            run_count += len(runs)
            if flush % MEASURED_FLUSHES == MEASURED_FLUSHES - 1:
                # A minute's samples, of a worker that is never idle.
                sampled = {*chance.choices(CLASSES, k=series * MEASURED_FLUSHES)}
                for name in sampled:
                    tally = workload.samples(chance, 300 // len(sampled))
                    runtime.add_samples(name, "default", time.time(), tally)
    seconds = (flushes - WARM_UP_FLUSHES) * INTERVAL_SECONDS
    shares = [(time.clock_gettime(c) - b) / seconds for c, b in zip(clocks, before, strict=True)]
    for _, runtime, _ in fleet:
        runtime.close()
    hosts.cleanup()
    return run_count, shares


def _draw_run(name, chance):
    outcome = "failure" if chance.random() < FAILING_SHARE else "success"
    return workload.Run(name, workload.run_seconds(chance), outcome, time.time())


def _record(runtime, run, chance):
    error = chance.choice(workload.ERRORS) if run.outcome == "failure" else None
    failure = runtime.describe(run.job_class, run.outcome, error)
    wait, job_id = workload.run_seconds(chance), str(uuid.uuid4())
    details = details_of(wait, job_id, error=failure)
    runtime.add_run(run.job_class, "default", run.outcome, 0, run.seconds, run.at, details)
