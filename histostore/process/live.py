"""The status that a worker sends with each flush: who it is, and what it is running.

A worker may have several processes. Each writes a snapshot to its journal at every flush, and
one that sends the status reads the others' journals. Runs come from their entries, so one is
seen even while it keeps its own process's sender from running.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from histostore.journal import layout, reader
from histostore.journal.checks import LONGEST_SECONDS
from histostore.journal.errors import describe_frames
from histostore.journal.files import is_locked
from histostore.journal.journal import Journal
from histostore.journal.processes import process_id
from histostore.journal.reader import Job
from histostore.journal.work import parse_snapshot, summarise_work
from histostore.process.stacks import frames_of, thread_frames
from histostore.reasons import SHUTDOWN
from histostore.settings import Settings
from histostore.storage.connection import Command, Dated
from histostore.storage.schema.live import Waiting, WorkerStatus, add_up
from histostore.storage.schema.work import WORK_MINUTES
from histostore.storage.write.live import LiveCommands

if TYPE_CHECKING:
    from histostore.process.role import Role
    from histostore.recording.run import Run

MAX_LISTED_RUNS = 100
MAX_STACKS = 20
MAX_QUEUES = 200
_MAX_CLASSES = 20
_SHUTDOWN_CELL = layout.reason_cell(SHUTDOWN)


class Broker(Protocol):
    """What an integration knows of its queues. Only the thread that measures them calls it."""

    def queue_names(self) -> Iterable[str]:
        """Name every queue that the application knows, consumed or not."""

    def measure(self, queues: list[str]) -> Mapping[str, Waiting]:
        """Count what waits in the broker, changing nothing. Leave out what it cannot tell."""


@dataclass(frozen=True)
class WorkerInfo:
    """What an integration knows of its worker. The functions are called at each flush."""

    name: str
    queues: Callable[[], Iterable[str]]
    # These two are about this process, and its pool if it has one.
    slots: Callable[[], int | None]
    held: Callable[[], Mapping[str, Waiting] | None] = dict
    broker: Broker | None = None
    # The pids of the children that run its jobs, if it has a pool of them.
    children: Callable[[], Iterable[int]] | None = None
    # Whether those last. Otherwise they count as part of this process on the fleet's charts.
    has_pool: bool = True
    # Whether it asks for jobs at intervals, so that a peer which asks sooner may get them all.
    polls: bool = False
    # The process that people started. If that is the parent, its children are one worker.
    main_pid: int = field(default_factory=lambda: os.getpid())
    # A fork inherits this object, and is not the worker.
    own_pid: int = field(default_factory=lambda: os.getpid())


class LiveStatus:
    """One process's part in its worker's status. The sender's thread calls it."""

    def __init__(self, settings: Settings, role: Role, journal: Journal, folder: str) -> None:
        self.commands = LiveCommands(settings)
        self.info = role.worker if role.worker and role.worker.own_pid == os.getpid() else None
        self.main_pid = os.getppid() if role.is_pool_child else os.getpid()
        self.main_pid = self.info.main_pid if self.info else self.main_pid
        self.readings: dict[str, Waiting] = {}  # from record_queue, until the next flush
        # A process that only calls record() is no worker.
        self.is_on = settings.live and self.info is not None
        self._settings = settings
        self._journal = journal
        self._folder = folder
        self._is_pool_child = role.is_pool_child
        self._started = time.perf_counter()
        self._is_listed = self._has_left = False
        self._without_journal: set[int] = set()
        self._most_delayed: dict[float, int] = {}  # by minute

    @cached_property
    def worker_id(self) -> int:
        return process_id(self.main_pid)

    @property
    def is_shared(self) -> bool:
        """Whether other processes of the worker read this one's journal."""
        return self._settings.live and self.main_pid != os.getpid()

    def beat(self, cut_off_seconds: float) -> list[Command | Dated]:
        """Return the commands that bring the status up to date."""
        return [*self.take_readings(), *self._status_commands(cut_off_seconds)]

    def take_readings(self) -> list[Command]:
        queues = list(self.readings)
        return [self.commands.reading(queue, self.readings.pop(queue)) for queue in queues]

    def _status_commands(self, cut_off_seconds: float) -> Sequence[Command | Dated]:
        # A worker may announce its exit and then go on with a job.
        if not self.is_on or (self._has_left and not self._journal.running):
            return self.leave()
        runs = sorted(self._journal.running.copy().values(), key=lambda run: run.started)
        snapshot = self._snapshot(runs)
        if self.is_shared:
            self._journal.file.write_snapshot(_fitting(snapshot))
        if self._is_pool_child:
            return []
        jobs = [
            Job(r.job_class, r.queue, r.is_ignored, r.started, r.job_id, tenant=r.tenant)
            for r in runs
        ]
        processes = [(os.getpid(), jobs, snapshot)]
        others = self._other_processes()
        processes += [(each.pid, list(each.jobs), parse_snapshot(each.snapshot)) for each in others]
        status, stacks = self._status(processes)
        status.is_busy_known = self._sees_every_process(others)
        status.is_stopping = self._journal.file.cells[layout.REASON] == _SHUTDOWN_CELL
        is_new, self._is_listed = not self._is_listed, True
        return [self.commands.status(status, stacks, cut_off_seconds, is_new=is_new)]

    def _sees_every_process(self, others: list[reader.Status]) -> bool:
        """A child that has no journal at two flushes in a row is not merely starting."""
        children = {*self.info.children()} if self.info and self.info.children else set()
        before, self._without_journal = self._without_journal, children - {s.pid for s in others}
        is_cut_off = (self.is_shared or children) and self._journal.file.path is None
        return not (is_cut_off or before & self._without_journal)

    def leave(self) -> list[Command]:
        """Return the commands that take the worker off the list, if no process of it is left."""
        self._has_left = self.is_on
        was_listed, self._is_listed = self._is_listed, False
        if self.is_shared:
            self._journal.file.write_snapshot(_fitting({"work": self._journal.work.dump()}))
        # Looked at after that write, so that of two which leave together one sees the other gone.
        is_last = was_listed and not (
            self.is_shared
            and any(b'"taken"' in status.snapshot for status in self._other_processes())
        )
        return self.commands.leave(f"{self.worker_id:x}") if is_last else []

    def _other_processes(self) -> list[reader.Status]:
        paths = reader.journals_in(self._folder, of_parent=self.main_pid) if self.info else []
        statuses = reader.read_all(
            p for p in paths if p != self._journal.file.path and is_locked(p)
        )
        return [each for each in statuses if each.identity.worker_id == self.worker_id]

    def _snapshot(self, runs: list[Run]) -> dict[str, Any]:
        stacks, threads = [], thread_frames() if runs else {}
        for run in runs[:MAX_STACKS]:
            frames = [
                (frame, frame.f_lineno) for frame in frames_of(run.thread_id, run.task, threads)
            ]
            if frames and run in self._journal.running.copy().values():
                stack = describe_frames(frames, run.job_class)
                stacks.append([run.started, stack])
        return {
            "taken": time.perf_counter(),
            "stacks": stacks,
            "work": self._journal.work.dump(),
            "slots": self.info.slots() if self.info else None,
            "held": (self.info.held() if self.info else None) or {},
        }

    def _status(
        self, processes: list[tuple[int, list[Job], dict[str, Any]]]
    ) -> tuple[WorkerStatus, dict[str, Any]]:
        now, interval = time.perf_counter(), self._settings.flush_interval
        every_job = [(job, pid, snapshot) for pid, jobs, snapshot in processes for job in jobs]
        counted = [each for each in every_job if not each[0].is_ignored]
        dated = sorted(counted, key=lambda each: each[0].started)
        running, stacks = [], dict[str, Any]()
        for job, pid, snapshot in dated[:MAX_LISTED_RUNS]:
            age_seconds, key = max(now - job.started, 0), None
            # A process that has stopped taking snapshots may be on any other line by now.
            is_current = snapshot.get("taken", 0) > now - 2 * interval - 1
            stack = _stack_of(job, snapshot) if age_seconds > interval and is_current else None
            if stack is not None and len(stacks) < MAX_STACKS:
                key = f"{pid}:{job.started}"
                stacks[key] = stack
            running.append((*job[:2], job.job_id, pid, round(age_seconds, 3), key, job.tenant))

        held = defaultdict(list)
        for _, _, snapshot in processes:
            for queue, waiting in snapshot.get("held", {}).items():
                held[queue].append(Waiting(*waiting))
        slots = [count for _, _, snapshot in processes if (count := snapshot.get("slots"))]
        seen_queues = {*self._journal.numbers.copy(), *(job.queue for job, _, _ in counted)}
        classes = Counter(job.job_class for job, _, _ in counted)
        status = WorkerStatus(
            id=f"{self.worker_id:x}",
            name=self.info.name if self.info else default_name(),
            host=socket.gethostname(),
            pid=self.main_pid,
            queues=sorted(self.info.queues() if self.info else seen_queues)[:MAX_QUEUES],
            release=self._settings.release,
            uptime_seconds=round(now - self._started, 3),
            slots=sum(slots) or None,
            busy=len(every_job),
            busy_classes=dict(classes.most_common(_MAX_CLASSES)),
            running=running,
            unlisted_runs=len(counted) - len(running),
            held={queue: add_up(parts) for queue, parts in list(held.items())[:MAX_QUEUES]},
            work=summarise_work(each.get("work") for _, _, each in processes)._asdict(),
            polls=bool(self.info and self.info.polls),
            released=self._fall(sum(w.scheduled or 0 for own in held.values() for w in own)),
        )
        return status, stacks

    def _fall(self, delayed: int) -> int:
        minute = time.monotonic() // 60
        most = {at: n for at, n in self._most_delayed.items() if at >= minute - WORK_MINUTES}
        self._most_delayed = most | {minute: max(most.get(minute, 0), delayed)}
        return max(self._most_delayed.values()) - delayed


