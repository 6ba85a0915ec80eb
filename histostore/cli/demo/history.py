"""Sample data for the day before the demo started, from a simulation of its own workers."""

import math
import random
import sys
from collections import defaultdict
from dataclasses import dataclass

import psutil

import histostore
from histostore.cli.demo.invoices import render_invoice
from histostore.cli.demo.scenario import (
    BROKEN_CLASS,
    BROKEN_MINUTES,
    DEPLOYS,
    MEGABYTE,
    PROFILED_CLASS,
    RECYCLE_AFTER_GROWTH_BYTES,
    RECYCLE_AFTER_JOBS,
    SUPERVISORS,
    JobClass,
    Supervisor,
    as_it_was,
    broken_host_error,
)
from histostore.errors import WorkerLost
from histostore.journal.errors import note_function
from histostore.process.places import place_of
from histostore.process.runtime import runtime
from histostore.reasons import CRASHED
from histostore.recording.schedules import cron_definition, store_cron
from histostore.storage.connection import Connection
from histostore.storage.schema.fleet_tables import FLEET, RestartEvent, Usage, usage_rows
from histostore.storage.schema.live import (
    BACKLOG,
    LEVELS,
    QueueLoad,
    Waiting,
    backlog_row,
    level_row,
)
from histostore.storage.schema.schedules import ScheduledRun
from histostore.storage.schema.tallies import Tally, add_tally
from histostore.storage.write.schedules import ScheduleWriter

_HOURS = 25
_HOURS_BEFORE_READY = 2
_MINUTES_PER_DAY = 1440
# This process has imported what the real ones do. Taking its size for theirs spares the charts
# a step where the sample data ends.
_SUPERVISOR_BYTES = psutil.Process().memory_info().rss
_IDLE_WORKER_BYTES = _SUPERVISOR_BYTES + 4 * MEGABYTE
_IDLE_WORKER_CORES = 0.003


@dataclass
class _Worker:
    leaked_bytes: int = 0
    jobs_done: int = 0
    free_at: float = 0


class _SimulatedHour:
    """Plays one supervisor's workers through one hour, and records what they would have."""

    def __init__(self, supervisor: Supervisor, hours_back: int, started_at: float) -> None:
        self._supervisor = supervisor
        self._minutes_back = range(hours_back * 60 + 59, hours_back * 60 - 1, -1)
        self._started_at = started_at
        # Seeded, so that every demo tells the same story.
        self._dice = random.Random(f"{supervisor.name} {hours_back}")
        self._workers = [
            _Worker(jobs_done=self._dice.randrange(RECYCLE_AFTER_JOBS))
            for _ in range(supervisor.worker_count)
        ]
        self._cpu_seconds = self._byte_seconds = 0.0
        self._waits: dict[str, list[float]] = defaultdict(list)

    def play(self) -> None:
        for minutes_back in self._minutes_back:
            start = _minute_start(self._started_at, minutes_back)
            self._cpu_seconds = self._byte_seconds = 0.0
            for second, job_class in self._arrivals(minutes_back):
                self._run(job_class, start + second)
            self._record_usage(start)
            self._record_backlog(start)

    def _arrivals(self, minutes_back: int) -> list[tuple[float, JobClass]]:
        traffic = 1 + 0.45 * math.sin(math.tau * minutes_back / _MINUTES_PER_DAY)
        arrivals = []
        for current in self._supervisor.job_classes:
            job_class = as_it_was(current, minutes_back)
            second = 0.0
            runs_per_second = job_class.runs_per_minute / 60 * traffic
            while (second := second + self._dice.expovariate(runs_per_second)) < 60:
                arrivals.append((second, job_class))
        return sorted(arrivals, key=lambda arrival: arrival[0])

    def _run(self, job_class: JobClass, queued_at: float) -> None:
        dice = self._dice
        worker = min(self._workers, key=lambda each: each.free_at)
        wait_seconds = max(worker.free_at - queued_at, 0.001)
        seconds = job_class.draw_seconds(dice)
        cpu_seconds = seconds * job_class.cpu_share * dice.uniform(0.9, 1.1)
        peak_bytes = _IDLE_WORKER_BYTES + worker.leaked_bytes + job_class.working_bytes
        worker.free_at = ended_at = queued_at + wait_seconds + seconds
        if ended_at > self._started_at:
            return
        outcome = job_class.draw_outcome(dice)
        error: BaseException | None = None
        is_broken = worker is self._workers[0] and ended_at > self._started_at - 60 * BROKEN_MINUTES
        if job_class.name == PROFILED_CLASS:
            self._sample(job_class, seconds, ended_at)
        if job_class.kills_worker:
            outcome, error = "failure", WorkerLost()
        elif job_class.name == BROKEN_CLASS and is_broken:
            outcome, error = "failure", broken_host_error()
        elif outcome != "success":
            error = job_class.draw_error(dice)
        histostore.record(
            job_class.name,
            seconds,
            queue=job_class.queue,
            outcome=outcome,
            job_id=f"sample-{dice.getrandbits(32):08x}",
            tenant=job_class.draw_tenant(dice, outcome),
            error=error,
            wait_seconds=wait_seconds,
            cpu_seconds=cpu_seconds,
            peak_memory_bytes=peak_bytes,
            heap_growth_bytes=job_class.leaked_bytes + round(dice.gauss(0, 40)),
            at=ended_at,
        )
        self._waits[job_class.queue].append(wait_seconds)
        self._cpu_seconds += cpu_seconds
        self._byte_seconds += job_class.working_bytes * seconds
        worker.leaked_bytes += job_class.leaked_bytes
        worker.jobs_done += 1
        if job_class.kills_worker:
            self._replace(worker, CRASHED, running=(job_class.name,))
        elif worker.leaked_bytes >= RECYCLE_AFTER_GROWTH_BYTES:
            self._replace(worker, "memory")
        elif worker.jobs_done >= RECYCLE_AFTER_JOBS:
            self._replace(worker, "max_jobs")

    def _sample(self, job_class: JobClass, seconds: float, at: float) -> None:
        """Walk through the real function, and count the samples that each wait would get."""
        tally: Tally = {}

        def query(wait_seconds: float) -> None:
            if random.random() < wait_seconds * 5:
                place = place_of([sys._getframe(1)], job_class.name)
                add_tally(tally, {place: [1, 200]})

        render_invoice(seconds, query)
        runtime().add_samples(job_class.name, job_class.queue, at, tally)

    def _replace(self, worker: _Worker, reason: str, running: tuple[str, ...] = ()) -> None:
        restart = RestartEvent(
            at=worker.free_at,
            supervisor=self._supervisor.name,
            queue_group=",".join(self._supervisor.queues),
            reason=reason,
            running=running,
            signal="SIGKILL" if reason == CRASHED else None,
            memory_bytes=_IDLE_WORKER_BYTES + worker.leaked_bytes,
        )
        for table, names, row in restart.rows():
            runtime().add_row(table, names, restart.at, row)
        runtime().add_item(restart.to_event())
        worker.leaked_bytes = worker.jobs_done = 0

    def _record_backlog(self, start: float) -> None:
        for queue in self._supervisor.queues:
            waits = [seconds for seconds in self._waits.pop(queue, ()) if seconds > 0.5]
            waiting = Waiting(len(waits), None, max(waits, default=0))
            runtime().add_row(BACKLOG, (queue,), start, backlog_row(waiting, QueueLoad()))
            runtime().add_row(LEVELS, (queue,), start, level_row(waiting, None, start))

    def _record_usage(self, start: float) -> None:
        held_bytes = sum(_IDLE_WORKER_BYTES + worker.leaked_bytes for worker in self._workers)
        # The last minute ends where the real workers take over.
        span_seconds = max(min(self._started_at - start, 60), 1)
        usage = Usage(
            memory_bytes=held_bytes + self._byte_seconds / span_seconds,
            cpu_cores=_IDLE_WORKER_CORES * len(self._workers) + self._cpu_seconds / span_seconds,
            supervisor_memory_bytes=_SUPERVISOR_BYTES,
            workers=len(self._workers),
        )
        for minute, row in usage_rows(start, min(start + 60, self._started_at), usage):
            runtime().add_row(FLEET, (self._supervisor.name,), minute, row)


