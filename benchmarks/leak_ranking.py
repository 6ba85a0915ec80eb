"""Whether a class that keeps 1 kB a run comes first in heap growth, with a true figure.

    python -m benchmarks.leak_ranking [--heap-objects 200000] [--jobs-per-second 50] [--seed 0]
    python -m benchmarks.leak_ranking --celery

A worker runs random jobs with the default settings until the leaker has run 300 times, while this
process reads the ranking as a user would. At one job a second that takes four hours. `--speed-up`
shortens it: it multiplies the rate of jobs, of flushes and of sampling time alike.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time

import histostore
from histostore.settings import Settings
from tests.support.servers import RedisServer

CLASS_COUNT = 50
LEAKER = "leaks"
LEAKER_RUNS = 300
# What the leaker keeps on each run: bytes(960) in malloc's chunk, and its place in the list.
LEAK_BYTES = 1016
OBJECTS_PER_ROW = 4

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


def fails():
    try:
        {}[str([0] * 1000)]
    except KeyError as error:
        _latest["error"] = error  # as a framework keeps the last one, with its frames
        raise


INNOCENT = (
    *(builds_lists, leaves_cycles, leaves_many_cycles),
    *(returns_rows, replaces_a_buffer, computes, waits, fails),
)


def paced(names, options):
    """Yield random names at the chosen rate, until the leaker has had its runs."""
    chance, due, leaker_runs = random.Random(options.seed), time.monotonic(), 0
    while leaker_runs < options.leaker_runs:
        name = chance.choice(names)
        leaker_runs += name == LEAKER
        yield name
        due += 1 / options.jobs_per_second / options.speed_up
        time.sleep(max(due - time.monotonic(), 0))


def work(options):
    heap = [{"id": n, "tags": [str(n)]} for n in range(options.heap_objects // OBJECTS_PER_ROW)]
    jobs = {LEAKER: computes if options.no_leak else leaks}
    for number in range(CLASS_COUNT - 1):
        job = INNOCENT[number % len(INNOCENT)]
        jobs[f"{job.__name__}_{number}"] = job
    histostore.begin("starts up").discard()
    started, longest_pause, all_pauses = time.monotonic(), 0, 0
    for name in paced(list(jobs), options):
        before = time.thread_time()
        with contextlib.suppress(KeyError), histostore.track(name):
            pause = time.thread_time() - before
            jobs[name]()
        longest_pause, all_pauses = max(longest_pause, pause), all_pauses + pause
    share = all_pauses / (time.monotonic() - started) / options.speed_up
    print(f"Before jobs: {share:.2%} of the time, at most {longest_pause * 1000:.0f} ms of CPU")
    del heap


def work_in_celery(options):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DATABASE_FILE"] = f"{folder}/db"
        os.environ["LEAK_BYTES"] = "0" if options.no_leak else "960"
        from benchmarks import django_app

        django_app.fill_database()
        command = "celery -A benchmarks.django_app worker -c1 -l info --without-mingle -f"
        arguments = [sys.executable, "-m", *command.split(), os.devnull]
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as worker:
            try:
                for name in paced(django_app.TASK_NAMES, options):
                    django_app.send(name)
                django_app.send("does_nothing").get(timeout=600)
            finally:
                worker.terminate()


def ranking(metrics):
    measured = [job for job in metrics.jobs().jobs if job.heap_growth_bytes is not None]
    return sorted(measured, key=lambda job: job.heap_growth_bytes, reverse=True)


def measure(url, options):
    """Return the leaker's run from which it has led (None if it does not), and the last ranking."""
    os.environ.update(
        HISTOSTORE_URL=url,
        HISTOSTORE_INSIGHTS="true",
        HISTOSTORE_HEAP_SAMPLING=str(Settings.heap_sampling * options.speed_up),
        HISTOSTORE_FLUSH_INTERVAL=str(5 / options.speed_up),
    )
    target = work_in_celery if options.celery else work
    worker = multiprocessing.get_context("spawn").Process(target=target, args=(options,))
    worker.start()
    metrics, leads_from, is_running = histostore.Metrics(), None, True
    while is_running:
        worker.join(2)
        is_running, jobs = worker.is_alive(), ranking(metrics)
        if not (jobs and jobs[0].job_class == LEAKER and jobs[0].heap_growth_bytes > 0):
            leads_from = None
        elif leads_from is None:
            leads_from = jobs[0].executions
    return leads_from, jobs


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--heap-objects", type=int, default=200_000)
    parser.add_argument("--jobs-per-second", type=float, default=50)
    parser.add_argument("--speed-up", type=float, default=1)
    parser.add_argument("--leaker-runs", type=int, default=LEAKER_RUNS)
    parser.add_argument("--celery", action="store_true", help="in a Django and Celery worker")
    parser.add_argument("--no-leak", action="store_true")
    options = parser.parse_args()
    with RedisServer() as server:
        leads_from, jobs = measure(server.url, options)

    leaked_bytes = options.leaker_runs * LEAK_BYTES
    growth = {job.job_class: job.heap_growth_bytes for job in jobs}
    leaker_bytes = 0 if options.no_leak else growth.pop(LEAKER, 0)
    other = max(growth, key=growth.get)
    print(f"{len(jobs)} classes have a figure. Largest innocent: {other}, {growth[other]:,} bytes")
    if not options.no_leak:
        is_met = (
            leads_from is not None
            and abs(leaker_bytes - leaked_bytes) <= 0.2 * leaked_bytes
            and growth[other] <= 0.1 * leaked_bytes
        )
        print(f"Leaker: {leaker_bytes:,} bytes of {leaked_bytes:,}, first from run {leads_from}")
        print(f"Target, within 20% and no other over 10%: {'met' if is_met else 'MISSED'}")


if __name__ == "__main__":
    main()
