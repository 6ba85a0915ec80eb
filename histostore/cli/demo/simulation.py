"""Plays the demo's workers through minutes that are past, and records what they would have."""

import random
import sys
from collections import defaultdict
from dataclasses import dataclass

import psutil

import histostore
from histostore.cli.demo import scenario
from histostore.cli.demo.invoices import render_invoice
from histostore.cli.demo.scenario import BROKEN_CLASS, MEGABYTE, JobClass, Supervisor
from histostore.errors import WorkerLost
from histostore.process.places import place_of
from histostore.process.runtime import runtime
from histostore.reasons import CRASHED
from histostore.storage.schema import fleet_tables, live
from histostore.storage.schema.fleet_tables import RestartEvent, Suspect, Usage, usage_rows
from histostore.storage.schema.tallies import Tally, add_tally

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


class SimulatedPool:
    def __init__(self, supervisor: Supervisor, started_at: float, seed: int) -> None:
        self._supervisor, self._started_at = supervisor, started_at
        # Seeded, so that every demo tells the same story.
        self._dice = random.Random(f"{supervisor.name} {seed}")
        self._workers = [
            _Worker(jobs_done=self._dice.randrange(scenario.RECYCLE_AFTER_JOBS))
            for _ in range(supervisor.worker_count)
        ]
        self._cpu_seconds = self._byte_seconds = 0.0
        self._waits: dict[str, list[float]] = defaultdict(list)

    def play_minute(self, minutes_back: int, traffic: float) -> None:
        start = (self._started_at // 60 - minutes_back) * 60
        self._cpu_seconds = self._byte_seconds = 0.0
        for second, job_class in self._arrivals(minutes_back, traffic):
            self._run(job_class, start + second)
        self._record_usage(start)
        self._record_backlog(start)

    def _arrivals(self, minutes_back: int, traffic: float) -> list[tuple[float, JobClass]]:
        arrivals = []
        for current in self._supervisor.job_classes:
            job_class = scenario.as_it_was(current, minutes_back)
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
        is_late = ended_at > self._started_at - 60 * scenario.BROKEN_MINUTES
        is_broken = is_late and worker is self._workers[0] and job_class.name == BROKEN_CLASS
        outcome = "failure" if is_broken else job_class.draw_outcome(dice)
        is_killed = outcome == "failure" and job_class.name == scenario.KILLING_CLASS
        error = None
        if outcome in scenario.ERRORS:
            error = WorkerLost() if is_killed else job_class.draw_error(dice, is_broken)
        if job_class.name == scenario.PROFILED_CLASS:
            self._sample(job_class, seconds, ended_at)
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
        if is_killed:
            self._replace(worker, CRASHED)
        elif worker.leaked_bytes >= scenario.RECYCLE_AFTER_GROWTH_BYTES:
            self._replace(worker, "memory", Suspect(job_class.name, "leak", worker.leaked_bytes))
        elif worker.jobs_done >= scenario.RECYCLE_AFTER_JOBS:
            self._replace(worker, "max_jobs")

    def _sample(self, job_class: JobClass, seconds: float, at: float) -> None:
        """Walk through the real function, and count the samples that each wait would get."""
        tally: Tally = {}

        def query(wait_seconds: float) -> None:
            if self._dice.random() < wait_seconds * 5:
                place = place_of([sys._getframe(1)], job_class.name)
                add_tally(tally, {place: [1, 200]})

        render_invoice(seconds, query)
        runtime().add_samples(job_class.name, job_class.queue, at, tally)

    def _replace(self, worker: _Worker, reason: str, suspect: Suspect | None = None) -> None:
        restart = RestartEvent(
            at=worker.free_at,
            supervisor=self._supervisor.name,
            queue_group=",".join(self._supervisor.queues),
            reason=reason,
            running=(scenario.KILLING_CLASS,) if reason == CRASHED else (),
            suspect=suspect,
            signal="SIGKILL" if reason == CRASHED else None,
            memory_bytes=_IDLE_WORKER_BYTES + worker.leaked_bytes,
        )
        for table, names, row in restart.rows():
            runtime().add_row(table, names, restart.at, row)
        if suspect:
            runtime().add_row(fleet_tables.SUSPECTS, *suspect.row(restart))
        runtime().add_item(restart.to_event())
        worker.leaked_bytes = worker.jobs_done = 0

    def _record_backlog(self, start: float) -> None:
        for queue in self._supervisor.queues:
            waits = [seconds for seconds in self._waits.pop(queue, ()) if seconds > 0.5]
            waiting = live.Waiting(len(waits), None, max(waits, default=0))
            load = live.QueueLoad()
            level = live.level_row(waiting, len(self._workers), start)
            runtime().add_row(live.LEVELS, (queue,), start, level)
            runtime().add_row(live.BACKLOG, (queue,), start, live.backlog_row(waiting, load))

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
            runtime().add_row(fleet_tables.FLEET, (self._supervisor.name,), minute, row)