def default_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def waiting_of(jobs: Iterable[tuple[str | None, float | None]], unread: int = 0) -> Waiting:
    """Sum up jobs, each a class and when it is due, and ``unread`` more that stand behind them."""
    now, listed = time.time(), list(jobs)
    due = [(job_class, due_at) for job_class, due_at in listed if (due_at or 0) <= now + 1]
    ages = [round(max(now - due_at, 0), 3) for _, due_at in due if due_at is not None]
    ages = [age for age in ages if age <= LONGEST_SECONDS]  # older ones come from a broken stamp
    classes = Counter(job_class[:512] for job_class, _ in due if job_class)
    return Waiting(
        len(due) + unread,
        len(listed) - len(due),
        max(ages, default=None),
        dict(classes.most_common(5)),
    )


def waiting_by_queue(jobs: Iterable[tuple[str, str | None, float | None]]) -> dict[str, Waiting]:
    """Sum up jobs, each a queue, a class and when it is due."""
    by_queue = defaultdict(list)
    for queue, job_class, due_at in jobs:
        by_queue[queue].append((job_class, due_at))
    return {queue: waiting_of(own) for queue, own in by_queue.items()}


def _stack_of(job: Job, snapshot: dict[str, Any]) -> Any:
    return next((stack for at, stack in snapshot.get("stacks", ()) if at == job.started), None)


def _fitting(snapshot: dict[str, Any]) -> bytes:
    """Leave out the youngest runs' stacks until the snapshot fits the journal."""
    stacks = snapshot.get("stacks", [])
    for count in range(len(stacks), -1, -1):
        data = json.dumps({**snapshot, "stacks": stacks[:count]}, separators=(",", ":")).encode()
        if len(data) <= layout.SNAPSHOT_BYTES:
            return data
    return b"{}"
