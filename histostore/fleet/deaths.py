"""Decides which workers died, what their journals say, and which deaths are restarts."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import psutil

from histostore.fleet.exit_status import ExitStatus
from histostore.fleet.processes import has_ended, is_zombie
from histostore.journal import endings, files, layout, reader
from histostore.journal.reader import Job, Status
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
    # What the integration knows, where the journal says nothing.
    told_job_class: str | None = None
    told_signal: str | None = None
    told_bytes: int | None = None

    @property
    def reason(self) -> str | None:
        return endings.reason_of(self.status) if self.status else None

    @property
    def signal_number(self) -> int:
        code = self.exit_code or 0
        if code > _SHELL_SIGNAL_BASE and self.status and self.status.pid != self.pid:
            return code - _SHELL_SIGNAL_BASE  # a wrapper script passes on how its child ended
        return max(-code, 0)

    def ending(self) -> Status:
        """Return what its journal says, with all else that is known of its end."""
        status = self.status or Status()
        at_exit_bytes = status[layout.MEMORY_BYTES] if status.reason else 0
        seen = {
            layout.DIED_AT: self.died_at or time.time(),
            layout.SIGNAL: self.signal_number,
            layout.MEMORY_BYTES: self.told_bytes or at_exit_bytes or self.sampled_bytes,
        }
        jobs = (Job(self.told_job_class),) if self.told_job_class else status.jobs
        cells = {**status.cells, **{cell: value for cell, value in seen.items() if value}}
        return replace(status, cells=cells, jobs=jobs)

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
        count_failures: bool,
    ) -> None:
        self._supervisor_pid = supervisor_pid
        self._folders = tuple(folders)
        self._crashes = crashes
        self._on_restart = on_restart
        self._count_failures = count_failures
        self._living: dict[int, Worker] = {}
        self._dead: list[Worker] = []

    def pass_over_earlier_deaths(self) -> None:
        """Of those from before the watch, nothing says whether they were replaced."""
        for status in self._dead_journals():
            self._release(Worker(status.pid), status)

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
        """Return the worker that had this pid last, with whatever its journal says."""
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
        if not worker.is_recorded and not (worker.status and worker.status.identity.is_worker):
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

    def _dead_journals(self) -> list[Status]:
        return [
            status
            for folder in self._folders
            for status in reader.read_all(
                path for path in reader.journals_in(folder) if not files.is_locked(path)
            )
            if not status[layout.IS_SEEN_BY_REPORTER] and self._is_ours(folder, status)
        ]

    def _release(self, worker: Worker, status: Status) -> None:
        """Leave a journal to the collectors, which send its runs and count its lost jobs."""
        ending = replace(worker, status=status).ending()
        told = (layout.DIED_AT, layout.SIGNAL, layout.MEMORY_BYTES) if worker.died_at else ()
        cells = {cell: ending.cells[cell] for cell in told if cell in ending.cells}
        if not self._count_failures:
            cells[layout.LOST_OUTCOME] = layout.LOST_OUTCOMES.index(None)
        if not status.identity.is_worker:  # or else its own integration decides
            cells[layout.IS_END_RECORDED] = 1
        reader.note(status.path, {**cells, layout.IS_SEEN_BY_REPORTER: 1})

    def _is_ours(self, folder: str, status: Status) -> bool:
        if status.ancestors[1] == self._supervisor_pid:
            return not files.is_watched(folder, status.ancestors[0])
        return status.ancestors[0] == self._supervisor_pid and status.pid != os.getpid()

    def _collect_files(self, just_died: list[Worker]) -> list[Worker]:
        """Match dead processes' files to workers. Returns the workers known by a file alone."""
        without_file = (worker for worker in self._dead if worker.status is None)
        known = {w.pid: w for w in (*without_file, *self._living.values(), *just_died)}
        unseen = []
        for status in self._dead_journals():
            is_child = status.ancestors[0] == self._supervisor_pid
            worker = known.get(status.pid) or (None if is_child else known.get(status.ancestors[0]))
            if worker is None and is_child:
                worker = known[status.pid] = Worker(status.pid, died_at=time.time())
                unseen.append(worker)
            # The children of a Python worker belong to its job; they are no wrapped workers.
            if worker is not None and (worker.pid == status.pid or not worker.is_python):
                worker.take(replace(status, chunks=(), unsent=b""))
                self._release(worker, status)
            else:
                self._release(Worker(status.pid), status)
        return unseen

    def _handle_death(self, worker: Worker) -> None:
        worker.forget_at = time.monotonic() + REPLACEMENT_SECONDS
        worker.is_replaced = worker.is_helper
        self._dead.append(worker)
        left_file_open = worker.status is not None and not worker.status[layout.IS_CLOSED]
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
