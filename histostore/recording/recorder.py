"""A process's buffer and the heartbeat thread that empties it."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from histostore.recording.buffer import Series, background
from histostore.recording.courier import Courier
from histostore.settings import Settings
from histostore.storage.batches import Row
from histostore.storage.tables import JOBS, Event, Table

log = logging.getLogger("histostore")

# Shared by all exit hooks, and short enough that the process is gone within two seconds.
_EXIT_PATIENCE_SECONDS = 1.5
_RETRY_SECONDS = 0.2


@dataclass
class _Waiter:
    """A caller of flush. SimpleQueue, unlike Event, is safe in a signal handler."""

    is_last: bool = False
    gave_up: bool = False
    done: "queue.SimpleQueue[bool]" = field(default_factory=lambda: queue.SimpleQueue())

    def wait(self, seconds: float) -> bool:
        try:
            return self.done.get(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))
        except queue.Empty:
            return False


class Recorder:
    """Only the heartbeat talks to Redis, so no caller can wait longer than it chose to."""

    def __init__(self, settings: Settings, on_start: Callable[["Recorder"], None]) -> None:
        self.settings = settings
        self.series: dict[tuple[str, str], Series] = {}
        self._on_start = on_start
        self._courier = Courier(settings)
        self._inbox: deque[Row | Event] = deque()
        self._requests: queue.SimpleQueue[_Waiter | None] = queue.SimpleQueue()
        self._started = threading.Lock()
        self._has_thread = True
        self._has_sent = self._is_closed = False
        self._exit_patience_seconds = _EXIT_PATIENCE_SECONDS
        self._logged_loss = 0

    def start(self) -> None:
        if not self._started.acquire(blocking=False):
            return
        self._on_start(self)
        try:
            threading.Thread(target=self._run, name="histostore-heartbeat", daemon=True).start()
        except RuntimeError as error:
            self._has_thread = False
            log.warning("histostore has no heartbeat (%s); it writes only when flushed.", error)

    def add_row(
        self, table: Table, names: tuple[str, ...], at: float, values: dict[str, int]
    ) -> None:
        positions = {table.positions[name]: int(value) for name, value in values.items()}
        self._inbox.append(Row(table, names, int(at // 60) * 60, positions))
        self.start()

    def add_event(self, event: Event) -> None:
        self._inbox.append(event)
        self.start()

    def wake(self) -> None:
        """Flush soon, without waiting for it."""
        self._requests.put(None)

    def flush(self, timeout_seconds: float) -> bool:
        if not self._started.locked():
            return True
        waiter = self._ask(_Waiter())
        try:
            return waiter.wait(timeout_seconds)
        finally:
            waiter.gave_up = True

    def finish(self) -> None:
        """Flush for the last time. Wait while Redis takes batches, and briefly if it does not."""
        if not self._started.locked():
            return
        waiter = self._ask(_Waiter(is_last=True))
        round_trips = None
        while round_trips != self._courier.round_trips:
            round_trips = self._courier.round_trips
            if waiter.wait(self._exit_patience_seconds):
                return
        waiter.gave_up = True
        self._exit_patience_seconds = 0
        lost = self._courier.count_undelivered_runs()
        lost += sum(series.count_runs() for series in self.series.copy().values())
        if lost > self._logged_loss:
            self._logged_loss = lost
            log.warning(
                "histostore stops with %s runs unconfirmed by Redis at %s; they may be lost.",
                f"{lost:,}",
                self.settings.address,
            )

    def close(self) -> None:
        self.finish()
        self._is_closed = True
        self.wake()

    def _ask(self, waiter: _Waiter) -> _Waiter:
        if self._has_thread:
            self._requests.put(waiter)
        else:
            self._beat([waiter])
        return waiter

    def _run(self) -> None:
        waiters: list[_Waiter] = []
        # A release is reported at once, so that its mark comes before its first jobs.
        due = time.monotonic() + (0 if self.settings.release else self.settings.flush_interval)
        while True:
            pause = _RETRY_SECONDS if waiters else max(due - time.monotonic(), 0)
            with contextlib.suppress(queue.Empty):
                request = self._requests.get(timeout=pause)
                while True:
                    waiters += [request] if request else []
                    request = self._requests.get_nowait()
            if self._is_closed:
                return self._courier.close()
            due = time.monotonic() + self.settings.flush_interval
            waiters = self._beat(waiters)

    def _beat(self, waiters: list[_Waiter]) -> list[_Waiter]:
        """Send all that has been recorded. Return the waiters that must wait on."""
        with background:
            backlog = self._courier.backlog
            for names, series in self.series.copy().items():
                for minute, values in series.take_rows().items():
                    backlog.add(Row(JOBS, names, minute, values))
            for _ in range(len(self._inbox)):
                backlog.add(self._inbox.popleft())
            if backlog and not self._has_sent:
                self._has_sent, background.first_send_epoch = True, background.epoch
            if not self._courier.deliver():
                return [waiter for waiter in waiters if not waiter.gave_up]
            self._exit_patience_seconds, self._logged_loss = _EXIT_PATIENCE_SECONDS, 0
            if any(waiter.is_last for waiter in waiters):
                self._courier.remove_guards()
        for waiter in waiters:
            waiter.done.put(True)
        return []
