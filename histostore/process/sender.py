"""The thread that empties a process's journal, and the last flush of a process that ends."""

import _thread
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from histostore.errors import StoreError
from histostore.journal.delivery import Delivery
from histostore.process.signal_safe_queue import SignalSafeQueue
from histostore.storage.connection import Command, Dated
from histostore.storage.write.marks import ReleaseReporter

if TYPE_CHECKING:
    from histostore.process.runtime import Runtime

log = logging.getLogger("histostore")

# Shared by all exit hooks, and short enough that the process is gone within two seconds.
_EXIT_WAIT_SECONDS = 1.5
_RETRY_SECONDS = 0.2
_RESTORE_SECONDS = 300


@dataclass
class _Flush:
    """A request that a caller waits for."""

    is_last: bool = False
    retries: bool = True
    gave_up: bool = False
    result: SignalSafeQueue[bool] = field(default_factory=SignalSafeQueue)

    def wait(self, seconds: float) -> bool | None:
        return next(iter(self.result.take(seconds)), None)


class Sender:
    """Only this thread talks to Redis, so no caller can wait longer than it chose to."""

    def __init__(self, owner: "Runtime") -> None:
        settings, role, collector = owner.settings, owner.role, owner.collector
        self._settings, self._role, self._collector = settings, role, collector
        self._journal, self._live = owner.journal, owner.live
        self._take_samples = owner.take_samples
        self.delivery = delivery = Delivery(settings, owner.journal, collector)
        self._release_key = (collector.key, settings.release)
        self._release: ReleaseReporter | None = None
        if settings.release and not role.is_pool_child:
            is_new = self._release_key not in role.reported_releases
            self._release = ReleaseReporter(settings, delivery.writer.connection, is_new=is_new)
        self._requests = SignalSafeQueue[_Flush | None]()
        self._thread: threading.Thread | None = None
        self._has_thread = self._has_sent = self._has_finished = self._has_failed = False
        self._sending_without_thread = threading.RLock()
        self.is_working = False
        self.declares = True
        self._sent_at = self._restored_at = time.monotonic()
        self._exit_wait_seconds = _EXIT_WAIT_SECONDS
        self._logged_runs = 0

    def start(self, *, is_exiting: bool = False) -> None:
        self._requests = requests = SignalSafeQueue[_Flush | None]()
        # A release, a framework's worker and what dead processes left are reported at once.
        # If the thread looked for those, its buffer would blur the first job's heap reading.
        is_urgent = not self._role.is_pool_child and bool(
            self._release or self._live.info or self._collector.has_work(is_thorough=True)
        )
        run = partial(self._run, requests, 0 if is_urgent else self._settings.flush_interval)
        thread = threading.Thread(target=run, name="histostore-sender", daemon=True)
        self._has_thread = True
        try:
            thread.start()
            self._thread = thread
        except RuntimeError as error:
            self._has_thread = False
            if not is_exiting:  # when Python 3.12 starts none
                log.warning("histostore has no thread (%s); it writes only when flushed.", error)

    def start_briefly(self, first: Callable[[Callable[[float], bool]], None] | None) -> None:
        """For a process that will most likely end before its first flush, and so needs no waiting.

        The thread only sleeps, unless the job lasts long enough for Now to show its stack.
        `first` may use it before that, and is given a wait that any request cuts short.
        """
        requests, longest_seconds = self._requests, self._settings.flush_interval

        def wait(seconds: float) -> bool:
            for request in (early := requests.take(min(seconds, longest_seconds))):
                requests.put(request)
            return not early and seconds <= longest_seconds

        def run() -> None:
            if first is not None:
                first(wait)
            self._run(requests, longest_seconds)

        try:
            _thread.start_new_thread(run, ())
        except RuntimeError:
            return
        self._has_thread = True

    @property
    def undeclared(self) -> list[tuple[Callable[..., object], set[str]]]:
        declarations = self._role.declarations.copy().items() if self.declares else ()
        return [each for each in declarations if self._collector.key not in each[1]]

    def wake(self) -> None:
        self._requests.put(None)

    def flush(self, timeout_seconds: float) -> bool:
        if self._journal.is_interrupted:
            return False  # the sender would wait for the very code that this handler stopped
        request = self._ask(_Flush())
        try:
            if request.wait(timeout_seconds):
                return True
        finally:
            request.gave_up = True
        if self._has_finished:
            self.delivery.save_the_rest()
        return False

    def finish(self, *, leaves_to_parent: bool) -> bool:
        """Send what is left or, failing that, leave it in the journal. True if nothing is left."""
        delivery, journal = self.delivery, self._journal
        if not journal.file.path or (self._role.declarations and self.undeclared):
            leaves_to_parent = False
        is_all_in_file = not (self._has_sent or journal.items or self._live.readings)
        if (leaves_to_parent and is_all_in_file) or journal.is_interrupted:
            return False
        with delivery.lock:
            self._has_finished = True
            delivery.take_runs()  # so that what it leaves to its worker counts them
            delivery.add_clean_up([*self._live.take_readings(), *self._live.leave()])
            if leaves_to_parent:
                delivery.free_guards()
                if delivery.save_the_rest()[1]:
                    return False
        if self._has_thread and delivery.leave_fold_behind():
            self.start()
        is_failing = delivery.trouble_since is not None
        if self._flush_last(_RETRY_SECONDS if is_failing else _EXIT_WAIT_SECONDS, retries=False):
            return True
        runs, is_saved = delivery.save_the_rest()
        if runs is None or (not is_saved and self._flush_last(_EXIT_WAIT_SECONDS, retries=True)):
            return True
        if runs > self._logged_runs:
            self._logged_runs = runs
            if is_saved:
                message = "histostore leaves %s unsent runs in %s, for the next process there."
            else:
                message = "histostore stops with %s runs unconfirmed by %s; they may be lost."
            place = journal.file.path if is_saved else f"Redis at {self._settings.address}"
            log.warning(message, f"{runs:,}", place)
        return False

    def stop_using_threads(self) -> None:
        """End the thread, unless Redis keeps it waiting. A later flush does the work itself."""
        if self._thread is not None and not self.is_working:
            self.close()
            self._thread.join(_RETRY_SECONDS)
            self._thread, self._has_thread = None, False

    def close(self) -> None:
        requests, self._requests = self._requests, SignalSafeQueue()
        requests.put(None)

    def _flush_last(self, wait_seconds: float, *, retries: bool) -> bool:
        """Wait for as long as Redis takes batches, and briefly if it does not."""
        request = self._ask(_Flush(is_last=True, retries=retries))
        inbox = self.delivery.writer.inbox
        result = progress = None
        while result is None and progress != inbox.progress:
            progress, began = inbox.progress, time.monotonic()
            result = request.wait(min(wait_seconds, self._exit_wait_seconds))
        request.gave_up = True
        if not result:
            self._exit_wait_seconds -= time.monotonic() - began
        return bool(result)

    def _ask(self, request: _Flush) -> _Flush:
        if self._has_thread:
            self._requests.put(request)
        else:
            with self._sending_without_thread:
                is_sent, is_complete = self._send([request])
                request.result.put(is_complete if request.retries else is_sent)
        return request

    def _run(self, requests: SignalSafeQueue[_Flush | None], first_seconds: float) -> None:
        """Work until the sender takes its requests from another queue."""
        waiting: list[_Flush] = []
        due = time.monotonic() + first_seconds
        while True:
            pause = _RETRY_SECONDS if waiting else due - time.monotonic()
            waiting += filter(None, requests.take(pause))
            if requests is not self._requests:
                break
            due = time.monotonic() + self._settings.flush_interval
            self.is_working = True
            is_sent, is_complete = self._send(waiting)
            # Before any answer, so that a caller who goes on finds this thread at rest.
            self.is_working = self.is_working and requests is not self._requests
            for request in waiting:
                if is_complete or not request.retries:
                    request.result.put(is_sent)
            waiting = [r for r in waiting if r.retries and not (is_complete or r.gave_up)]
            if requests is not self._requests:
                return
        self.delivery.writer.close()

    def _send(self, requests: list[_Flush]) -> tuple[bool, bool]:
        """Return whether all that was recorded is sent, and whether all other work is done too."""
        is_first, self._has_sent = not self._has_sent, True
        is_last = any(request.is_last for request in requests)
        commands: list[Command | Dated] = []
        is_complete = True
        try:
            self._journal.file.note_life()
            self._take_samples(bool(requests))
            self.delivery.take_runs()
            if not self._role.is_pool_child:
                if is_first:
                    self._collector.sweep()
                is_complete = self.delivery.collect(is_thorough=is_first or bool(requests))
            commands = [] if is_last else self._beat()
            for declare, stores in self.undeclared:
                declare(self.delivery.writer.connection, self._settings.namespace, False)
                stores.add(self._collector.key)
            if self.declares and time.monotonic() - self._restored_at > _RESTORE_SECONDS:
                for declare in self._role.declarations.copy():
                    declare(self.delivery.writer.connection, self._settings.namespace, True)
                self._restored_at = time.monotonic()
        except StoreError:
            is_complete = False  # the delivery meets the same trouble, or the next flush none
        except Exception:
            if not self._has_failed:
                log.exception("histostore cannot tell the state of this worker; jobs go on")
            self._has_failed = True
        is_sent = self.delivery.deliver(commands, into_rows=bool(requests))
        if is_sent:
            self._sent_at = time.monotonic()
            self._exit_wait_seconds, self._logged_runs = _EXIT_WAIT_SECONDS, 0
            self._report_release(is_last=is_last)
            if is_last:
                self.delivery.free_guards()
                self.delivery.deliver([])
        return is_sent, is_sent and is_complete

    def _beat(self) -> list[Command | Dated]:
        self._journal.note_memory()
        is_failing = self.delivery.trouble_since is not None
        with self.delivery.lock:
            return self._live.beat(time.monotonic() - self._sent_at if is_failing else 0)

    def _report_release(self, *, is_last: bool) -> None:
        if self._release is not None:
            with contextlib.suppress(StoreError):  # the next flush tries again
                self._release.report()
                self._role.reported_releases.add(self._release_key)
                if is_last:
                    self._release.leave()
