"""The thread that empties a process's buffer, and the last flush of a process that ends."""

import contextlib
import logging
import threading
import time
from dataclasses import dataclass, field

from histostore.errors import StoreError
from histostore.journal.buffer import Buffer
from histostore.journal.delivery import Delivery
from histostore.journal.handover import Handover
from histostore.process.live import LiveStatus
from histostore.process.signal_safe_queue import SignalSafeQueue
from histostore.settings import Settings
from histostore.storage.connection import Command, Dated
from histostore.storage.write.marks import ReleaseReporter

log = logging.getLogger("histostore")

# Shared by all exit hooks, and short enough that the process is gone within two seconds.
_EXIT_WAIT_SECONDS = 1.5
_RETRY_SECONDS = 0.2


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

    def __init__(
        self,
        settings: Settings,
        buffer: Buffer,
        handover: Handover,
        live: LiveStatus,
        reported_releases: set[tuple[str, str | None]],
        *,
        is_pool_child: bool,
    ) -> None:
        self._settings = settings
        self._handover = handover
        self._live = live
        self._delivery = Delivery(settings, buffer, handover)
        self._reported_releases = reported_releases
        self._release_key = (handover.key, settings.release)
        self._release: ReleaseReporter | None = None
        if settings.release and not is_pool_child:
            is_new = self._release_key not in reported_releases
            connection = self._delivery.writer.connection
            self._release = ReleaseReporter(settings, connection, is_new=is_new)
        self._requests = SignalSafeQueue[_Flush | None]()
        self._started = threading.Lock()
        self._can_have_thread = True
        self._sending_without_thread = threading.RLock()
        self.is_working = False
        self._has_finished = self._is_closed = self._has_beat_failed = False
        self._sent_at = time.monotonic()
        self._exit_wait_seconds = _EXIT_WAIT_SECONDS
        self._logged_loss = 0

    def start(self) -> None:
        if not self._started.acquire(blocking=False):
            return
        try:
            threading.Thread(target=self._run, name="histostore-sender", daemon=True).start()
        except RuntimeError as error:
            self._can_have_thread = False
            log.warning("histostore has no thread (%s); it writes only when flushed.", error)

    def flush(self, timeout_seconds: float) -> bool:
        request = self._ask(_Flush())
        try:
            if request.wait(timeout_seconds):
                return True
        finally:
            request.gave_up = True
        if self._has_finished:
            self._delivery.hand_over()
        return False

    def finish(self) -> None:
        """Send what is left or, failing that, leave it on the host. It may be called again."""
        delivery, handover = self._delivery, self._handover
        with delivery.lock:
            self._has_finished = True
            delivery.add_clean_up([*self._live.take_readings(), *self._live.leave()])
        handover.stop_collecting()
        # Asked again afterwards, since the parent may have stopped collecting in between.
        is_left = handover.parent_collects() and delivery.hand_over() is not None
        if is_left and handover.parent_collects():
            return
        is_failing = delivery.trouble_since is not None
        if self._flush_last(_RETRY_SECONDS if is_failing else _EXIT_WAIT_SECONDS, retries=False):
            return
        runs = delivery.hand_over()
        if runs:
            log.warning(
                "histostore leaves %s unsent runs in %s, for the next process on this machine.",
                f"{runs:,}",
                handover.folder,
            )
        elif runs is None and not self._flush_last(_EXIT_WAIT_SECONDS, retries=True):
            self._log_loss(delivery.count_undelivered_runs())

    def add_clean_up(self, commands: list[Command]) -> None:
        self._delivery.add_clean_up(commands)

    def close(self) -> None:
        self._is_closed = True
        self._requests.put(None)

    def _flush_last(self, wait_seconds: float, *, retries: bool) -> bool:
        """Wait for as long as Redis takes batches, and briefly if it does not."""
        request = self._ask(_Flush(is_last=True, retries=retries))
        inbox = self._delivery.writer.inbox
        result = progress = None
        while result is None and progress != inbox.progress:
            progress, began = inbox.progress, time.monotonic()
            result = request.wait(min(wait_seconds, self._exit_wait_seconds))
        request.gave_up = True
        if not result:
            self._exit_wait_seconds -= time.monotonic() - began
        return bool(result)

    def _log_loss(self, runs: int) -> None:
        if runs > self._logged_loss:
            self._logged_loss = runs
            log.warning(
                "histostore stops with %s runs unconfirmed by Redis at %s; they may be lost.",
                f"{runs:,}",
                self._settings.address,
            )

    def _ask(self, request: _Flush) -> _Flush:
        self.start()  # whoever began to start the runtime may not have got this far
        if self._can_have_thread:
            self._requests.put(request)
        else:
            with self._sending_without_thread:
                if self._send([request]):
                    request.result.put(False)  # nobody will try again
        return request

    def _run(self) -> None:
        waiting: list[_Flush] = []
        # A release and a framework's worker are reported at once, before their first jobs.
        is_urgent = self._release or self._live.info
        due = time.monotonic() + (0 if is_urgent else self._settings.flush_interval)
        while True:
            pause = _RETRY_SECONDS if waiting else due - time.monotonic()
            waiting += filter(None, self._requests.take(pause))
            if self._is_closed:
                return self._delivery.writer.close()
            due = time.monotonic() + self._settings.flush_interval
            self.is_working = True
            waiting = self._send(waiting)
            self.is_working = False

    def _send(self, requests: list[_Flush]) -> list[_Flush]:
        """Send all that has been recorded. Return the requests that must wait on."""

        def may_adopt() -> bool:
            # A process that is about to end, or is likelier than its parent to be killed, must
            # not take files that nobody then waits for it to send.
            if any(not request.gave_up for request in requests):
                return True
            return not self._has_finished and not self._handover.parent_collects()

        is_last = any(request.is_last for request in requests)
        commands = [] if is_last else self._beat()
        is_sent = self._delivery.deliver(commands, may_adopt, into_rows=bool(requests))
        if is_sent:
            self._sent_at = time.monotonic()
            self._exit_wait_seconds, self._logged_loss = _EXIT_WAIT_SECONDS, 0
            self._report_release(is_last=is_last)
            if is_last:
                self._delivery.free_guards()
                self._delivery.deliver([], lambda: False)
        for request in requests:
            if is_sent or not request.retries:
                request.result.put(is_sent)
        return [each for each in requests if not is_sent and each.retries and not each.gave_up]

    def _beat(self) -> list[Command | Dated]:
        is_failing = self._delivery.trouble_since is not None
        cut_off_seconds = time.monotonic() - self._sent_at if is_failing else 0
        try:
            with self._delivery.lock:
                return self._live.beat(cut_off_seconds)
        except Exception:
            if not self._has_beat_failed:
                log.exception("histostore cannot tell this worker's status; jobs go on")
            self._has_beat_failed = True
            return []

    def _report_release(self, *, is_last: bool) -> None:
        if self._release is not None:
            with contextlib.suppress(StoreError):  # the next flush tries again
                self._release.report()
                self._reported_releases.add(self._release_key)
                if is_last:
                    self._release.leave()
