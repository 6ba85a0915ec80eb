"""Decides which workers died, what they left word of, and which deaths are restarts."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import psutil

from histostore.fleet.exit_status import ExitStatus, signal_name
from histostore.fleet.processes import has_ended, is_zombie
from histostore.recording import slot_files
from histostore.recording.slot_files import SlotContents
from histostore.storage.fleet_tables import CRASHED, SHUTDOWN

Crashes = Literal["replaced", "abrupt", "told"]

REPLACEMENT_SECONDS = 120
_SHELL_SIGNAL_BASE = 128


@dataclass(eq=False)
class Worker:
    """What is known of one worker process, living or dead."""

    pid: int
    process: psutil.Process | None = None
    status: ExitStatus | None = None
    is_python: bool = False
    sampled_bytes: int | None = None
    slot: SlotContents | None = None
    exit_code: int | None = None
    died_at: float | None = None
    forget_at: float = 0.0  # monotonic
    is_settled: bool = False
    is_replaced: bool = False
    # What the integration knows, where the slot says nothing.
    told_job_class: str | None = None
    told_signal: str | None = None
    told_bytes: int | None = None

    @property
    def reason(self) -> str | None:
        return self.slot.reason if self.slot else None

    @property
    def running(self) -> tuple[str, ...]:
        if self.told_job_class is not None:
            return (self.told_job_class,)
        return tuple(sorted({name for name, _ in self.slot.jobs})) if self.slot else ()

    @property
    def signal(self) -> str | None:
        code = self.exit_code or 0
        if code > _SHELL_SIGNAL_BASE and self.slot and self.slot.pid != self.pid:
            code = _SHELL_SIGNAL_BASE - code  # a wrapper script passes on how its child ended
        return self.told_signal or (signal_name(-code) if code < 0 else None)

    @property
    def memory_bytes(self) -> int | None:
        written_bytes = self.slot.memory_bytes if self.slot else None
        at_exit = written_bytes if self.reason else None
        return self.told_bytes or at_exit or self.sampled_bytes or written_bytes

    @property
    def is_helper(self) -> bool:
        """Tell the likes of a script's ``sleep`` from a worker that never ran a job."""
        return self.slot is None and not self.is_python and not self.exit_code

    def take(self, slot: SlotContents) -> None:
        # A process that replaces itself through exec opens another slot; its first word stands.
        if self.slot is None or self.slot.pid != slot.pid or not self.reason:
            self.slot = slot


