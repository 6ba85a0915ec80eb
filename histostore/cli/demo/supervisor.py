"""A demo supervisor: queues jobs, replaces workers that end, and reports on them."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import time
from collections import deque

import histostore
from histostore.cli.demo.scenario import SUPERVISORS, JobClass, Supervisor
from histostore.cli.stopping import StopRequest
from histostore.fleet import Reporter

_TICK_SECONDS = 0.05


def supervise(supervisor: Supervisor) -> None:
    stop = StopRequest()
    # Each datagram reaches one worker, and no lock is involved that a killed one could hold.
    producer, consumer = socket.socketpair(type=socket.SOCK_DGRAM)
    producer.setblocking(False)

    waiting: deque[tuple[str, float]] = deque()  # each job's queue, and since when

    def enqueue(job_class: JobClass, queued_at: float | None) -> None:
        with contextlib.suppress(OSError):  # The queue is full; the workers have enough to do.
            producer.send(json.dumps([job_class.name, queued_at]).encode())
            waiting.append((job_class.queue, time.time()))

    def report_backlog() -> None:
        with contextlib.suppress(OSError):
            while producer.recv(16):  # a worker has taken the oldest job
                waiting.popleft()
        for queue in supervisor.queues:
            ages = [time.time() - since for name, since in waiting if name == queue]
            histostore.record_queue(queue, len(ages), oldest_age_seconds=max(ages, default=None))

    def start_worker(number: int, is_first: bool = False) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "histostore.cli.demo.worker", supervisor.name]
        command += str(number), str(int(is_first))
        return subprocess.Popen(command, stdin=consumer.fileno())

    reporter = Reporter(supervisor.name, queues=supervisor.queues)
    workers = [start_worker(number, is_first=True) for number in range(supervisor.worker_count)]
    try:
        reporter.start()
        for job_class in supervisor.job_classes:
            for _ in range(job_class.opening_runs):
                # No wait is claimed for these: the burst would dwarf the day's wait chart.
                enqueue(job_class, None)
        while not stop.wait(_TICK_SECONDS):
            report_backlog()
            workers = [w if w.poll() is None else start_worker(n) for n, w in enumerate(workers)]
            for job_class in supervisor.job_classes:
                if random.random() < job_class.runs_per_minute / 60 * _TICK_SECONDS:
                    enqueue(job_class, time.time())
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()
        reporter.stop()


if __name__ == "__main__":
    supervise(next(each for each in SUPERVISORS if each.name == sys.argv[1]))
