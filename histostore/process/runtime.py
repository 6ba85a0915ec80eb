"""The process's one runtime: made on first use, and replaced when its settings or role change."""

import logging
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from histostore import settings as _settings
from histostore.cost import Meter
from histostore.cost.growth import Growth
from histostore.cost.sampler import HeapSampler
from histostore.journal import endings, errors, files, layout, records
from histostore.journal.collector import Collector
from histostore.journal.journal import Journal
from histostore.journal.layout import Identity
from histostore.journal.locking import locked
from histostore.journal.processes import ancestors
from histostore.journal.rows import row_at
from histostore.names import check_names
from histostore.process import exits
from histostore.process.live import LiveStatus, default_name
from histostore.process.profiler import Profiler
from histostore.process.queue_sampler import QueueSampler
from histostore.process.role import Duty, Role
from histostore.process.sender import Sender
from histostore.settings import Settings
from histostore.storage.connection import Connection
from histostore.storage.schema.fleet_tables import HEAP_OBSTACLE_EVENTS
from histostore.storage.schema.tables import Event, Table
from histostore.storage.schema.tallies import Tally
from histostore.storage.write.batches import Row
from histostore.storage.write.writer import store_key

log = logging.getLogger("histostore")

NO_DUTY = Duty()
_FLUSHES_PER_SAMPLES = 12


