"""Samples the running jobs' stacks at random instants, from a thread.

A thread can look only while it holds the GIL, which a job gives up when it begins to wait. So short
computing would be seen as the wait after it. The kernel's count of this thread's own waits tells
whether the GIL was taken at the instant, and such a sample counts as computing.
"""

from __future__ import annotations

import _thread
import logging
import math
import resource
import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import compress, tee
from operator import attrgetter
from random import Random
from types import FrameType
from typing import TYPE_CHECKING, Any

from histostore.journal.journal import Journal
from histostore.process.places import UNPLACED, place_of
from histostore.process.signal_safe_queue import SignalSafeQueue
from histostore.process.stacks import frames_of, thread_frames
from histostore.storage.schema.tallies import Tally

if TYPE_CHECKING:
    from histostore.recording.run import Run

log = logging.getLogger("histostore")

# Of more jobs at once, so many are chosen at random, and stand for the rest.
_RUNS_SEEN, _RUNS_PER_SAMPLE = 16, 2
_IDLE_SAMPLES = 10
_KEPT_PLACES = 2000
_STOP_SECONDS = 0.2
_OTHER_THREADS = 0

# The application's own random numbers stay as they would be.
_CHANCE = Random()

Names = tuple[str, str]


class Profiler:
    """Its thread takes no lock but its own, and changes nothing that a job uses.

    `on_idle` is called before the thread rests. The next run must then call `wake`.
    """

    def __init__(self, rate: float, journal: Journal, on_idle: Callable[[], None]) -> None:
        self._rate, self._journal, self._on_idle = rate, journal, on_idle
        # Changed in place and kept, or the heap's growth by each sample would be taken for a job's.
        self._sums: dict[tuple[Names, str], array[int]] = defaultdict(lambda: array("q", (0, 0)))
        self._alarm = SignalSafeQueue[None](_original("allocate_lock"))
        self._ended = SignalSafeQueue[None](_original("allocate_lock"))
        self._is_started = self._has_thread = self._is_stopped = self._has_failed = False
        self._due = 0.0
        self._home_thread = self._idle_samples = 0
        self._cpu_seconds: dict[int, float] = {}
        self._positions: dict[int, int] = {}

    def wake(self) -> None:
        self._idle_samples = 0
        if self._is_started:
            self._alarm.put(None)
        else:
            _CHANCE.seed()  # forks would share its state
            self.draw_first()
            self._start_thread()

    def draw_first(self) -> None:
        """Choose the first instant. Whoever calls this instead of `wake` calls `take_first` too."""
        # Greenlets have ids of their own, and run on this thread.
        self._is_started, self._home_thread = True, _original("get_ident")()
        self._draw()

    def take_first(self, wait: Callable[[float], bool]) -> None:
        """Spare a brief process a thread, by taking the first sample on one that it has.

        `wait` waits for some seconds, and says whether it was left in peace.
        """
        self._step(wait)
        _CHANCE.seed()
        self._draw()
        self._start_thread()

    def stop(self, *, waits: bool = False) -> None:
        was_stopped, self._is_stopped = self._is_stopped, True
        self._alarm.put(None)
        if waits and self._has_thread and not was_stopped:
            self._ended.take(_STOP_SECONDS)

    def take(self) -> Mapping[Names, Tally]:
        """Remove and return each series' samples and milliseconds, by place."""
        tallies: dict[Names, Tally] = defaultdict(dict)
        for (names, place), sums in self._sums.copy().items():
            samples, milliseconds = sums
            if samples:
                tallies[names][place] = [samples, milliseconds]
                sums[0], sums[1] = sums[0] - samples, sums[1] - milliseconds
            elif len(self._sums) > _KEPT_PLACES:
                self._sums.pop((names, place), None)
        return tallies

    def _add(self, names: Names, place: str, instants: float) -> None:
        sums = self._sums[names, place]
        sums[0], sums[1] = sums[0] + 1, sums[1] + round(1000 * instants / self._rate)

    def _draw(self) -> None:
        self._due = time.perf_counter() + _CHANCE.expovariate(self._rate)

    def _start_thread(self) -> None:
        with suppress(RuntimeError):
            _original("start_new_thread")(self._run, ())
            self._has_thread = True

    def _run(self) -> None:
        while not self._is_stopped:
            self._step(lambda seconds: not self._alarm.take(seconds))
            # A sample early, so that a run which is starting now is either seen or wakes it.
            if self._idle_samples == _IDLE_SAMPLES:
                self._on_idle()
            elif self._idle_samples > _IDLE_SAMPLES:
                self._alarm.take(math.inf)
                self._draw()
        self._ended.put(None)

    def _step(self, wait: Callable[[float], bool]) -> None:
        due, switches = self._due, _switches()
        if (pause := due - time.perf_counter()) > 0 and not wait(pause):
            return
        late_seconds = time.perf_counter() - due
        gil_waits = _switches() - switches - 1 if pause > 0 else int(sys.platform == "linux")
        self._idle_samples = 0 if self._journal.running else self._idle_samples + 1
        try:
            self._sample(due, late_seconds, gil_waits)
        except Exception:
            if not self._has_failed:
                log.exception("histostore cannot sample this worker's stacks; jobs go on")
            self._has_failed = True
        self._draw()

    def _sample(self, due: float, late_seconds: float, gil_waits: int) -> None:
        # A call that holds the GIL for long has kept more instants from being sampled.
        count = 1 + int(late_seconds * self._rate + _CHANCE.random()) * (gil_waits > 0)
        every = [*self._journal.running.values()]
        seen = every if len(every) <= _RUNS_SEEN else _CHANCE.sample(every, _RUNS_SEEN)
        current = [run for run in seen if run.is_timed]
        runs = [run for run in current if run.started <= due]
        frames = thread_frames() if current else {}
        # A job that was made to give up the GIL is still computing, and its stack says where.
        was_forced = gil_waits > 1 and late_seconds >= sys.getswitchinterval()
        computing = None
        if gil_waits > 0 and (computing := self._journal.names_of_run_at(due)):
            alike = (r for r in current if r.started > due and (r.job_class, r.queue) == computing)
            if was_forced and (successor := next(alike, None)):
                runs, computing = [*runs, successor], None
        elif gil_waits > 0 and not was_forced and (holder := self._holder(runs, frames)):
            runs.remove(holder)
            computing = holder.job_class, holder.queue
        if computing:
            self._add(computing, UNPLACED, count)
        chosen = runs if len(runs) <= _RUNS_PER_SAMPLE else _CHANCE.sample(runs, _RUNS_PER_SAMPLE)
        for run in chosen:
            if stack := frames_of(self._thread_of(run, frames), run.task, frames):
                place = place_of(stack, run.job_class)
                instants = count * len(runs) / len(chosen) * len(every) / len(seen)
                self._add((run.job_class, run.queue), place, instants)

    def _thread_of(self, run: Run, frames: Mapping[int, FrameType]) -> int:
        is_greenlet = run.task is not None and run.thread_id not in frames
        return self._home_thread if is_greenlet else run.thread_id

    def _holder(self, runs: list[Run], frames: Mapping[int, FrameType]) -> Run | None:
        """Draw the run that had the GIL, by its thread's CPU time. None if it was no job's."""
        by_thread: dict[int, list[Run]] = defaultdict(list)
        for run in runs:
            by_thread[self._thread_of(run, frames)].append(run)
        earlier = self._cpu_seconds
        self._cpu_seconds = clocks = {_OTHER_THREADS: time.process_time() - time.thread_time()}
        # The clock of a thread that has ended can crash Python. Iterators that are written in C
        # read it in the same step that finds its run still going on.
        first = {thread: own[0] for thread, own in by_thread.items() if thread in frames}
        threads, again = tee(compress(first, map(attrgetter("_runtime"), first.values())))
        readings = map(time.clock_gettime, map(time.pthread_getcpuclockid, again))
        clocks.update(zip(threads, readings, strict=True))
        used = {thread: max(each - earlier.get(thread, 0), 0) for thread, each in clocks.items()}
        whole = used.pop(_OTHER_THREADS)
        used[_OTHER_THREADS] = max(whole - sum(used.values()), 1e-9)
        own = by_thread[_CHANCE.choices([*used], [*used.values()])[0]]
        # Of the tasks that share a thread, those that wait where they did cannot have computed.
        before, self._positions = self._positions, {id(run): _position(run) for run in own}
        moved = [run for run in own if before.get(id(run)) != self._positions[id(run)]]
        return _CHANCE.choice(moved or own) if own else None


def _position(run: Run) -> int:
    task = run.task
    return hash((run.started, id(getattr(task, "_fut_waiter", getattr(task, "gr_frame", None)))))


def _switches() -> int:
    """Count the times that this thread has blocked. Only Linux tells."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0


def _original(name: str) -> Any:
    """A greenlet would run only while every job waits."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original("_thread", name)
    patcher = sys.modules.get("eventlet.patcher")
    return getattr(patcher.original("_thread") if patcher else _thread, name)
