"""A demo worker: takes job names from its standard input, a datagram socket, and runs them."""

import contextlib
import itertools
import json
import logging
import mmap
import os
import random
import signal
import socket
import sys
import time
import uuid

import histostore
from histostore.cli.demo import scenario
from histostore.cli.demo.invoices import render_invoice
from histostore.cli.demo.scenario import BROKEN_CLASS, PROFILED_CLASS, JobClass, Supervisor
from histostore.cli.stopping import StopRequest
from histostore.journal.errors import note_function
from histostore.process.live import WorkerInfo
from histostore.process.runtime import restart, runtime
from histostore.storage.schema.work import series_key

_LEAKED: list[bytes] = []
_DIGESTS = itertools.count()
log = logging.getLogger("shop.mail")
log.addHandler(logging.NullHandler())  # The visitor's terminal is spared its errors.


def _perform(job_class: JobClass, dice: random.Random, stop: StopRequest, is_killed: bool) -> None:
    """Really use the time, CPU and memory that the class is meant to use."""
    if job_class.hangs:
        _wait_for_partner(stop)
    if job_class.name == scenario.LOGGING_CLASS and next(_DIGESTS) % 40 == 0:
        log.error("A reader's address was refused, so the digest went to the others")
    seconds = job_class.draw_seconds(dice)
    ends_at = time.monotonic() + seconds
    computes_until = time.thread_time() + seconds * job_class.cpu_share
    # A mapping goes back to the system when closed; malloc might keep it.
    with mmap.mmap(-1, job_class.working_bytes, flags=mmap.MAP_PRIVATE) as memory:
        for offset in range(0, len(memory), mmap.PAGESIZE):
            memory[offset] = 1
        while time.thread_time() < computes_until:
            sum(range(1000))
        if job_class.name == PROFILED_CLASS:
            render_invoice(max(ends_at - time.monotonic(), 0), time.sleep)
        while (remaining_seconds := ends_at - time.monotonic()) > 0 and not stop.made:
            time.sleep(min(remaining_seconds, 0.1))
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
    if job_class.leaked_bytes:
        _LEAKED.append(b"x" * job_class.leaked_bytes)


def _wait_for_partner(stop: StopRequest) -> None:
    """Stands for a request with no timeout."""
    supervisor_pid = os.getppid()
    while not stop.made and os.getppid() == supervisor_pid:
        time.sleep(0.1)


def _count_sample_minutes(pool: Supervisor, is_broken: bool) -> None:
    """Give the first workers their share of the sample data's last minutes."""
    for each in pool.job_classes if pool.worker_count > 1 else ():
        runs = int(each.runs_per_minute / pool.worker_count)
        failures = runs if is_broken and each.name == BROKEN_CLASS else 0
        for minutes_back in range(scenario.BROKEN_MINUTES if runs else 0):
            key, at = series_key(each.name, each.queue), time.time() - 60 * minutes_back
            times = [each.median_seconds] * (runs - failures)
            runtime().journal.work.add(key, at, times, failures, 0, failures)


def work(queue: socket.socket, has_broken_host: bool) -> str:
    """Run jobs until it is time to go, and return the reason."""
    stop = StopRequest()
    dice = random.Random()
    job_classes = {job_class.name: job_class for job_class in scenario.JOB_CLASSES}
    supervisor_pid = os.getppid()
    for name in job_classes:
        note_function(name, render_invoice if name == PROFILED_CLASS else _perform)
    jobs_done = 0
    queue.settimeout(0.2)
    while not stop.made and os.getppid() == supervisor_pid:
        try:
            name, queued_at = json.loads(queue.recv(1024))
        except TimeoutError:
            continue
        with contextlib.suppress(OSError):
            queue.send(b"started")
        job_class, is_broken = job_classes[name], has_broken_host and name == BROKEN_CLASS
        outcome = "failure" if is_broken else job_class.draw_outcome(dice)
        # Its opening run, which has no wait, shows at once what this class can do.
        is_killed = name == scenario.KILLING_CLASS and (outcome == "failure" or queued_at is None)
        with histostore.track(
            name,
            queue=job_class.queue,
            wait_seconds=queued_at and time.time() - queued_at,
            job_id=uuid.uuid4(),
            tenant=job_class.draw_tenant(dice, outcome),
        ) as run:
            if outcome != "skipped":
                _perform(job_class, dice, stop, is_killed)
            run.outcome, run.error = outcome, job_class.draw_error(dice, is_broken)
        jobs_done += 1
        if sum(map(len, _LEAKED)) >= scenario.RECYCLE_AFTER_GROWTH_BYTES:
            return "memory"
        if jobs_done >= scenario.RECYCLE_AFTER_JOBS:
            return "max_jobs"
    return "shutdown"


if __name__ == "__main__":
    pool = next(each for each in scenario.SUPERVISORS if each.name == sys.argv[1])
    info = WorkerInfo(f"{pool.name}-{os.getpid()}", lambda: pool.queues, slots=lambda: 1)
    restart(worker=info, worker_name=info.name)
    is_broken = sys.argv[2] == "0"
    if sys.argv[3] == "1":
        _count_sample_minutes(pool, is_broken)
    runtime().start()
    histostore.report_exit(work(socket.socket(fileno=sys.stdin.fileno()), is_broken))