class Runtime:
    """All that histostore holds in one process. Making one starts and opens nothing."""

    def __init__(self, settings: Settings, role: Role, duty: Duty = NO_DUTY) -> None:
        self.settings = settings
        self.role = role
        self.duty = duty
        self.journal = Journal(Identity(role.worker_name or default_name()))
        self.is_prepared = False
        # While it is not, the next run calls ``wake``.
        self.is_awake = self.prepares_runs = False
        self.is_current = True
        self.meter: Meter | None = None
        # The classes whose runs have been measured and recorded.
        self.measured: set[str] = set()
        # With recording off, this is given each run's class, queue, outcome and seconds.
        self.on_run: Callable[[str, str, str, float], None] | None = None
        self.folder = files.directory()
        key = role.store_key or store_key(settings)
        self.collector = Collector(settings, self.journal, self.folder, key)
        self.live = LiveStatus(settings, role, self.journal, self.folder)
        self.sender = Sender(self)
        self.journal.wake_sender = self.sender.wake
        self._profiler: Profiler | None = None
        if settings.enabled and settings.profile_rate:
            rest = partial(setattr, self, "is_awake", False)
            self._profiler = Profiler(settings.profile_rate, self.journal, rest)
        self._samples_at = time.time()
        self._queue_sampler: QueueSampler | None = None
        self._lock = threading.RLock()
        self._is_open = self._is_started = False

    @locked
    def open_journal(self, pids: tuple[int, int, int] | None = None) -> None:
        """Make the journal's file. The pids are those of its process, parent and grandparent."""
        if self._is_open or not self.settings.enabled:
            return
        self._is_open, pids = True, pids or (os.getpid(), *ancestors())
        try:
            path = files.journal_path(self.folder, self.collector.key, *pids[:2])
            self.journal.open(path, pids)
        except OSError as error:
            log.warning(
                "histostore cannot write this process's journal (%s), so a kill would lose its "
                "last runs; set TMPDIR to a writable directory",
                error,
            )
        self.take_on(self.duty)

    def take_on(self, duty: Duty) -> None:
        self.duty, journal, live = duty, self.journal, self.live
        journal.set_identity(
            Identity(journal.identity.worker_name, live.worker_id, live.main_pid, *duty[:3])
        )
        journal.file.cells[layout.AWAITS_PARENT] = duty.awaits_parent
        outcome = "failure" if duty.counts_lost_jobs else None
        journal.file.cells[layout.LOST_OUTCOME] = layout.LOST_OUTCOMES.index(outcome)

    @locked
    def start(self, *, is_exiting: bool = False) -> None:
        """Open the journal and start the sender, if recording is on and that has not been done."""
        if self._is_started or not self.settings.enabled:
            return
        self._is_started = True
        self.open_journal()
        exits.cover_this_child(self)
        self.sender.start(is_exiting=is_exiting)
        if self.live.is_on and self.live.info and self.live.info.broker:
            broker = self.live.info.broker
            self._queue_sampler = QueueSampler(self.settings, broker, self.add_row)
            self._queue_sampler.start()

    def prepare_for_child(self) -> None:
        """Do before the fork what would cost a child more, since it copies each page it touches."""
        self._is_started = True
        self.journal.file.note_life()
        if self._profiler is not None:
            self._profiler.draw_first()
        if not self.settings.insights:  # a meter opens files that name its process
            self.prepare_for_runs()

    def start_in_child(self) -> None:
        """Become the runtime of a fork that runs one job. Its parent has opened the journal."""
        PROCESS["runtime"] = self
        LASTING.role, LASTING.duty = self.role, self.duty
        self.journal.file.cells[layout.PID] = os.getpid()
        if not self.is_prepared:
            self.prepare_for_runs()
        self.sender.start_briefly(self._profiler.take_first if self._profiler else None)

    @locked
    def prepare_for_runs(self) -> None:
        """Set up what timed runs need, before the first one so that it is not part of its cost."""
        if self.is_prepared:
            return
        settings, role = self.settings, self.role
        self.live.is_on = settings.live
        self.start()
        if settings.enabled and settings.insights:
            sampler = None if role.runs_one_job else self._make_heap_sampler()
            skips_first_job = settings.skip_first_job and not role.runs_one_job
            self.meter = Meter(sampler, skips_first_job, role.memory_limit_bytes)
        self.is_prepared = True  # last, so that another thread's first run waits for all this

    @locked
    def wake(self) -> None:
        """Call it for the first run, and for the first after a rest."""
        self.prepare_for_runs()
        # Trio's tasks share a thread. Looking for it at each run would slow every ``track``.
        self.prepares_runs = self.meter is not None or "trio" in sys.modules
        self.is_awake = True
        if self._profiler is not None:
            self._profiler.wake()

    def between_jobs(self) -> None:
        """For an integration whose time limit covers ``begin``: heap readings move to here."""
        if not self.is_prepared:
            self.prepare_for_runs()
        if self.meter is not None:
            self.meter.between_jobs()

    def number_of(self, job_class: str, queue: str, schedule: str | None = None) -> int:
        """Return the journal's number for these names, or 0 if recording is off."""
        if not self.settings.enabled:
            return 0
        names = check_names(job_class, queue)
        self.start()
        return self.journal.add_name(*names, self.schedule_of(job_class, schedule))

    def schedule_of(self, job_class: str, schedule: str | None) -> str | None:
        return schedule or (job_class if job_class in self.role.scheduled_classes else None)

    def describe(
        self, job_class: str, outcome: str, error: BaseException | None, is_expected: bool = False
    ) -> object:
        """Return the ``error`` of a run's details. A retry that no error caused is expected."""
        if outcome not in ("failure", "retry"):
            return None
        settings, is_expected = self.settings, is_expected or (error is None and outcome == "retry")
        kind, message, line, stack, is_expected, job_line = errors.describe(
            error, job_class, settings.error_messages, is_expected, settings.expected_errors
        )
        if (checksum := self.journal.stacks.get(stack)) is None and self.settings.enabled:
            self.journal.stacks[stack] = zlib.crc32(stack)
        return kind, message, line, checksum or stack, is_expected, job_line

    def add_run(
        self,
        job_class: str,
        queue: str,
        outcome: str | None,
        started: float,
        seconds: float,
        at: float,
        details: records.Details,
        schedule: str | None = None,
    ) -> None:
        """Record a run, given its start by the monotonic clock, its seconds and its end."""
        journal = self.journal
        try:
            number = journal.numbers[queue][job_class] if schedule is None else 0
        except KeyError:
            number = 0
        if number or (number := self.number_of(job_class, queue, schedule)):
            record = records.pack(number, outcome, started, seconds, at, details)
            try:
                write = journal.write
                write(record)
            except ValueError:
                journal.add_to_full_ring(record)
        elif self.on_run is not None and outcome is not None:
            self.on_run(job_class, queue, outcome, seconds)

    def add_samples(self, job_class: str, queue: str, at: float, tally: Tally) -> None:
        self.add_run(job_class, queue, None, 0, 0, at, records.details_of(places=tally))

    def add_row(
        self, table: Table, names: tuple[str, ...], at: float, values: dict[str, int]
    ) -> None:
        self.add_item(row_at(table, names, at, values))

    def add_item(self, *items: Row | Event) -> None:
        if self.settings.enabled:
            self.journal.items += items
            self.start()

    def flush(self, timeout_seconds: float) -> bool:
        if self.settings.enabled and not self._is_started:
            if not (self.sender.undeclared or self.collector.has_work(is_thorough=True)):
                return True
            self.start()
        return not self._is_started or self.sender.flush(timeout_seconds)

    def write_exit_reason(self, reason: str) -> None:
        """Say why the process is about to end. Safe in a signal handler.

        The first reason stands: a SIGTERM handler must not hide why the worker asked to go.
        """
        if not self._is_open and files.is_watched(self.folder, *ancestors()):
            self.open_journal()
        cells = self.journal.file.cells
        if cells[layout.REASON]:
            return
        self.journal.note_memory()
        if reason == "memory":
            at_start_bytes = self.meter.peak_at_start_bytes if self.meter else None
            self.journal.write_last_peak(at_start_bytes, self.role.memory_limit_bytes)
            if self.meter is not None:
                self.meter.finish()
        cells[layout.REASON] = layout.reason_cell(reason)

    def record_announced_end(self) -> None:
        """A worker with no parent to collect its journal records the restart that it asked for."""
        cells, supervisor = self.journal.file.cells, self.duty.supervisor
        is_due = cells[layout.REASON] and not cells[layout.IS_END_RECORDED]
        if is_due and supervisor and self.duty.is_worker:
            cells[layout.DIED_AT] = time.time()
            status = self.journal.status()
            cells[layout.DIED_AT] = 0
            if items := endings.restart(supervisor, status.reason or "", [status]):
                cells[layout.IS_END_RECORDED] = 1
                self.add_item(*items)

    def send_the_rest(self) -> bool:
        """Flush briefly, for a process that is about to end. True if nothing is left."""
        if self._queue_sampler is not None:
            self._queue_sampler.stop()
        if self.meter is not None:
            self.meter.finish()
        self.take_samples(True)
        self.record_announced_end()
        if not self._is_started:
            return True
        is_child = self.role.is_pool_child and self.duty.is_worker
        return self.sender.finish(leaves_to_parent=is_child and os.getppid() == self.live.main_pid)

    def finish(self) -> bool:
        """Do what an orderly end needs. It may be called again. True if nothing is left."""
        self.journal.file.cells[layout.IS_CLOSED] = 1
        return self.send_the_rest()

    def exit(self) -> None:
        """Finish, and remove the journal unless a collector or a reporter has a use for it."""
        self.live.is_on = False  # or a job that never ended would have it listed again
        is_done = self.finish() and not self.journal.running
        if is_done and not files.is_watched(self.folder, *ancestors()):
            self.journal.file.remove()
        # A daemon thread that wakes while Python ends aborts a process with no free descriptor.
        self.sender.stop_using_threads()
        if self._profiler is not None:
            self._profiler.stop(waits=True)

    def close(self) -> None:
        """Send what is held and stop, since another runtime takes this one's place."""
        # A schedule at the top of a module comes before configure(), and belongs to the next store.
        self.sender.declares = False
        file, self.duty, self.is_current = self.journal.file, NO_DUTY, False
        for cell in (layout.IS_CLOSED, layout.IS_END_RECORDED, layout.IS_SEEN_BY_REPORTER):
            file.cells[cell] = 1
        file.cells[layout.AWAITS_PARENT] = 0
        # The runs in progress go on, and end in the next runtime.
        file.cells[layout.LOST_OUTCOME] = layout.LOST_OUTCOMES.index(None)
        if self.send_the_rest():
            file.remove()
        self.sender.close()
        self.detach()

    def detach(self) -> None:
        self.is_current = False
        if self._profiler is not None:
            self._profiler.stop()
        self.journal.detach()
        if self.meter is not None:
            self.meter.close()

    def take_samples(self, is_urgent: bool) -> None:
        """All workers send them at the same times, so that not every fold has to merge some."""
        now, seconds = time.time(), min(_FLUSHES_PER_SAMPLES * self.settings.flush_interval, 60)
        if self._profiler and (is_urgent or now // seconds != self._samples_at // seconds):
            at, self._samples_at = max(self._samples_at, now - 60), now
            for names, tally in self._profiler.take().items():
                self.add_samples(*names, at, tally)

    def _make_heap_sampler(self) -> HeapSampler | None:
        def add_growth(job_class: str, queue: str, growth_bytes: int) -> None:
            if job_class in self.measured:  # unlike a class that is ignored
                details = records.details_of(growth=growth_bytes)
                self.add_run(job_class, queue, None, 0, 0, time.time(), details)

        def write_largest(job_class: str, queue: str, size_bytes: int) -> None:
            self.journal.file.cells[layout.LEAKER] = self.number_of(job_class, queue)
            self.journal.file.cells[layout.LEAK_BYTES] = size_bytes

        def add_obstacle(reason: str) -> None:
            self.add_item(Event(HEAP_OBSTACLE_EVENTS, time.time(), reason))

        if not (share := self.settings.heap_sampling):
            return None
        growth = Growth(add_growth, write_largest, skip_first_runs=self.settings.skip_first_job)
        try:
            return HeapSampler(
                share, growth, self.journal.size_bytes, lambda: self.sender.is_working, add_obstacle
            )
        except OSError as error:
            log.info("The heap growth of jobs is not measured: %s", error)
            add_obstacle(str(error))
            return None


# The runtime, under the key "runtime". A plain dict is quick to read for each run, and
# ``setdefault`` settles a race with no lock for a fork or a signal handler to find taken.
PROCESS: dict[str, Runtime] = {}
# What outlasts ``configure()``.
LASTING = SimpleNamespace(role=Role(), duty=NO_DUTY)


def runtime() -> Runtime:
    if existing := PROCESS.get("runtime"):
        return existing
    made = Runtime(_settings.for_worker(), LASTING.role, LASTING.duty)
    return PROCESS.setdefault("runtime", made)


def restart(duty: Duty | None = None, **role: Any) -> None:
    """Send what the runtime holds, and let the next use make a new one, with these changes."""
    LASTING.role, LASTING.duty = replace(LASTING.role, **role), duty or LASTING.duty
    if old := PROCESS.pop("runtime", None):
        old.close()
    # A worker has its status to send and its queues to measure, also while no job comes.
    if LASTING.role.declarations or (old and old.live.info and LASTING.role.worker):
        runtime().start()


def take_on(duty: Duty) -> None:
    LASTING.duty = duty
    runtime().take_on(duty)


def follow_schedule(job_class: str) -> None:
    """From now on, count each run of this class for the schedule of the same name."""
    LASTING.role.scheduled_classes.add(job_class)
    if current := PROCESS.get("runtime"):
        for numbers in current.journal.numbers.copy().values():
            numbers.pop(job_class, None)


def declare(write: Callable[[Connection, str, bool], object]) -> None:
    """Have this called with the namespace at each flush, until it has raised no StoreError.

    After that it is called now and then with True, to restore what Redis may have lost.
    """
    LASTING.role.declarations[write] = set()
    runtime().start()
