"""How long the class that leaks takes to come first in heap growth, among 50 on a large heap.

    python -m benchmarks.leak_ranking [--minutes 5] [--seed 0] [--jobs-per-second 50]

A worker runs random jobs with the default settings, while this process reads the ranking as a
user would. The leaker has come first at the earliest reading after which it never loses the lead.
"""

import argparse
import multiprocessing
import random
import time

import histostore
from tests.support.servers import RedisServer

CLASS_COUNT = 50
HEAP_DICTS = 200_000
LEAKER = "leaks"
# What the leaker keeps on each run: bytes(960) in malloc's chunk, and its place in the list.
LEAK_BYTES = 1016
TARGET_SECONDS = 300
SECONDS_BETWEEN_READINGS = 2

_leaked = []
_latest = {}


def leaks():
    _leaked.append(bytes(960))


def builds_lists():
    return len([{"id": number, "tags": [str(number)]} for number in range(2000)])


def leaves_cycles(count=200):
    nodes = [{"payload": bytes(100)} for _ in range(count)]
    for node in nodes:
        node["self"] = node


def leaves_many_cycles():
    leaves_cycles(12_000)  # enough to reach the old generation


def returns_rows():
    return [(number, str(number)) for number in range(1000)]


def replaces_a_buffer():
    _latest["buffer"] = bytearray(50_000)


def computes():
    return sum(number * number for number in range(20_000))


def waits():
    time.sleep(0.005)


INNOCENT = (
    *(builds_lists, leaves_cycles, leaves_many_cycles),
    *(returns_rows, replaces_a_buffer, computes, waits),
)


def work(url, seed, jobs_per_second, ready, stop):
    heap = [{"id": number, "tags": [str(number)]} for number in range(HEAP_DICTS)]
    histostore.configure(url, insights=True)
    jobs = [histostore.track(LEAKER)(leaks)]
    for number in range(CLASS_COUNT - 1):
        job = INNOCENT[number % len(INNOCENT)]
        jobs.append(histostore.track(f"{job.__name__}_{number}")(job))
    chance = random.Random(seed)
    ready.set()
    due = time.monotonic()
    while not stop.is_set():
        chance.choice(jobs)()
        due += 1 / jobs_per_second
        time.sleep(max(due - time.monotonic(), 0))
    del heap


def watch(url, seconds):
    """Return since when the leaker has led (None if it does not), and the last figures."""
    histostore.configure(url, insights=True)
    metrics = histostore.Metrics()
    started, leads_since, measured = time.monotonic(), None, []
    while time.monotonic() - started < seconds:
        time.sleep(SECONDS_BETWEEN_READINGS)
        measured = [job for job in metrics.jobs().jobs if job.heap_growth_bytes is not None]
        measured.sort(key=lambda job: job.heap_growth_bytes, reverse=True)
        if not (measured and measured[0].job_class == LEAKER and measured[0].heap_growth_bytes > 0):
            leads_since = None
        elif leads_since is None:
            leads_since = time.monotonic() - started
    return leads_since, measured


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=TARGET_SECONDS / 60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs-per-second", type=float, default=50)
    options = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    ready, stop = context.Event(), context.Event()
    with RedisServer() as server:
        arguments = (server.url, options.seed, options.jobs_per_second, ready, stop)
        worker = context.Process(target=work, args=arguments)
        worker.start()
        try:
            if not ready.wait(120):
                raise SystemExit("The worker did not start.")
            leads_since, measured = watch(server.url, options.minutes * 60)
        finally:
            stop.set()
            worker.join()

    if leads_since is None:
        print(f"The leaker was not first after {options.minutes:g} minutes: MISSED")
    else:
        verdict = "met" if leads_since <= TARGET_SECONDS else "MISSED"
        print(f"First from {leads_since:.0f} s on; target {TARGET_SECONDS} s: {verdict}")
    print(f"{len(measured)} of {CLASS_COUNT} classes have a figure. The first five:")
    for job in measured[:5]:
        true_bytes = job.successes * LEAK_BYTES if job.job_class == LEAKER else 0
        print(f"  {job.job_class:24} {job.heap_growth_bytes:>12,} bytes; leaked {true_bytes:,}")


if __name__ == "__main__":
    main()
