"""Decides which workers died, what their journals say, and which deaths are restarts."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Literal

import psutil

from histostore.fleet.exit_status import ExitStatus
from histostore.fleet.processes import has_ended, is_zombie
from histostore.journal import endings, files, layout, reader
from histostore.journal.reader import Status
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
    sampled_bytes: int = 0
    status: Status | None = None
    exit_code: int = 0
    died_at: float = 0.0
    forget_at: float = 0.0  # monotonic
    is_recorded: bool = False
    is_replaced: bool = False

    @property
    def reason(self) -> str | None:
        return endings.reason_of(self.status) if self.status else None

    def seen_cells(self, status: Status) -> dict[int, float]:
        """Return what has been seen of its end from outside, as cells for this journal."""
        # A wrapper script passes on how its child ended.
        is_passed_on = self.exit_code > _SHELL_SIGNAL_BASE and status.pid not in (0, self.pid)
        signal = self.exit_code - _SHELL_SIGNAL_BASE if is_passed_on else max(-self.exit_code, 0)
        at_exit_bytes = status[layout.MEMORY_BYTES] if status.reason else 0
        cells = {
            layout.DIED_AT: self.died_at or time.time(),
            layout.SIGNAL: signal,
            layout.MEMORY_BYTES: at_exit_bytes or self.sampled_bytes,
        }
        return {cell: value for cell, value in cells.items() if value}


class Deaths:
    """Follows the workers of one supervisor. The caller keeps other threads out.

    It adds what it has seen to a dead worker's journal, and leaves that to the collectors, which
    send its runs and count its lost jobs. ``on_end`` is given each end that is a restart.
    """

    def __init__(
        self,
        supervisor_pid: int,
        folders: list[str],
        crashes: Crashes,
        on_end: Callable[[Worker, str], None],
        count_failures: bool,
    ) -> None:
        self._supervisor_pid = supervisor_pid
        self._folders = folders
        self._crashes = crashes
        self._on_end = on_end
        self._count_failures = count_failures
        self._living: dict[int, Worker] = {}
        self._dead: list[Worker] = []
        # Of deaths from before the watch, nothing says whether they were replaced.
        for status in self._dead_journals() if crashes == "replaced" else ():
            self._release(status, {})

    def update(self, workers: dict[psutil.Process, int]) -> None:
        """Take the workers of the latest reading, and record the restarts that it shows.

        The order matters. Deaths are checked after each sight of a new worker, so that none is
        seen before the death that it makes up for; journals are read last, so that they are final.
        """
        earlier = {worker.process for worker in (*self._living.values(), *self._dead)} - {None}
        died = self._take_dead()
        new = [self._add_worker(process) for process in workers if process not in earlier]
        for worker in (*died, *self._living.values()):
            if worker.process in workers:
                worker.sampled_bytes = workers[worker.process] or worker.sampled_bytes
                worker.is_python = _runs_python(worker.process, default=worker.is_python)
        died += self._take_dead() if new else []
        while unseen := self._match_journals(died):
            died += [*unseen, *self._take_dead()]

        # Of workers that died together, one that asked to be recycled is the likeliest replaced.
        likelihood = {SHUTDOWN: 0, None: 1}
        for worker in sorted(died, key=lambda each: likelihood.get(each.reason, 2)):
            if worker.process in earlier:
                self._handle_death(worker)
        for worker in died:
            if worker.process not in earlier:
                self._match_replacement()
                self._handle_death(worker)
        for worker in new:
            if not worker.died_at:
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
            worker = self._add_worker(psutil.Process(pid))
            self._match_replacement()
        except psutil.NoSuchProcess:
            self._handle_death(worker := Worker(pid))
        return worker

    def _add_worker(self, process: psutil.Process) -> Worker:
        # A pool that tells of its deaths knows the status, and its forks would inherit ours.
        exit_status = None if self._crashes == "told" else ExitStatus(process.pid)
        worker = self._living[process.pid] = Worker(process.pid, process, exit_status)
        return worker

    def _take_dead(self) -> list[Worker]:
        dead = [w for w in self._living.values() if w.process and has_ended(w.process)]
        for worker in dead:
            del self._living[worker.pid]
            worker.died_at, status, worker.exit_status = time.time(), worker.exit_status, None
            if status and worker.process:
                worker.exit_code = status.exit_code(is_zombie=is_zombie(worker.process)) or 0
        return dead

    def _dead_journals(self) -> Iterator[Status]:
        for folder in self._folders:
            for status in reader.read_all(filterfalse(files.is_locked, reader.journals_in(folder))):
                parent, grandparent = status.ancestors
                is_child = parent == self._supervisor_pid and status.pid != os.getpid()
                is_grandchild = grandparent == self._supervisor_pid
                is_ours = not files.is_watched(folder, parent) if is_grandchild else is_child
                if is_ours and not status[layout.IS_SEEN_BY_REPORTER]:
                    yield status

    def _match_journals(self, just_died: list[Worker]) -> list[Worker]:
        """Give dead processes' journals to their workers. Return those known by a journal alone."""
        without_journal = (worker for worker in self._dead if worker.status is None)
        known = {w.pid: w for w in (*without_journal, *self._living.values(), *just_died)}
        unseen = []
        for status in self._dead_journals():
            if status.pid not in known and status.ancestors[0] == self._supervisor_pid:
                known[status.pid] = Worker(status.pid, died_at=time.time())
                unseen.append(known[status.pid])
            # The children of a Python worker belong to its job; those of a script are the worker.
            parent = known.get(status.ancestors[0])
            worker = known.get(status.pid) or (parent if parent and not parent.is_python else None)
            # A process that replaces itself through exec opens another; its first reason stands.
            if worker and not (worker.status and worker.status.pid == status.pid and worker.reason):
                worker.status = replace(status, chunks=(), unsent=b"")
            self._release(status, worker.seen_cells(status) if worker and worker.died_at else {})
        return unseen

    def _release(self, status: Status, cells: dict[int, float]) -> None:
        if not self._count_failures:
            cells[layout.LOST_OUTCOME] = layout.LOST_OUTCOMES.index(None)
        if not status.identity.is_worker:  # or else its own integration decides
            cells[layout.IS_END_RECORDED] = 1
        reader.note(status.path, {**cells, layout.IS_SEEN_BY_REPORTER: 1})

    def _handle_death(self, worker: Worker) -> None:
        worker.forget_at = time.monotonic() + REPLACEMENT_SECONDS
        # The likes of a script's `sleep` are no workers, and wait for no replacement.
        worker.is_replaced = not (worker.status or worker.is_python or worker.exit_code)
        self._dead.append(worker)
        is_abrupt = worker.status is not None and not worker.status[layout.IS_CLOSED]
        if worker.reason or (self._crashes == "abrupt" and is_abrupt):
            self._on_end(worker, CRASHED)

    def _match_replacement(self) -> None:
        """Take a new worker for the replacement of the latest one to die."""
        now = time.monotonic()
        if unreplaced := [w for w in self._dead if not w.is_replaced and w.forget_at > now]:
            unreplaced[-1].is_replaced = True
            if self._crashes == "replaced":
                self._on_end(unreplaced[-1], CRASHED)


def _runs_python(process: psutil.Process, *, default: bool) -> bool:
    try:
        program = os.path.basename(process.exe()).lower()
    except psutil.AccessDenied:
        return True
    except psutil.Error:
        return default
    return "python" in program or "pypy" in program if program else default
