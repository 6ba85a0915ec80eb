"""Decides which workers died, what their status files say, and which deaths are restarts."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import psutil

from histostore.fleet.exit_status import ExitStatus, signal_name
from histostore.fleet.processes import has_ended, is_zombie
from histostore.journal import files, status_reader
from histostore.journal.status_reader import Status
from histostore.reasons import CRASHED, SHUTDOWN

Crashes = Literal["replaced", "abrupt", "told"]

REPLACEMENT_SECONDS = 120
_SHELL_SIGNAL_BASE = 128


@dataclass(eq=False)
class Worker:
    """What is known of one worker process, living or dead."""

    pid: int
    process: psutil.Process | None = None
    exit_status: ExitStatus | None = None
    is_python: bool = False
    sampled_bytes: int | None = None
    status: Status | None = None
    exit_code: int | None = None
    died_at: float | None = None
    forget_at: float = 0.0  # monotonic
    is_recorded: bool = False
    is_replaced: bool = False
    # What the integration knows, where the status file says nothing.
    told_job_class: str | None = None
    told_signal: str | None = None
    told_bytes: int | None = None

    @property
    def reason(self) -> str | None:
        return self.status.reason if self.status else None

    @property
    def running(self) -> tuple[str, ...]:
        if self.told_job_class is not None:
            return (self.told_job_class,)
        if self.status is None:
            return ()
        if self.reason == "memory" and not self.status.jobs and self.status.last_job_class:
            return (self.status.last_job_class,)  # a limit is checked once the job has ended
        return tuple(sorted({job.job_class for job in self.status.jobs}))

    @property
    def signal(self) -> str | None:
        code = self.exit_code or 0
        if code > _SHELL_SIGNAL_BASE and self.status and self.status.pid != self.pid:
            code = _SHELL_SIGNAL_BASE - code  # a wrapper script passes on how its child ended
        return self.told_signal or (signal_name(-code) if code < 0 else None)

    @property
    def memory_bytes(self) -> int | None:
        written_bytes = self.status.memory_bytes if self.status else None
        at_exit = written_bytes if self.reason else None
        return self.told_bytes or at_exit or self.sampled_bytes or written_bytes

    @property
    def is_helper(self) -> bool:
        """Tell the likes of a script's ``sleep`` from a worker that never ran a job."""
        return self.status is None and not self.is_python and not self.exit_code

    def take(self, status: Status) -> None:
        # A process that replaces itself through exec opens another file; its first reason stands.
        if self.status is None or self.status.pid != status.pid or not self.reason:
            self.status = status


