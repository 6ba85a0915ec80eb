"""The process's one runtime: made on first use, replaced after a fork, finished at exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from histostore import settings as _settings
from histostore.cost import Meter
from histostore.journal import files, status_reader
from histostore.journal.buffer import Buffer, Series
from histostore.journal.handover import Handover
from histostore.journal.processes import ancestors
from histostore.journal.status_file import StatusFile
from histostore.names import check_name
from histostore.process.live import LiveStatus, WorkerInfo, default_name
from histostore.process.queue_sampler import QueueSampler
from histostore.process.sender import Sender
from histostore.settings import Settings
from histostore.storage.schema.fleet_tables import HEAP_OBSTACLE_EVENTS
from histostore.storage.schema.tables import Event, Table
from histostore.storage.write.batches import Row
from histostore.storage.write.writer import store_key

if TYPE_CHECKING:
    from histostore.recording.run import Run


@dataclass(frozen=True)
class Role:
    """What is known of this process that outlasts ``configure()``, and that forks inherit."""

    worker: WorkerInfo | None = None
    worker_name: str | None = None
    is_pool_child: bool = False
    runs_one_job: bool = False
    # The peak at which the framework recycles the process.
    memory_limit_bytes: int | None = None
    # The parent's store, for a child that may not share the parent's settings.
    handover_key: str | None = None
    # Inherited, since a parent's release is not new in its child, even after a long outage.
    reported_releases: set[tuple[str, str | None]] = field(default_factory=set)


class Runtime:
    """All that histostore holds in one process. Making one starts and opens nothing."""

    def __init__(self, settings: Settings, role: Role, status_file: StatusFile | None) -> None:
        self.settings = settings
        self.role = role
        self.buffer = Buffer()
        self.series = self.buffer.series
        # The runs in progress, without those that are steps of another. See Run._key.
        self.running: dict[object, Run] = {}
        self.is_prepared = False
        self.meter: Meter | None = None
        self.status_file = status_file
        self.folder = files.directory()
        self.handover = Handover(self.folder, role.handover_key or store_key(settings))
        self.buffer.settings = settings
        self.buffer.worker_name = role.worker_name or default_name()
        self.live = LiveStatus(
            settings,
            role.worker,
            self.running,
            self.series,
            self.folder,
            is_pool_child=role.is_pool_child,
        )
        self._queue_sampler: QueueSampler | None = None
        self._sender = Sender(
            settings,
            self.buffer,
            self.handover,
            self.live,
            role.reported_releases,
            is_pool_child=role.is_pool_child,
        )
        self._started = threading.Lock()
        self._preparing = threading.RLock()
        self._has_tried_status_file = status_file is not None
        self._share_status_file()

    def start(self) -> None:
        """Start the sender, if recording is on and that has not been done."""
        if self.settings.enabled and self._started.acquire(blocking=False):
            _finish_with_multiprocessing(self)
            if not self.role.is_pool_child:
                self.handover.sweep()
            if self.live.is_shared:
                self.open_status_file()
            self._sender.start()
            if self.live.is_on and self.live.info and self.live.info.broker:
                broker = self.live.info.broker
                self._queue_sampler = QueueSampler(self.settings, broker, self.add_row)
                self._queue_sampler.start()

    def prepare_for_runs(self) -> None:
        """Set up what timed runs need, before the first one so that it is not part of its cost."""
        with self._preparing:
            if self.is_prepared:
                return
            settings, role = self.settings, self.role
            self.live.is_on = settings.live
            self.start()
            if settings.enabled and (settings.insights or role.runs_one_job):
                self.open_status_file()
            if settings.enabled and settings.insights:
                heap_share = 0 if role.runs_one_job else settings.heap_sampling
                self.meter = Meter(
                    skip_first_job=settings.skip_first_job and not role.runs_one_job,
                    heap_share=heap_share,
                    keep_peak_above_bytes=role.memory_limit_bytes,
                    on_heap_growth=self._add_heap_growth,
                    on_largest_growth=self._write_largest_growth,
                    on_heap_obstacle=self._add_heap_obstacle,
                    buffered_bytes=self.buffer.size_bytes,
                    is_sending=lambda: self._sender.is_working,
                )
            self.is_prepared = True  # last, so that another thread's first run waits for all this

    def between_jobs(self) -> None:
        """For an integration whose time limit covers ``begin``: heap readings move to here."""
        if not self.is_prepared:
            self.prepare_for_runs()
        if self.meter is not None:
            self.meter.between_jobs()

    def open_status_file(self) -> StatusFile | None:
        with self._preparing:
            if not self._has_tried_status_file:
                self._has_tried_status_file = True
                if not self.role.handover_key:  # else the parent sweeps, once and not for each job
                    status_reader.sweep(self.folder)
                self.status_file = StatusFile.open(self.folder)
                self._share_status_file()
        return self.status_file

    def _share_status_file(self) -> None:
        self.live.status_file = self.status_file
        if self.status_file is not None:
            self.status_file.write_worker_id(self.live.worker_id)

    def explain_silence(self, worker_id: int) -> None:
        """Say that a worker's end is recorded, so that it is not also listed as vanished."""
        if self.settings.live and worker_id:
            self._sender.add_clean_up([self.live.commands.explain(f"{worker_id:x}")])

    def add_row(
        self, table: Table, names: tuple[str, ...], at: float, values: dict[str, int]
    ) -> None:
        positions = {table.positions[name]: int(value) for name, value in values.items()}
        self.add_item(Row(table, names, int(at // 60) * 60, positions))

    def add_item(self, item: Row | Event) -> None:
        if self.settings.enabled:
            self.buffer.items.append(item)
            self.start()

    def flush(self, timeout_seconds: float) -> bool:
        if self.settings.enabled and not self._started.locked() and self.handover.waiting():
            self.start()
        return not self._started.locked() or self._sender.flush(timeout_seconds)

    def write_exit_reason(self, reason: str) -> None:
        """Leave one of ``EXIT_REASONS`` for the reporter. Safe in a signal handler."""
        if self.settings.enabled and status_reader.is_watched(self.folder, *ancestors()):
            self.open_status_file()
        if self.status_file is not None:
            if reason == "memory":
                at_start_bytes = self.meter.peak_at_start_bytes if self.meter else None
                self.status_file.write_last_peak(at_start_bytes, self.role.memory_limit_bytes)
                if self.meter is not None:
                    self.meter.finish()
            self.status_file.write_exit_reason(reason)

    def finish(self) -> None:
        """Do what an orderly exit needs. It may be called more than once."""
        self._send_the_rest()
        if self.status_file is not None:
            self.status_file.close()

    def close(self) -> None:
        """Send what is held and stop, since another runtime takes this one's place."""
        self._send_the_rest()
        self._sender.close()
        if self.meter is not None:
            self.meter.close()

    def _send_the_rest(self) -> None:
        if self._queue_sampler is not None:
            self._queue_sampler.stop()
        if self.meter is not None:
            self.meter.finish()
        if self._started.locked():
            self._sender.finish()

    def _add_heap_growth(self, job_class: str, queue: str, growth_bytes: int) -> None:
        # A class that is ignored has no series, and must not get one.
        if series := self.series.get(queue, {}).get(job_class):
            series.add_growth(time.time(), growth_bytes)

    def _write_largest_growth(self, job_class: str, queue: str, size_bytes: int) -> None:
        if self.status_file is not None:
            self.status_file.write_largest_growth(job_class, queue, size_bytes)

    def _add_heap_obstacle(self, reason: str) -> None:
        self.add_item(Event(HEAP_OBSTACLE_EVENTS, time.time(), reason))


@dataclass
class _Lasting:
    """What outlasts ``configure()``. A reporter knows a process by its one status file."""

    role: Role = field(default_factory=Role)
    status_file: StatusFile | None = None


# The runtime, under the key "runtime". A plain dict is quick to read for each run, and
# ``setdefault`` settles a race with no lock for a fork or a signal handler to find taken.
PROCESS: dict[str, Runtime] = {}
_lasting = _Lasting()


def runtime() -> Runtime:
    if existing := PROCESS.get("runtime"):
        return existing
    settings = _settings.for_worker()
    return PROCESS.setdefault("runtime", Runtime(settings, _lasting.role, _lasting.status_file))


def open_series(job_class: object, queue: object) -> Series | None:
    """Check a new pair of names and return its series, or None if recording is off."""
    names = check_name(job_class, "job_class"), check_name(queue, "queue")
    current = runtime()
    if not current.settings.enabled:
        return None
    current.start()
    return current.buffer.open_series(*names)


def restart(role: Role | None = None) -> None:
    """Send what the runtime holds, and let the next use make a new one, in this role if given."""
    _lasting.role = role or _lasting.role
    if old := PROCESS.pop("runtime", None):
        _lasting.status_file = old.status_file
        old.close()


def become_worker(info: WorkerInfo) -> None:
    """Say that a framework's worker starts in this process, and start the runtime."""
    restart(replace(_lasting.role, worker=info, worker_name=info.name, is_pool_child=False))
    runtime().start()


def become_pool_child(
    worker_name: str | None = None,
    *,
    runs_one_job: bool,
    memory_limit_bytes: int | None = None,
    handover_key: str | None = None,
) -> None:
    """Say that this process runs jobs for its parent, which is the worker that people know."""
    restart(
        replace(
            _lasting.role,
            worker_name=worker_name,
            is_pool_child=True,
            runs_one_job=runs_one_job,
            memory_limit_bytes=memory_limit_bytes,
            handover_key=handover_key,
        )
    )


def finish() -> None:
    if current := PROCESS.get("runtime"):
        current.finish()
    elif _lasting.status_file is not None:
        _lasting.status_file.close()


def _after_fork_in_child() -> None:
    # The parent still sends its own buffer. The child shares no lock, socket or writer id with it.
    inherited = PROCESS.pop("runtime", None)
    status_file = inherited.status_file if inherited else _lasting.status_file
    _lasting.status_file = None
    if status_file is not None:
        status_file.detach()
    if inherited is not None and inherited.meter is not None:
        inherited.meter.close()


def _finish_with_multiprocessing(owner: Runtime) -> None:
    """A multiprocessing child skips atexit, but runs that package's finalizers."""
    if util := sys.modules.get("multiprocessing.util"):

        def register(_: Runtime) -> None:
            # Tied to no object, or it would also run whenever that is collected, in some job.
            util.Finalize(None, _finish_after_other_threads, exitpriority=-100)

        register(owner)
        # A child forgets the finalizers that were registered while it imported the main module.
        util.register_after_fork(owner, register)


def _finish_after_other_threads() -> None:
    """Finalizers run before a child waits for its threads, and those may still record."""
    finish()
    main = threading.main_thread()
    others = [thread for thread in threading.enumerate() if not thread.daemon and thread != main]

    def wait_and_finish() -> None:
        for thread in others:
            thread.join()
        finish()

    if others and main.is_alive():
        threading.Thread(target=wait_and_finish, name="histostore-exit", daemon=False).start()


atexit.register(finish)
os.register_at_fork(after_in_child=_after_fork_in_child)
