"""No-op tasks a second in a real Celery worker, with histostore and without."""

import contextlib
import os
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks import workload
from benchmarks.measuring import Figure

TASKS_PER_BURST = 250
ROUNDS = 50
# Two processes of the same program differ by a few percent, so each side has several.
WORKERS_PER_SIDE = 4


class Worker:
    """A prefork worker with one child, and a saved burst of tasks that can be replayed to it."""

    def __init__(self, server, queue, **variables):
        self._client, self._queue = server.client, queue
        environment = {
            **os.environ,
            "BENCHMARK_BROKER_URL": server.url,
            "BENCHMARK_QUEUE": queue,
            **variables,
        }
        producer = [sys.executable, "-m", "benchmarks.celery_app", str(TASKS_PER_BURST)]
        subprocess.run(producer, env=environment, check=True)
        self._client.rename(queue, f"{queue}:burst")
        options = "--quiet -A benchmarks.celery_app worker --concurrency 1 --loglevel ERROR"
        options += f" --hostname {queue} --without-mingle --without-gossip"
        self._process = psutil.Popen(
            [sys.executable, "-W", "ignore", "-m", "celery", *options.split()],
            env=environment,
            stdout=subprocess.DEVNULL,
        )

    def burst_seconds(self):
        started = time.perf_counter()
        # The whole burst arrives at once, so no producer competes for the cores.
        self._client.copy(f"{self._queue}:burst", self._queue)
        while not self._client.blpop(f"{self._queue}:done", timeout=2):
            assert self._process.poll() is None, "the worker ended"
        return time.perf_counter() - started

    def cpu_seconds(self):
        processes = (self._process, *self._process.children(recursive=True))
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def close(self):
        self._process.terminate()
        self._process.wait()


def no_op_tasks(server):
    switched_on = {"HISTOSTORE_URL": server.url, "HISTOSTORE_INSIGHTS": "true"}
    with contextlib.ExitStack() as stack:
        # Ours at the even positions, so that the sides take turns.
        workers = [
            stack.enter_context(contextlib.closing(Worker(server, f"{side}{number}", **variables)))
            for number in range(WORKERS_PER_SIDE)
            for side, variables in (("ours", switched_on), ("bare", {}))
        ]
        for worker in workers:
            worker.burst_seconds()
        cpu_before = [worker.cpu_seconds() for worker in workers]
        bursts = [worker.burst_seconds() for _ in range(ROUNDS) for worker in workers]
        cpu_us_per_task = [
            (worker.cpu_seconds() - before) / (ROUNDS * TASKS_PER_BURST) * 1e6
            for worker, before in zip(workers, cpu_before, strict=True)
        ]
    workload.configure(server)
    workload.check_stored(WORKERS_PER_SIDE * (1 + ROUNDS) * TASKS_PER_BURST)
    ours_rate, bare_rate = (TASKS_PER_BURST / statistics.mean(bursts[side::2]) for side in (0, 1))
    ours_cpu, bare_cpu = (statistics.mean(cpu_us_per_task[side::2]) for side in (0, 1))
    work = "no-op tasks, insights on, against the same worker without histostore"
    yield Figure(work, ours_rate, "a second", bare_rate, at_least=0.95)
    yield Figure("CPU of the worker's processes for each task", ours_cpu, "µs", bare_cpu)