def _minute_start(started_at: float, minutes_back: int) -> float:
    return (started_at // 60 - minutes_back) * 60


def _record_nightly_job(name: str, started_at: float, hours_ago: int, is_missed: bool) -> None:
    """Declare a daily schedule that was last due some hours ago, with two weeks of runs."""
    last_due_at = (started_at // 3600 - hours_ago) * 3600
    cron = f"0 {last_due_at // 3600 % 24:.0f} * * *"
    settings, dice = runtime().settings, random.Random(name)
    writer = ScheduleWriter(Connection(settings), settings.namespace)
    definition = cron_definition(name, cron, "UTC", source="schedule")
    store_cron([definition], writer, last_due_at - 13.5 * 86_400)
    for days_ago in range(is_missed, 14):
        at, seconds = last_due_at - days_ago * 86_400, dice.uniform(35, 45)
        histostore.record(name, seconds, queue="reports", at=at + seconds)
        run = ScheduledRun(at, 0, f"sample-{days_ago}", "success", seconds)
        runtime().add_item(run.to_event(name))


def fill(started_at: float) -> None:
    """Write the newest hours first, and print a line once the first pages have what they show."""
    note_function(PROFILED_CLASS, render_invoice)
    _record_nightly_job("backups.dump_orders", started_at, 5, is_missed=False)
    _record_nightly_job("billing.close_day", started_at, 3, is_missed=True)
    for hours_back in range(_HOURS):
        for supervisor in SUPERVISORS:
            _SimulatedHour(supervisor, hours_back, started_at).play()
        histostore.flush(timeout=60)
        # A verdict is saved when it is first read, so a mark waits for the hour before it.
        for deploy in DEPLOYS:
            if deploy.minutes_before_start // 60 + 1 == hours_back:
                at = _minute_start(started_at, deploy.minutes_before_start) + 30
                histostore.mark_deploy(deploy.label, at=at)
        if hours_back + 1 == _HOURS_BEFORE_READY:
            print("ready", flush=True)


if __name__ == "__main__":
    fill(float(sys.argv[1]))
