"""The reporter: a thread that watches one supervisor's workers."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import get_args

import psutil

from histostore.fleet.deaths import Crashes, Deaths, Worker
from histostore.fleet.processes import ProcessTree, Workers, has_ended
from histostore.fleet.usage import UsageMean, UsageWriter
from histostore.journal import endings, files, format_1, layout
from histostore.journal.layout import Supervisor
from histostore.journal.processes import signal_name
from histostore.journal.reader import Job, Status
from histostore.names import check_name, printable
from histostore.process.runtime import runtime, take_on
from histostore.reasons import RESTART_REASONS, SHUTDOWN
from histostore.storage.schema.fleet_tables import Usage

_POLL_SECONDS = 0.5
_PAUSE_PER_CPU_SECOND = 100  # so that polling takes at most 1% of a core
_FIRST_SAMPLE_SECONDS = 1.0
# CPU time moves in ticks of 10 ms, which over a shorter span would read as whole cores.
_SHORTEST_LAST_SPAN_SECONDS = 0.2
_LONGEST_GAP_SECONDS = 60

_log = logging.getLogger("histostore")


class Reporter:
    """Records the memory, CPU and restarts of one supervisor's workers.

    With insights off it records nothing. It is also a context manager.

    Args:
        supervisor: The name on the charts: the same on every host and after every deploy.
        pid: The supervisor's process. By default, this one.
        queues: The queues that it serves, as names or one text with commas. They label restarts.
        workers: ``"children"``, the supervisor's direct children, less the reporter's own process;
            a callable that returns the pids of those children or grandchildren that are workers;
            or ``"self"``, when the process runs jobs itself. A worker's descendants count with it.
        crashes: When a worker that gave no reason is ``crashed``: ``"replaced"``, if another takes
            its place; ``"abrupt"``, if it skipped its exit hooks, replaced or not; ``"told"``,
            only by ``worker_ended``. A reason given through ``report_exit`` is always recorded.
            A crash that kills the reporter too is recorded by the next process there.
        count_failures: Whether a job that dies with its worker is counted as a failure here. Turn
            it off where a hook of the framework counts it.
    """

    def __init__(
        self,
        supervisor: str,
        *,
        pid: int | None = None,
        queues: str | Iterable[str] = (),
        workers: Workers = "children",
        crashes: Crashes = "replaced",
        count_failures: bool = True,
    ) -> None:
        if not callable(workers) and workers not in ("children", "self"):
            raise ValueError(f"workers must be 'children', 'self' or a callable, not {workers!r}")
        if crashes not in get_args(Crashes):
            raise ValueError(f"crashes must be one of {get_args(Crashes)}, not {crashes!r}")
        self._names = Supervisor.of(supervisor, queues)
        self._supervisor = _find_process(os.getpid() if pid is None else pid)
        self._workers = workers
        self._crashes = crashes
        self._count_failures = count_failures
        self._writer = UsageWriter(self._names.name)
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._cleanup = ExitStack()
        # Not a flag: a forked child inherits the object, but not its thread.
        self._running_in_pid: int | None = None
        self._deaths: Deaths | None = None
        self._has_failed = False

    def start(self) -> None:
        """Begin to watch, in a thread. Raises ValueError if the process has a reporter already."""
        settings = runtime().settings
        if self._is_running or not (settings.enabled and settings.insights):
            return
        self._interval = settings.sample_interval
        self._tree = ProcessTree(self._supervisor, self._workers)
        self._folders = _journal_folders(self._supervisor)
        self._follow_deaths()
        self._mean = UsageMean()
        self._polled_at: float | None = None
        self._running_in_pid = os.getpid()
        self._stopping = threading.Event()
        self._poll()
        runtime().start()
        threading.Thread(
            target=self._run, args=(self._stopping,), name="histostore-reporter", daemon=True
        ).start()
        atexit.register(self.stop)

    def stop(self) -> None:
        """Take a last reading and stop. The next flush, or the exit hook, sends the rest."""
        if not self._is_running:  # as in a fork, which may have inherited the lock while held
            return
        self._stopping.set()
        with self._lock:
            if not self._is_running:
                return
            self._poll()
            self._running_in_pid = None
            is_long_enough = self._mean.seconds >= _SHORTEST_LAST_SPAN_SECONDS
            mean = self._mean if is_long_enough else UsageMean()
            self._writer.add_sample(mean, is_last=True)
            self._cleanup.close()
            self._deaths = None
        atexit.unregister(self.stop)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the supervisor has ended, and return True; or False after ``timeout``."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not has_ended(self._supervisor):
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return False
            time.sleep(min(remaining, 0.1))
        return True

    def worker_ended(
        self,
        reason: str,
        *,
        pid: int | None = None,
        job_class: str | None = None,
        signal: int | str | None = None,
        memory_bytes: int | None = None,
    ) -> None:
        """Record a worker's end that the framework knows of. It counts no failure.

        ``reason`` is ``crashed`` or one that ``report_exit`` takes; ``shutdown`` records nothing.
        With ``pid``, a worker is recorded once however often it is told of, a reason that it gave
        itself wins, and the job and the memory default to the last ones known.
        """
        if reason not in (*RESTART_REASONS, SHUTDOWN):
            reasons = ", ".join((*RESTART_REASONS, SHUTDOWN))
            raise ValueError(f"reason must be one of {reasons}, not {reason!r}")
        job_class = None if job_class is None else check_name(job_class, "job_class")
        if self._is_running:
            with self._lock:
                worker = self._deaths.find(pid) if self._deaths and pid else Worker(0)
                name = signal_name(signal) if isinstance(signal, int) else signal
                self._record_end(worker, reason, job_class, name, memory_bytes)

    def __enter__(self) -> Reporter:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def _is_running(self) -> bool:
        return self._running_in_pid == os.getpid()

    def _follow_deaths(self) -> None:
        pid, own = self._supervisor.pid, runtime()
        duty = own.duty._replace(supervisor=own.duty.supervisor or self._names)
        if self._workers != "self":
            self._announce()
            self._deaths = Deaths(
                pid, self._folders, self._crashes, self._record_end, self._count_failures
            )
            duty = duty._replace(watched_pid=pid)
        elif pid == os.getpid():
            duty = duty._replace(is_worker=True, counts_lost_jobs=self._count_failures)
        # With these names in its journal, a crash that kills the reporter too is still recorded.
        self._cleanup.callback(take_on, own.duty)
        self._cleanup.callback(lambda: runtime().record_announced_end())
        take_on(duty)
        own.collector.folders.update(self._folders)
        for folder in self._folders:
            own.add_item(*format_1.take_crashes(folder, own.collector.key, self._names))

    def _record_end(
        self,
        worker: Worker,
        reason: str,
        job_class: str | None = None,
        signal: str | None = None,
        memory_bytes: int | None = None,
    ) -> None:
        """The end of an integration's worker is recorded by whoever collects its journal."""
        own, status = runtime(), worker.status or Status()
        if worker.is_recorded or status.identity.is_worker:
            return
        worker.is_recorded = True
        told = {layout.MEMORY_BYTES: int(memory_bytes)} if memory_bytes else {}
        cells = {**status.cells, **worker.seen_cells(status), **told}
        ending = replace(status, cells=cells, jobs=(Job(job_class),) if job_class else status.jobs)
        if items := endings.restart(self._names, worker.reason or reason, [ending], signal):
            own.add_item(*items)
            if own.settings.live and ending.identity.worker_id:  # it has not merely vanished
                worker_id = f"{status.identity.worker_id:x}"
                command = own.live.commands.explain(worker_id, status.last_runs)
                own.sender.delivery.add_clean_up([command])

    def _announce(self) -> None:
        """Leave the markers that ask the supervisor's workers to keep their journals for us."""
        pid = self._supervisor.pid
        for folder in self._folders:
            try:
                marker = files.claim(files.reporter_marker(folder, pid))
            except OSError as error:
                _log.warning("cannot write to %s (%s); restarts may lack reasons", folder, error)
                continue
            if marker is None:
                self._cleanup.close()
                raise ValueError(
                    f"process {pid} has a reporter already; a second would count everything twice"
                )
            self._cleanup.callback(files.release, *marker)
        with suppress(psutil.Error):
            if os.geteuid() not in (0, self._supervisor.uids().effective):
                _log.warning(
                    "process %d belongs to another user, so its workers' reasons and jobs cannot "
                    "be read and every replaced worker is 'crashed'; run as that user",
                    pid,
                )

    def _run(self, stopping: threading.Event) -> None:
        due_at = time.monotonic() + min(self._interval, _FIRST_SAMPLE_SECONDS)
        # Polls between samples are for deaths, which a process cannot see in itself.
        pause = least_pause = self._interval if self._deaths is None else _POLL_SECONDS
        while not stopping.wait(min(pause, due_at - time.monotonic())):
            with self._lock:
                if stopping.is_set():
                    return
                cpu_before = time.thread_time()
                self._poll()
                pause = max(least_pause, (time.thread_time() - cpu_before) * _PAUSE_PER_CPU_SECOND)
                if time.monotonic() >= due_at:
                    self._writer.add_sample(self._mean)
                    self._mean = UsageMean()
                    due_at = time.monotonic() + self._interval

    def _poll(self) -> None:
        try:
            self._take_reading()
        except Exception:
            if not self._has_failed:
                _log.exception("the reporter of %s missed a reading", printable(self._names[0]))
            self._has_failed = True

    def _take_reading(self) -> None:
        reading = self._tree.read()
        before, now = self._polled_at, time.monotonic()
        self._polled_at = now
        seconds = 0 if before is None else now - before
        if reading is None or seconds > _LONGEST_GAP_SECONDS + self._interval:
            self._mean = UsageMean()  # nothing is known of that time, so it stays a gap
        elif seconds:
            usage = Usage(
                memory_bytes=sum(reading.workers.values()),
                cpu_cores=reading.cpu_seconds / seconds,
                supervisor_memory_bytes=reading.supervisor_memory_bytes,
                workers=len(reading.workers),
            )
            self._mean.add(seconds, usage)
        workers = {} if reading is None else reading.workers
        if self._deaths is not None:
            self._deaths.update(workers)


def _find_process(pid: int) -> psutil.Process:
    if not isinstance(pid, int) or isinstance(pid, bool):
        raise TypeError(f"pid must be an integer, not {type(pid).__name__}")
    if pid > 0:
        with suppress(psutil.NoSuchProcess, OverflowError):
            return psutil.Process(pid)
    raise ValueError(f"there is no process {pid}")


def _journal_folders(supervisor: psutil.Process) -> list[str]:
    """Return where the workers' journals may be: a service often has a TMPDIR of its own."""
    folders = {files.directory()}
    if supervisor.pid != os.getpid():
        with suppress(psutil.Error, OSError):
            folders.add(files.directory(supervisor.environ()))
    return sorted(folders)
