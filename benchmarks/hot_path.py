"""What one run costs the worker: process CPU, with folding and flushing."""

import os
import random
import resource
import time

from prometheus_client import Histogram

import histostore
from benchmarks import workload
from benchmarks.measuring import Figure, best_seconds
from histostore.buckets import UPPER_EDGES_SECONDS

RUNS_PER_FLUSH = 100_000
REPEATS = 25

_chance = random.Random(0)
NAMES = _chance.choices(workload.class_names(200), k=RUNS_PER_FLUSH)
RUNS = [(name, workload.run_seconds(_chance)) for name in NAMES]
HISTOGRAM = Histogram("job_seconds", "Run time", ["job_class"], buckets=UPPER_EDGES_SECONDS)


def record(server):
    def ours():
        for name, seconds in RUNS:
            histostore.record(name, seconds)
        workload.flush()

    def observe():
        for name, seconds in RUNS:
            HISTOGRAM.labels(name).observe(seconds)

    workload.configure(server)
    yield _per_run("record(), against prometheus_client's observe()", ours, observe, 0.45)


def failure(server):
    error = workload.deep_error()

    def failures():
        for name, seconds in RUNS:
            histostore.record(name, seconds, outcome="failure", error=error, job_id="5f0c2c1e")
        workload.flush()

    def successes():
        for name, seconds in RUNS:
            histostore.record(name, seconds)
        workload.flush()

    workload.configure(server)
    failed, succeeded = best_seconds(failures, successes, repeats=5)
    work = "record() of a failure with 30 frames, against a success"
    yield Figure(work, failed / len(RUNS) * 1e6, "µs", succeeded / len(RUNS) * 1e6, at_most=20)


def track(server):
    def timer():
        for name in NAMES:
            with HISTOGRAM.labels(name).time():
                pass

    workload.configure(server)
    yield _per_run("with track(), against prometheus_client's time()", _track_all, timer, 0.5)


def track_with_insights(server):
    clear_refs = os.open("/proc/self/clear_refs", os.O_WRONLY)

    def bare_calls():
        for _ in NAMES:
            os.write(clear_refs, b"5")
            time.thread_time()
            time.perf_counter()
            time.perf_counter()
            time.thread_time()
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # noqa: B018

    workload.configure(server, insights=True, heap_sampling=0)
    yield _per_run("with track(), insights on, against its bare calls", _track_all, bare_calls, 2.5)
    assert all(job.peak_memory_bytes for job in histostore.Metrics().jobs().jobs)


def _track_all():
    for name in NAMES:
        with histostore.track(name):
            pass
    workload.flush()


def _per_run(work, ours, baseline, at_most):
    ours_us, baseline_us = (
        seconds / RUNS_PER_FLUSH * 1e6 for seconds in best_seconds(ours, baseline, repeats=REPEATS)
    )
    workload.check_stored((1 + REPEATS) * RUNS_PER_FLUSH)
    return Figure(work, ours_us, "µs", baseline_us, at_most=at_most)