class Deaths:
    """Follows the workers of one supervisor. The caller keeps other threads out."""

    def __init__(
        self,
        supervisor_pid: int,
        folders: Iterable[str],
        crashes: Crashes,
        *,
        on_restart: Callable[[Worker, str], None],
        on_jobs_lost: Callable[[Status], None],
    ) -> None:
        self._supervisor_pid = supervisor_pid
        self._folders = tuple(folders)
        self._crashes = crashes
        self._on_restart = on_restart
        self._on_jobs_lost = on_jobs_lost
        self._living: dict[int, Worker] = {}
        self._dead: list[Worker] = []

    def discard_earlier_files(self) -> None:
        """Drop deaths from before the watch, of which neither time nor replacement is known."""
        for folder, status in self._statuses():
            if not status.is_alive and self._is_ours(folder, status):
                files.remove(status.path)

    def update(self, workers: dict[psutil.Process, int]) -> None:
        """Take the workers of the latest reading, and record the restarts that it shows.

        The order matters. Deaths are checked after the reading, so that no replacement is seen
        before the death that it makes up for; files are read last, so that they are final.
        """
        seen = {worker.process for worker in (*self._living.values(), *self._dead)}
        new_workers = [self._new_worker(process) for process in workers if process not in seen]
        for worker in (*self._living.values(), *new_workers):
            if worker.process in workers:
                worker.sampled_bytes = workers[worker.process] or worker.sampled_bytes
                worker.is_python = _runs_python(worker.process, default=worker.is_python)
        died = self._take_dead(list(self._living.values()))
        self._living.update((worker.pid, worker) for worker in new_workers)
        short_lived = self._take_dead(new_workers)
        short_lived += self._collect_files([*died, *short_lived])

        for worker in sorted(died, key=_replacement_likelihood):
            self._handle_death(worker)
        for worker in short_lived:
            self._match_replacement()
            self._handle_death(worker)
        for worker in new_workers:
            if worker.died_at is None:
                self._match_replacement()
        now = time.monotonic()
        self._dead = [w for w in self._dead if w.forget_at > now or w.process in workers]

    def find(self, pid: int) -> Worker:
        """Return the worker that had this pid last, with whatever its status file says."""
        self.update({})
        worker = self._living.get(pid) or next((w for w in self._dead[::-1] if w.pid == pid), None)
        if worker is not None:
            return worker
        try:
            # It started after the last reading, and the next must know it for the same worker.
            worker = self._living[pid] = self._new_worker(psutil.Process(pid))
            self._match_replacement()
        except psutil.NoSuchProcess:
            worker = Worker(pid, forget_at=time.monotonic() + REPLACEMENT_SECONDS, is_replaced=True)
            self._dead.append(worker)
        return worker

    def record_end(self, worker: Worker, reason: str) -> None:
        """Record the worker's end, unless that has been done."""
        if not worker.is_recorded:
            worker.is_recorded = True
            self._on_restart(worker, worker.reason or reason)

    def close(self) -> None:
        for worker in self._living.values():
            if worker.exit_status is not None:
                worker.exit_status.close()

    def _new_worker(self, process: psutil.Process) -> Worker:
        # A pool that tells of its deaths knows the status, and its forks would inherit ours.
        exit_status = None if self._crashes == "told" else ExitStatus(process.pid)
        return Worker(process.pid, process, exit_status)

    def _take_dead(self, workers: list[Worker]) -> list[Worker]:
        dead = [w for w in workers if w.process is not None and has_ended(w.process)]
        for worker in dead:
            del self._living[worker.pid]
            worker.died_at = time.time()
            if worker.exit_status is not None and worker.process is not None:
                worker.exit_code = worker.exit_status.exit_code(is_zombie=is_zombie(worker.process))
                worker.exit_status.close()
        return dead

    def _statuses(self) -> list[tuple[str, Status]]:
        return [(f, status) for f in self._folders for status in status_reader.read_all(f)]

    def _is_ours(self, folder: str, status: Status) -> bool:
        if status.grandparent_pid == self._supervisor_pid:
            return not status_reader.is_watched(folder, status.parent_pid)
        return status.parent_pid == self._supervisor_pid and status.pid != os.getpid()

    def _collect_files(self, just_died: list[Worker]) -> list[Worker]:
        """Match dead processes' files to workers. Returns the workers known by a file alone."""
        without_file = (worker for worker in self._dead if worker.status is None)
        known = {w.pid: w for w in (*without_file, *self._living.values(), *just_died)}
        unseen = []
        for folder, status in self._statuses():
            is_dead_worker = not status.is_alive and self._is_ours(folder, status)
            if not is_dead_worker or not files.remove(status.path):
                continue
            self._on_jobs_lost(status)
            is_child = status.parent_pid == self._supervisor_pid
            worker = known.get(status.pid) or (None if is_child else known.get(status.parent_pid))
            if worker is None and is_child:
                worker = known[status.pid] = Worker(status.pid, died_at=time.time())
                unseen.append(worker)
            # The children of a Python worker belong to its job; they are no wrapped workers.
            if worker is not None and (worker.pid == status.pid or not worker.is_python):
                worker.take(status)
        return unseen

    def _handle_death(self, worker: Worker) -> None:
        worker.forget_at = time.monotonic() + REPLACEMENT_SECONDS
        worker.is_replaced = worker.is_helper
        self._dead.append(worker)
        left_file_open = worker.status is not None and not worker.status.was_closed
        if worker.reason or (self._crashes == "abrupt" and left_file_open):
            self.record_end(worker, CRASHED)

    def _match_replacement(self) -> None:
        """Take a new worker for the replacement of the latest one to die."""
        now = time.monotonic()
        unreplaced = [w for w in self._dead if not w.is_replaced and w.forget_at > now]
        if unreplaced:
            unreplaced[-1].is_replaced = True
            if self._crashes == "replaced":
                self.record_end(unreplaced[-1], CRASHED)


def _replacement_likelihood(worker: Worker) -> int:
    """Order workers that died together: the last is the likeliest to have been replaced."""
    return {SHUTDOWN: 0, None: 1}.get(worker.reason, 2)


def _runs_python(process: psutil.Process, *, default: bool) -> bool:
    try:
        program = os.path.basename(process.exe()).lower()
    except psutil.AccessDenied:
        return True
    except psutil.Error:
        return default
    return "python" in program or "pypy" in program if program else default
