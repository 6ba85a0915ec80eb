"""How a work horse hands its figures to the long-lived worker, which buffers them."""

from __future__ import annotations

import dataclasses
import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from rq.job import Job

from histostore.integrations._rq_jobs import (
    Attempt,
    guarded_in_job,
    job_class_of,
    wait_seconds_of,
)
from histostore.recording import lifecycle
from histostore.recording.api import record
from histostore.recording.cost import JobMeter

# A spawned horse is a new interpreter: the environment is all that it shares with its worker.
_PIPE_VARIABLE = "HISTOSTORE_RQ_PIPE"
_PIPE_BYTES = 65536


@dataclass
class Report:
    """What a horse knows of its job. It is sent when the job begins, and again with the outcome."""

    job_class: str
    wait_seconds: float | None
    outcome: str | None = None
    seconds: float = 0.0
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None

    def record(self, queue: str, is_ignored: Callable[[str], bool]) -> None:
        if not is_ignored(self.job_class):
            record(queue=queue, **dataclasses.asdict(self))


class Pipe:
    """The worker's side of the pipe to one horse. Create it just before the horse."""

    def __init__(self, *, measure_cost: bool) -> None:
        self._reading, self._writing = os.pipe()
        # A process that the job left behind may hold the other end open for ever.
        os.set_blocking(self._reading, False)
        os.set_inheritable(self._writing, True)
        inode = os.fstat(self._writing).st_ino
        os.environ[_PIPE_VARIABLE] = json.dumps([os.getpid(), self._writing, inode, measure_cost])

    def leave_to_worker(self) -> None:
        """In a forked horse, let go of the worker's end, so that its death breaks the pipe."""
        os.close(self._reading)

    def collect(self) -> Report | None:
        """Return the horse's latest report, and close the pipe."""
        os.environ.pop(_PIPE_VARIABLE, None)
        try:
            lines = os.read(self._reading, _PIPE_BYTES).splitlines()
        except BlockingIOError:
            return None
        finally:
            os.close(self._reading)
            os.close(self._writing)
        return Report(**json.loads(lines[-1]))


class HorseAttempt(Attempt):
    """An attempt in a process of its own, which ends with ``os._exit`` straight afterwards."""

    def __init__(self, job: Job, is_ignored: Callable[[str], bool]) -> None:
        super().__init__(job)
        self._is_ignored = is_ignored
        worker_pid, self._pipe, self._inode, measure_cost = json.loads(
            os.environ.pop(_PIPE_VARIABLE)
        )
        self._workers_copy = f"/proc/{worker_pid}/fd/{self._pipe}"
        os.set_inheritable(self._pipe, False)
        self._meter = JobMeter() if measure_cost else None
        self._measuring = ExitStack()
        self._report: Report | None = None
        self._started = time.perf_counter()

    @staticmethod
    def is_expected() -> bool:
        """Tell whether the worker is listening for a report."""
        return _PIPE_VARIABLE in os.environ

    @guarded_in_job
    def began(self) -> None:
        self._report = self._first_report()
        self._send(self._report)
        if self._meter is not None:
            self._measuring.enter_context(self._meter)
        self._started = time.perf_counter()

    @guarded_in_job
    def ended(self) -> None:
        seconds = time.perf_counter() - self._started
        self._measuring.close()
        if self._report is not None:
            self._report.seconds = seconds
            if self._meter is not None:
                if self._meter.cpu_seconds is not None:
                    self._report.cpu_seconds = min(self._meter.cpu_seconds, seconds)
                self._report.peak_memory_bytes = self._meter.peak_memory_bytes

    @guarded_in_job
    def settle(self) -> None:
        report = self._report or self._first_report()
        report.outcome = self.outcome
        if not self._send(report):
            # A horse outlives a worker that is killed, and then nobody else can count its job.
            report.record(self.job.origin, self._is_ignored)
        lifecycle.finish()  # for that, and for whatever the job has recorded itself

    def _first_report(self) -> Report:
        return Report(job_class_of(self.job), wait_seconds_of(self.job))

    def _send(self, report: Report) -> bool:
        try:
            # The job may have closed the descriptor, and opened a file of its own under its number.
            if not self._is_pipe(self._pipe):
                if not self._is_pipe(self._workers_copy):
                    return False
                self._pipe = os.open(self._workers_copy, os.O_WRONLY | os.O_NONBLOCK)
            os.write(self._pipe, json.dumps(dataclasses.asdict(report)).encode() + b"\n")
        except OSError:
            return False
        return True

    def _is_pipe(self, file: int | str) -> bool:
        try:
            return bool(os.stat(file).st_ino == self._inode)
        except OSError:
            return False