class Deaths:
    """Follows the workers of one supervisor. The caller keeps other threads out."""

    def __init__(
        self,
        supervisor_pid: int,
        folders: Iterable[str],
        crashes: Crashes,
        *,
        on_restart: Callable[[Worker, str], None],
        on_jobs_lost: Callable[[SlotContents], None],
    ) -> None:
        self._supervisor_pid = supervisor_pid
        self._folders = tuple(folders)
        self._crashes = crashes
        self._on_restart = on_restart
        self._on_jobs_lost = on_jobs_lost
        self._living: dict[int, Worker] = {}
        self._dead: list[Worker] = []

    def discard_earlier_slots(self) -> None:
        """Drop deaths from before the watch, of which neither time nor replacement is known."""
        for folder, slot in self._slots():
            if not slot.is_alive and self._is_ours(folder, slot):
                slot_files.remove(slot.path)

    def update(self, workers: dict[psutil.Process, int]) -> None:
        """Take in the workers of a look that has just been made, and settle what has happened.

        The order matters. Deaths are checked after the look, so that no replacement is seen
        before the death that it makes up for; slots are read last, so that they are final.
        """
        seen = {worker.process for worker in (*self._living.values(), *self._dead)}
        newcomers = [self._meet(process) for process in workers if process not in seen]
        for worker in (*self._living.values(), *newcomers):
            if worker.process in workers:
                worker.sampled_bytes = workers[worker.process] or worker.sampled_bytes
                worker.is_python = _runs_python(worker.process, default=worker.is_python)
        died = self._bury(list(self._living.values()))
        self._living.update((worker.pid, worker) for worker in newcomers)
        short_lived = self._bury(newcomers)
        short_lived += self._collect_slots([*died, *short_lived])

        for worker in sorted(died, key=_claim_to_replacement):
            self._judge(worker)
        for worker in short_lived:
            self._fill_vacancy()
            self._judge(worker)
        for worker in newcomers:
            if worker.died_at is None:
                self._fill_vacancy()
        now = time.monotonic()
        self._dead = [w for w in self._dead if w.forget_at > now or w.process in workers]

    def find(self, pid: int) -> Worker:
        """Return the worker that had this pid last, with whatever its slot says."""
        self.update({})
        worker = self._living.get(pid) or next((w for w in self._dead[::-1] if w.pid == pid), None)
        if worker is not None:
            return worker
        try:
            # It started after the last look, and the next must know it for the same worker.
            worker = self._living[pid] = self._meet(psutil.Process(pid))
            self._fill_vacancy()
        except psutil.NoSuchProcess:
            worker = Worker(pid, forget_at=time.monotonic() + REPLACEMENT_SECONDS, is_replaced=True)
            self._dead.append(worker)
        return worker

    def settle(self, worker: Worker, reason: str) -> None:
        """Record the worker's end, unless that has been done or the end was planned."""
        if not worker.is_settled:
            worker.is_settled = True
            reason = worker.reason or reason
            if reason != SHUTDOWN:
                self._on_restart(worker, reason)

    def close(self) -> None:
        for worker in self._living.values():
            if worker.status is not None:
                worker.status.close()

    def _meet(self, process: psutil.Process) -> Worker:
        # A pool that tells of its deaths knows the status, and its forks would inherit ours.
        status = None if self._crashes == "told" else ExitStatus(process.pid)
        return Worker(process.pid, process, status)

    def _bury(self, workers: list[Worker]) -> list[Worker]:
        dead = [w for w in workers if w.process is not None and has_ended(w.process)]
        for worker in dead:
            del self._living[worker.pid]
            worker.died_at = time.time()
            if worker.status is not None and worker.process is not None:
                worker.exit_code = worker.status.exit_code(is_zombie=is_zombie(worker.process))
                worker.status.close()
        return dead

    def _slots(self) -> list[tuple[str, SlotContents]]:
        return [(f, slot) for f in self._folders for slot in slot_files.read_slots(f)]

    def _is_ours(self, folder: str, slot: SlotContents) -> bool:
        if slot.grandparent_pid == self._supervisor_pid:
            return not slot_files.is_watched(folder, slot.parent_pid)
        return slot.parent_pid == self._supervisor_pid and slot.pid != os.getpid()

    def _collect_slots(self, just_died: list[Worker]) -> list[Worker]:
        """Hand dead slots to their workers. Returns the workers known by their slots alone."""
        slotless = (worker for worker in self._dead if worker.slot is None)
        known = {w.pid: w for w in (*slotless, *self._living.values(), *just_died)}
        unseen = []
        for folder, slot in self._slots():
            if slot.is_alive or not self._is_ours(folder, slot) or not slot_files.remove(slot.path):
                continue
            self._on_jobs_lost(slot)
            is_child = slot.parent_pid == self._supervisor_pid
            worker = known.get(slot.pid) or (None if is_child else known.get(slot.parent_pid))
            if worker is None and is_child:
                worker = known[slot.pid] = Worker(slot.pid, died_at=time.time())
                unseen.append(worker)
            # The children of a Python worker are its job's business, not workers behind a script.
            if worker is not None and (worker.pid == slot.pid or not worker.is_python):
                worker.take(slot)
        return unseen

    def _judge(self, worker: Worker) -> None:
        worker.forget_at = time.monotonic() + REPLACEMENT_SECONDS
        worker.is_replaced = worker.is_helper
        self._dead.append(worker)
        left_slot_open = worker.slot is not None and not worker.slot.was_closed
        if worker.reason or (self._crashes == "abrupt" and left_slot_open):
            self.settle(worker, CRASHED)

    def _fill_vacancy(self) -> None:
        """Take a new worker for the replacement of the latest one to die."""
        now = time.monotonic()
        vacancies = [w for w in self._dead if not w.is_replaced and w.forget_at > now]
        if vacancies:
            vacancies[-1].is_replaced = True
            if self._crashes == "replaced":
                self.settle(vacancies[-1], CRASHED)


def _claim_to_replacement(worker: Worker) -> int:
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
