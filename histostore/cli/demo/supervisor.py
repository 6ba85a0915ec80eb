"""A demo supervisor: queues jobs, replaces workers that end, and reports on them."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import time

from histostore.cli.demo.scenario import SUPERVISORS, Supervisor
from histostore.cli.stopping import StopRequest
from histostore.fleet import Reporter

_TICK_SECONDS = 0.05


def supervise(supervisor: Supervisor) -> None:
    stop = StopRequest()
    # Each datagram reaches one worker, and no lock is involved that a killed one could hold.
    producer, consumer = socket.socketpair(type=socket.SOCK_DGRAM)
    producer.setblocking(False)

    def enqueue(name: str, queued_at: float | None) -> None:
        with contextlib.suppress(OSError):  # The queue is full; the workers have enough to do.
            producer.send(json.dumps([name, queued_at]).encode())

    def start_worker() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "histostore.cli.demo.worker"]
        return subprocess.Popen(command, stdin=consumer.fileno())

    reporter = Reporter(supervisor.name, queues=supervisor.queues)
    workers = [start_worker() for _ in range(supervisor.worker_count)]
    try:
        reporter.start()
        for job_class in supervisor.job_classes:
            for _ in range(job_class.opening_runs):
                # No wait is claimed for these: the burst would dwarf the day's wait chart.
                enqueue(job_class.name, None)
        while not stop.wait(_TICK_SECONDS):
            workers = [each if each.poll() is None else start_worker() for each in workers]
            for job_class in supervisor.job_classes:
                if random.random() < job_class.runs_per_minute / 60 * _TICK_SECONDS:
                    enqueue(job_class.name, time.time())
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()
        reporter.stop()


if __name__ == "__main__":
    supervise(next(each for each in SUPERVISORS if each.name == sys.argv[1]))
