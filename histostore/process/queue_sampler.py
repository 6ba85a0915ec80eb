"""Measures the queues, on a thread of its own, so that a slow broker delays no job and no flush."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from histostore.errors import StoreError
from histostore.names import MAX_NAME_LENGTH
from histostore.process.live import MAX_QUEUES, Broker
from histostore.settings import Settings
from histostore.storage.connection import Connection
from histostore.storage.read.live import LiveReader
from histostore.storage.schema.live import BACKLOG, BrokerFailure, add_up, backlog_row, queue_loads
from histostore.storage.schema.tables import Table
from histostore.storage.write.live import LiveCommands

log = logging.getLogger("histostore")

# In a large fleet somebody is always about to ask, so those who lose a turn can ask less often.
_LARGE_FLEET_WORKERS = 50
_LOSERS_WAIT_INTERVALS = 4
# Each client library has exceptions of its own for this.
_UNREACHABLE = re.compile("OSError|Connection|Timeout|Operational|Interface")

AddRow = Callable[[Table, tuple[str, ...], float, dict[str, int]], None]


class QueueSampler:
    """Every worker has one. For each queue and interval, the first to claim it asks the broker."""

    def __init__(self, settings: Settings, broker: Broker, add_row: AddRow) -> None:
        self._settings = settings
        self._broker = broker
        self._add_row = add_row
        self._connection = Connection(settings)
        self._commands = LiveCommands(settings)
        self._stopping = threading.Event()
        self._queues: list[str] = []
        self._failing_since: float | None = None

    def start(self) -> None:
        threading.Thread(target=self._run, name="histostore-queues", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        # The worker's first status, with the jobs that it has prefetched, comes first.
        pause_seconds = min(self._settings.sample_interval, 1)
        while not self._stopping.wait(pause_seconds):
            pause_seconds = self._settings.sample_interval
            try:
                if not self.sample():
                    pause_seconds *= _LOSERS_WAIT_INTERVALS
            except StoreError:
                self._connection.close()  # the sender logs trouble with Redis
            except Exception as error:
                with suppress(StoreError):
                    self._note_failure(error)
        self._connection.close()

    def _note_failure(self, error: Exception) -> None:
        # The error's text may quote the broker's URL, with its password.
        error_type = type(error).__name__
        if self._failing_since is None:
            log.warning("histostore cannot measure the queues: %s", error_type)
            self._failing_since = time.monotonic()
        if any(_UNREACHABLE.search(kind.__name__) for kind in type(error).__mro__):
            now = LiveReader(self._connection, self._settings.namespace).now()
            since = now - (time.monotonic() - self._failing_since)
            failure = BrokerFailure(
                since, now + 3 * self._settings.sample_interval + 60, error_type
            )
            self._connection.pipelined(self._commands.unreachable(self._queues, failure))

    def sample(self) -> bool:
        """Measure the queues that nobody else has within this interval.

        False means that others have them all, and that there are many others.
        """
        names = {name for name in self._broker.queue_names() if len(name) <= MAX_NAME_LENGTH}
        self._queues = queues = sorted(names)[:MAX_QUEUES]
        claims = map(self._commands.claim_measuring, queues)
        *replies, is_large = self._connection.pipelined(
            [*claims, self._commands.ask_if_larger(_LARGE_FLEET_WORKERS)]
        )
        claimed = [queue for queue, reply in zip(queues, replies, strict=True) if reply is True]
        measured = self._broker.measure(claimed) if claimed else {}
        if not measured:
            return bool(claimed) or not is_large or isinstance(is_large, Exception)
        self._failing_since = None
        reader = LiveReader(self._connection, self._settings.namespace)
        loads = queue_loads(reader.workers(silent_from=reader.now()))
        commands = []
        for queue, in_broker in measured.items():
            waiting = add_up([in_broker, *loads[queue].held])
            commands.append(self._commands.reading(queue, waiting))
            self._add_row(BACKLOG, (queue,), time.time(), backlog_row(waiting, loads[queue]))
        self._connection.pipelined(commands)
        return True
