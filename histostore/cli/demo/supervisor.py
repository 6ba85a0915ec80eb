"""A demo supervisor: queues jobs, replaces workers that end, and reports on them."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable

from histostore.cli.demo.scenario import SUPERVISORS, JobClass, Supervisor
from histostore.cli.stopping import StopRequest
from histostore.fleet import Reporter
from histostore.process.queue_sampler import QueueSampler
from histostore.process.runtime import runtime
from histostore.storage.schema.live import Waiting

_TICK_SECONDS = 0.05


class _Broker:
    """Each datagram reaches one worker, and no lock is involved that a killed one could hold."""

    def __init__(self, queues: Iterable[str]) -> None:
        self._queues = queues
        self._producer, self.consumer = socket.socketpair(type=socket.SOCK_DGRAM)
        self._producer.setblocking(False)
        self._waiting: deque[tuple[JobClass, float]] = deque()  # each job, and since when

    def enqueue(self, job_class: JobClass, queued_at: float | None) -> None:
        with contextlib.suppress(OSError):  # The queue is full; the workers have enough to do.
            self._producer.send(json.dumps([job_class.name, queued_at]).encode())
            self._waiting.append((job_class, time.time()))

    def forget_started(self) -> None:
        with contextlib.suppress(OSError):
            while self._producer.recv(16):  # a worker has taken the oldest job
                self._waiting.popleft()

    def queue_names(self) -> Iterable[str]:
        return self._queues

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        measured = {}
        for queue in queues:
            jobs = [(job.name, at) for job, at in self._waiting.copy() if job.queue == queue]
            age_seconds = time.time() - jobs[0][1] if jobs else None
            measured[queue] = Waiting(len(jobs), None, age_seconds, Counter(n for n, _ in jobs))
        return measured


def supervise(supervisor: Supervisor) -> None:
    stop, broker = StopRequest(), _Broker(supervisor.queues)

    def start_worker(number: int, is_first: bool = False) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "histostore.cli.demo.worker", supervisor.name]
        command += str(number), str(int(is_first))
        return subprocess.Popen(command, stdin=broker.consumer.fileno())

    with Reporter(supervisor.name, queues=supervisor.queues):
        workers = [start_worker(number, is_first=True) for number in range(supervisor.worker_count)]
        try:
            QueueSampler(runtime().settings, broker, runtime().add_row).start()
            for job_class in supervisor.job_classes:
                for _ in range(job_class.opening_runs):
                    # No wait is claimed for these: the burst would dwarf the day's wait chart.
                    broker.enqueue(job_class, None)
            while not stop.wait(_TICK_SECONDS):
                broker.forget_started()
                workers = [
                    w if w.poll() is None else start_worker(n) for n, w in enumerate(workers)
                ]
                for job_class in supervisor.job_classes:
                    if random.random() < job_class.runs_per_minute / 60 * _TICK_SECONDS:
                        broker.enqueue(job_class, time.time())
        finally:
            for worker in workers:
                worker.terminate()
            for worker in workers:
                worker.wait()


if __name__ == "__main__":
    supervise(next(each for each in SUPERVISORS if each.name == sys.argv[1]))
