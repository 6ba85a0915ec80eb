"""The profile's accuracy and cost, the cost of watching logging, and the memory of all that."""

import asyncio
import logging
import random
import time
from itertools import chain, product
from pathlib import Path

import histostore
from benchmarks import shapes, workload
from benchmarks.measuring import Figure, best_seconds
from histostore.process.runtime import runtime


def accuracy(server):
    """At 100 samples a second, so that a thousand take ten seconds."""
    workload.configure(server, profile_rate=100)
    for job_seconds in (0.005, 0.05, 5):
        name = f"jobs of {job_seconds:g} s"
        yield _judged(name, shapes.run_for(name, job_seconds, 9.99))
    name = "jobs of 0.005 s that compute last"
    yield _judged(name, shapes.run_for(name, 0.005, 10, shapes.COMPUTES_LAST))
    name = "coroutines of 0.005 s"
    yield _judged(name, asyncio.run(shapes.run_coroutines_for(name, 0.005, 10)))
    histostore.report_exit("shutdown")


def _judged(name, spent):
    error, samples = shapes.worst_error(name, spent)
    return Figure(f"{name}, worst share at {samples:,} samples", error, "points", at_most=5)


def cost(server):
    workload.configure(server)
    runtime().prepare_for_runs()
    before = _threads()
    _at_depth(40, lambda: shapes.run_for("job", 0.05, 1))
    [sampler] = _threads() - before
    profiler, pauses = runtime()._profiler, []

    def timed(*arguments, sample=profiler._sample):
        began = time.thread_time()
        sample(*arguments)
        pauses.append(time.thread_time() - began)

    def share_during(work):
        used, began = _cpu_seconds(sampler), time.monotonic()
        work()
        return 100 * (_cpu_seconds(sampler) - used) / (time.monotonic() - began)

    share = share_during(lambda: _at_depth(40, lambda: shapes.run_for("job", 0.05, 20)))
    yield Figure("sampling a job 40 frames deep", share, "% of a core", at_most=0.1)
    profiler._sample = timed
    _at_depth(40, lambda: shapes.run_for("another", 0.05, 5))
    yield Figure("its longest sample, new places included", 1e3 * max(pauses), "ms", at_most=1)
    pauses.clear()
    share = share_during(lambda: asyncio.run(_many_coroutines(1000, 8)))
    yield Figure("sampling 1,000 coroutines", share, "% of a core")
    yield Figure("their longest sample", 1e3 * max(pauses), "ms", at_most=1)
    time.sleep(6)
    yield Figure("an idle worker", share_during(lambda: time.sleep(3)), "% of a core", at_most=0)
    histostore.report_exit("shutdown")


def _threads():
    return {each.name for each in Path("/proc/self/task").iterdir()}


def _cpu_seconds(thread):
    return int(Path(f"/proc/self/task/{thread}/schedstat").read_text().split()[0]) / 1e9


def _at_depth(depth, work):
    return _at_depth(depth - 1, work) if depth else work()


async def _many_coroutines(count, seconds):
    await asyncio.gather(*(histostore.track("many")(asyncio.sleep)(seconds) for _ in range(count)))


def logging_below_error(server):
    workload.configure(server)
    plain, logger = logging.getLogRecordFactory(), logging.getLogger("shop")
    logging.basicConfig(filename="/dev/null", level=logging.INFO)

    def log_with(factory):
        logging.setLogRecordFactory(factory)
        for number in range(500):
            logger.info("order %s", number)

    with histostore.track("job"):
        ours = logging.getLogRecordFactory()
        times = best_seconds(lambda: log_with(ours), lambda: log_with(plain), repeats=200)
    watched, bare = (2e3 * each for each in times)
    yield Figure("a record at INFO, written to a file", watched, "µs", bare, at_most=1.05)


def added_memory(server):
    """The keys of places, latest failures and errors' lines, beside all others.

    The runs are those of `memory`. Every class has keys of its own, so ten stand for 200.
    """
    names, chance, now = workload.class_names(10), random.Random(0), time.time()
    workload.configure(server, insights=True)
    for span, batches, ages in (
        ("8 hours", workload.busy_minutes(names, range(479, -1, -1)), range(480, -1, -10)),
        (
            "15 days",
            chain(
                workload.busy_steps(names, 10, 4320, 480),
                workload.busy_steps(names, 60, 15 * 1440, 4320),
            ),
            range(15 * 1440, 480, -60),
        ),
    ):
        for number, runs in enumerate(batches):
            workload.record_with_cost(runs)
            if number % 20 == 0:
                workload.flush()
        for name, age in product(names, ages):
            runtime().add_samples(name, "default", now - 60 * age, workload.samples(chance, 3000))
        workload.flush()
        ours = rest = 0
        for key in server.client.scan_iter(count=5000):
            size = server.client.memory_usage(key, samples=0)
            kind = key.split(b":", 2)[2].removeprefix(b"index:").removeprefix(b"kinds:")
            is_ours = kind.startswith((b"places", b"failed", b"jp", b"jr", b"ji"))
            ours, rest = ours + size * is_ours, rest + size * (not is_ours)
        whole, before = (each / len(names) / 1000 for each in (ours + rest, rest))
        yield Figure(f"a busy class of 40 places, for {span}", whole, "kB", before, at_most=1.15)
