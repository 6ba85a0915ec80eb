"""The share of a worker's time that histostore takes."""

import contextlib
import itertools
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import histostore
from benchmarks import workload
from benchmarks.measuring import Figure

JOBS_PER_SECOND = 20
# The warm-up covers the first flush, which connects. The rest is a whole number of flushes.
WARM_UP_SECONDS, MEASURED_SECONDS = 7, 20


def ordinary_worker(server):
    variants = (None, {}, {"insights": True})
    # Side by side, so that all three meet the same machine.
    with ProcessPoolExecutor(len(variants), mp_context=get_context("spawn")) as processes:
        bare, plain, insights = processes.map(_percent_of_core, [server.url] * 3, variants)
    workload.configure(server)
    workload.check_stored(2 * (WARM_UP_SECONDS + MEASURED_SECONDS) * JOBS_PER_SECOND)
    yield Figure("20 jobs a second, sender included", plain - bare, "% of a core", at_most=0.2)
    yield Figure("the same with insights and heap sampling", insights - bare, "% of a core")
    yield Figure("the loop alone, taken off both", bare, "% of a core")


def _percent_of_core(url, settings):
    track = contextlib.nullcontext if settings is None else histostore.track
    histostore.configure(url, **(settings or {}))
    names = itertools.cycle(workload.class_names(20))

    def work(seconds):
        for name in itertools.islice(names, seconds * JOBS_PER_SECOND):
            with track(name):
                time.sleep(1 / JOBS_PER_SECOND)

    work(WARM_UP_SECONDS)
    started, cpu_started = time.perf_counter(), time.process_time()
    work(MEASURED_SECONDS)
    percent = (time.process_time() - cpu_started) / (time.perf_counter() - started) * 100
    workload.flush()
    return percent


def heap_sampling(server):
    heap = [{"id": number, "name": str(number)} for number in range(200_000)]
    without = _percent_outside_jobs(server, 4, heap_sampling=0)
    sampled = _percent_outside_jobs(server, MEASURED_SECONDS)
    assert any(job.heap_growth_bytes is not None for job in histostore.Metrics().jobs().jobs)
    work = f"heap sampling in a busy worker that holds {len(heap):,} dicts"
    yield Figure(work, sampled - without, "% of its time", at_most=1)


def _percent_outside_jobs(server, seconds, **settings):
    """Run jobs back to back, and return the thread's other CPU as a share of the time taken."""
    workload.configure(server, insights=True, flush_interval="5s", **settings)
    names = itertools.cycle(workload.class_names(50))
    inside_jobs = 0.0
    deadline, cpu_started = time.monotonic() + seconds, time.thread_time()
    while time.monotonic() < deadline:
        with histostore.track(next(names)):
            job_started = time.thread_time()
            sum(len(str({"line": number})) for number in range(5000))
            inside_jobs += time.thread_time() - job_started
    percent = (time.thread_time() - cpu_started - inside_jobs) / seconds * 100
    workload.flush()
    return percent
