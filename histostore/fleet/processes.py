"""Reads the memory and CPU time of a supervisor's process tree."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import psutil

Workers = Literal["children", "self"] | Callable[[], Iterable[int]]

_MULTIPROCESSING_COMMAND = re.compile(
    r"from multiprocessing\.(forkserver|resource_tracker) import main"
)


@dataclass(frozen=True)
class ProcessReading:
    parent_pid: int
    memory_bytes: int
    own_cpu_seconds: float
    reaped_cpu_seconds: float


@dataclass(frozen=True)
class TreeReading:
    """One reading of the tree. ``cpu_seconds`` is what the workers used since the last."""

    workers: dict[psutil.Process, int]  # each one's resident bytes, its descendants' included
    supervisor_memory_bytes: int
    cpu_seconds: float


def has_ended(process: psutil.Process) -> bool:
    """Tell whether the process is gone. Another process with its pid does not count as it."""
    return not process.is_running() or is_zombie(process)


def is_zombie(process: psutil.Process) -> bool:
    try:
        is_defunct = process.is_running() and process.status() == psutil.STATUS_ZOMBIE
        # Linux says "zombie" of the main thread while others still hold the process's files.
        return is_defunct and (not psutil.LINUX or process.num_threads() <= 1)
    except psutil.Error:
        return False


def _serves_multiprocessing(child: psutil.Process, supervisor: psutil.Process) -> bool:
    """Tell multiprocessing's resource tracker, and its fork server, whose children are workers."""
    try:
        command = child.cmdline()
        return (
            bool(_MULTIPROCESSING_COMMAND.search(" ".join(command)))
            and command != supervisor.cmdline()
        )
    except psutil.Error:
        return False


def _read(process: psutil.Process) -> ProcessReading:
    with process.oneshot():
        cpu = process.cpu_times()
        memory_bytes = 0
        with suppress(psutil.ZombieProcess):
            memory_bytes = process.memory_info().rss
        reaped_seconds = cpu.children_user + cpu.children_system
        return ProcessReading(process.ppid(), memory_bytes, cpu.user + cpu.system, reaped_seconds)


class ProcessTree:
    """A supervisor and its descendants.

    Processes are keys, not pids: psutil compares them by pid and start time, so a reused pid is a
    new process.
    """

    def __init__(self, supervisor: psutil.Process, workers: Workers) -> None:
        self._supervisor = supervisor
        self._workers = workers
        self._previous: dict[psutil.Process, ProcessReading] = {}
        self._known_workers: set[psutil.Process] = set()
        self._counted_seconds_due = 0.0
        self._service_pids: set[int] = set()
        self._host_pids: list[int] = []
        self._descendant_pids: list[int] = []

    def read(self) -> TreeReading | None:
        """Look at every process, or return None if the supervisor is gone."""
        readings = {}
        try:
            # Parents come before their children, so a child that is reaped in the middle of the
            # reading cannot be counted both as itself and in its parent.
            for pid in (self._supervisor.pid, *self._descendants()):
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    process = psutil.Process(pid)
                    readings[process] = _read(process)
        except psutil.NoSuchProcess:
            return None
        if self._supervisor not in readings or has_ended(self._supervisor):
            return None

        worker_of = self._worker_of_each(readings)
        memory = dict.fromkeys(worker_of.values(), 0)
        for process, reading in readings.items():
            if process.pid in worker_of:
                memory[worker_of[process.pid]] += reading.memory_bytes
        cpu_seconds = self._cpu_seconds(readings, worker_of) if self._previous else 0.0
        self._previous, self._known_workers = readings, set(memory)
        is_own_worker = self._workers == "self"
        supervisor_bytes = 0 if is_own_worker else readings[self._supervisor].memory_bytes
        return TreeReading(memory, supervisor_bytes, cpu_seconds)

    def _descendants(self) -> list[int]:
        """The search reads every process on the host, so it waits until one has come or gone."""
        host_pids = psutil.pids()
        if host_pids != self._host_pids:
            self._descendant_pids = [p.pid for p in self._supervisor.children(recursive=True)]
            self._host_pids = host_pids
        return self._descendant_pids

    def _worker_of_each(
        self, readings: dict[psutil.Process, ProcessReading]
    ) -> dict[int, psutil.Process]:
        if callable(self._workers):
            # A pool stops listing a worker that is still draining.
            pids = {*self._workers(), *(w.pid for w in self._known_workers if w in readings)}
        elif self._workers == "self":
            pids = {self._supervisor.pid}
        else:
            children = [p for p, r in readings.items() if r.parent_pid == self._supervisor.pid]
            self._service_pids = {
                p.pid for p in children if _serves_multiprocessing(p, self._supervisor)
            }
            parents = {self._supervisor.pid, *self._service_pids}
            pids = {p.pid for p, r in readings.items() if r.parent_pid in parents}
            pids -= {os.getpid(), *self._service_pids}
        worker_of: dict[int, psutil.Process] = {}
        for process, reading in readings.items():
            if process.pid in pids:
                worker_of[process.pid] = process
            elif reading.parent_pid in worker_of:
                worker_of[process.pid] = worker_of[reading.parent_pid]
        return worker_of

    def _cpu_seconds(
        self, readings: dict[psutil.Process, ProcessReading], worker_of: dict[int, psutil.Process]
    ) -> float:
        nothing_yet = ProcessReading(0, 0, 0.0, 0.0)
        living_seconds = reaped_seconds = 0.0
        reaper_pids = {self._supervisor.pid, *self._service_pids}
        for process, now in readings.items():
            before = self._previous.get(process, nothing_yet)
            if process.pid in worker_of:
                living_seconds += max(now.own_cpu_seconds - before.own_cpu_seconds, 0)
            if process.pid in worker_of or process.pid in reaper_pids:
                reaped_seconds += max(now.reaped_cpu_seconds - before.reaped_cpu_seconds, 0)

        # A parent is credited with a child's whole life when it reaps it. That is how a process
        # that lived between two readings is counted; for any other, the part already seen is taken
        # off. The credit shows at this reading or the next, or never if the parent ignores SIGCHLD.
        vanished_seconds = sum(
            before.own_cpu_seconds + before.reaped_cpu_seconds
            for process, before in self._previous.items()
            if process not in readings
        )
        unseen_seconds = max(reaped_seconds - self._counted_seconds_due, 0) - vanished_seconds
        self._counted_seconds_due = max(-unseen_seconds, 0)
        return living_seconds + max(unseen_seconds, 0)
