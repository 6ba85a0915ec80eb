"""Measures the queues, on a thread of its own, so that a slow broker delays no job and no flush."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol, runtime_checkable

from histostore.errors import StoreError
from histostore.names import MAX_NAME_LENGTH
from histostore.process.live import MAX_QUEUES, Broker
from histostore.settings import Settings
from histostore.storage.connection import Connection
from histostore.storage.read.live import LiveReader
from histostore.storage.schema.live import (
    BACKLOG,
    LEVELS,
    NO_SUCH_QUEUE,
    BrokerFailure,
    add_up,
    backlog_row,
    level_row,
    queue_loads,
)
from histostore.storage.schema.tables import Table
from histostore.storage.write.live import FINDING_INTERVALS, LiveCommands

log = logging.getLogger("histostore")

# In a large fleet somebody is always about to ask, so those who lose a turn can ask less often.
_LARGE_FLEET_WORKERS = 50
_LOSERS_WAIT_INTERVALS = 4
_MOST_FOUND_QUEUES = 2000
# Each client library has exceptions of its own for this.
_UNREACHABLE = re.compile("OSError|Connection|Timeout|Operational|Interface")

AddRow = Callable[[Table, tuple[str, ...], float, dict[str, int]], None]


@runtime_checkable
class Finder(Protocol):
    """A broker that can list queues which the application's configuration does not name."""

    place: str  # in words: the framework, and the prefix of its keys
    address: str

    def find_queues(self) -> Iterable[str]:
        """Name those that it has found so far. Each call does a bounded amount of work."""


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
        self._found: list[str] = []
        self._finds_until = 0.0
        self._has_failed_to_find = False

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
        if _is_unreachable(error):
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
        named = _valid(self._broker.queue_names())
        self._queues = named[:MAX_QUEUES]
        reader = LiveReader(self._connection, self._settings.namespace)
        if isinstance(self._broker, Finder):
            self._find(self._broker, named[MAX_QUEUES:], reader)
        queues = list(dict.fromkeys([*self._queues, *self._found]))
        claims = map(self._commands.claim_measuring, queues)
        *replies, is_large = self._connection.pipelined(
            [*claims, self._commands.ask_if_larger(_LARGE_FLEET_WORKERS)]
        )
        claimed = [queue for queue, reply in zip(queues, replies, strict=True) if reply is True]
        if not claimed:
            return bool(self._found) or not is_large or isinstance(is_large, Exception)
        self._measure(claimed, reader)
        return True

    def _find(self, broker: Finder, further: list[str], reader: LiveReader) -> None:
        """One sampler of all looks for queues, and measures those and the `further` ones."""
        now, lease_seconds = time.monotonic(), self._settings.sample_interval * FINDING_INTERVALS
        claim = self._commands.claim_finding(
            f"{broker.place} {broker.address}", is_held=now < self._finds_until
        )
        if self._connection.pipelined([claim]) != [True]:
            self._found = []
            return
        self._finds_until = now + lease_seconds
        until = reader.now() + lease_seconds
        self._connection.pipelined(self._commands.place(broker.place, self._queues, until))
        try:
            self._found = _valid([*further, *broker.find_queues()])[:_MOST_FOUND_QUEUES]
        except Exception as error:  # a broker that forbids SCAN can still be measured
            if not self._queues:
                raise
            if not (self._has_failed_to_find or _is_unreachable(error)):
                log.warning("histostore cannot list the broker's queues: %s", type(error).__name__)
                self._has_failed_to_find = True

    def _measure(self, queues: list[str], reader: LiveReader) -> None:
        loads = queue_loads(reader.workers(silent_from=reader.now()))
        # RabbitMQ logs an error each time that it is asked about a queue which does not exist.
        unserved = [queue for queue in queues if not loads[queue].workers]
        replies = self._connection.pipelined(map(self._commands.ask_if_missing, unserved))
        missing = {queue for queue, reply in zip(unserved, replies, strict=True) if reply == 1}
        asked = [queue for queue in queues if queue not in missing]
        measured = self._broker.measure(asked) if asked else {}
        if measured:
            self._failing_since = None
        commands = [
            self._commands.note_missing(q) for q in measured if measured[q] is NO_SUCH_QUEUE
        ]
        for queue, in_broker in {**dict.fromkeys(missing, NO_SUCH_QUEUE), **measured}.items():
            load, at = loads[queue], time.time()
            waiting = add_up([in_broker, *load.held])
            commands.append(self._commands.reading(queue, waiting))
            self._add_row(BACKLOG, (queue,), at, backlog_row(waiting, load))
            self._add_row(LEVELS, (queue,), at, level_row(waiting, load.slots, at))
        self._connection.pipelined(commands)


def _valid(names: Iterable[str]) -> list[str]:
    return sorted({name for name in names if 0 < len(name) <= MAX_NAME_LENGTH})


def _is_unreachable(error: Exception) -> bool:
    return any(_UNREACHABLE.search(kind.__name__) for kind in type(error).__mro__)
