"""Reading workers' statuses and queues' readings."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from redis.exceptions import OutOfMemoryError, ReadOnlyError

from histostore.storage.connection import Command, Connection
from histostore.storage.replies import fields_in, load_json, scored
from histostore.storage.schema.keys import Keys
from histostore.storage.schema.live import BrokerFailure, QueueReading, Waiting, WorkerStatus

# A script, so that on a cluster it runs where these keys are.
_UPTIME = """
local info = redis.pcall('INFO', 'server')
return type(info) == 'string' and info:match('uptime_in_seconds:(%d+)')
"""


class LiveReader:
    """Each method raises StoreError when Redis cannot be used. A damaged entry is left out."""

    def __init__(self, connection: Connection, namespace: str) -> None:
        self._connection = connection
        self._fetch, self._ask = connection.fetch, connection.pipelined
        self._key = Keys(namespace).live

    def now(self) -> float:
        """Read the clock of the server that holds these keys, if this user may."""
        [clock] = self._ask([("EVAL", "return redis.call('TIME')", 1, self._key("workers"))])
        return time.time() if isinstance(clock, Exception) else int(clock[0]) + int(clock[1]) / 1e6

    def workers(
        self, silent_from: float, silent_until: float = math.inf, loads: Any = json.loads
    ) -> Iterator[WorkerStatus]:
        """Yield the workers that went silent in this span, or will unless they are seen again."""
        listed = self._scored("workers", silent_from, silent_until)
        replies = self._get("worker:", [worker_id for worker_id, _ in listed])
        # One at a time: a whole fleet's objects would set off a full collection in a worker.
        for (worker_id, silent_at), stored in zip(listed, replies, strict=True):
            try:
                seen_at, _, document = stored.partition(b" ")
                document, *ends = document.split(b"\n")
                worker = WorkerStatus(*loads(document))
                if ends:
                    worker.last_runs = [run for line in ends for run in loads(line)]
                worker.id, worker.silent_at = worker_id, silent_at
                worker.seen_at, worker.is_explained = float(seen_at.lstrip(b"!")), b"!" in seen_at
            except (AttributeError, TypeError, ValueError):
                continue
            yield worker

    def stacks(self, worker_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        stacks = {}
        replies = self._get("stacks:", worker_ids)
        for worker_id, stored in zip(worker_ids, replies, strict=True):
            with suppress(TypeError, ValueError):
                stacks[worker_id] = dict(load_json(stored))
        return stacks

    def readings(self) -> list[QueueReading]:
        commands: list[Command] = []
        for digest, _ in self._scored("queues", 0, math.inf):
            commands.append(("GET", self._key(f"queue:{digest}")))
            commands.append(("ZRANGEBYSCORE", self._key(f"depths:{digest}"), 0, "+inf"))
        replies, readings = self._fetch(commands), []
        for stored, depths in zip(replies[::2], replies[1::2], strict=True):
            with suppress(AttributeError, TypeError, ValueError):
                at, _, document = stored.partition(b" ")
                queue, *waiting = json.loads(document)
                trend = [(float(at), int(depth)) for at, depth in map(bytes.split, depths)]
                readings.append(QueueReading(queue, float(at), Waiting(*waiting), trend))
        return readings

    def broker_failures(self, now: float) -> dict[str, BrokerFailure]:
        [reply], failures = self._fetch([("HGETALL", self._key("unreachable"))]), {}
        for queue, stored in fields_in(reply).items():
            with suppress(TypeError, ValueError):
                if (failure := BrokerFailure(*json.loads(stored))).until >= now:
                    failures[queue.decode()] = failure
        return failures

    def places(self, now: float) -> dict[str, list[str]]:
        """Return, for each queue, the kinds of broker and prefixes in which it is measured."""
        [reply], places = self._fetch([("HGETALL", self._key("places"))]), dict[str, list[str]]()
        for place, stored in sorted(fields_in(reply).items()):
            with suppress(TypeError, ValueError):
                until, queues = json.loads(stored)
                for queue in queues if until >= now else ():
                    places.setdefault(queue, []).append(place.decode())
        return places

    def refusal(self) -> str | None:
        """Return why the server takes nobody's writes, if it does not. The key never exists."""
        [reply] = self._ask([("SET", self._key("trial"), 1, "XX")])
        is_refused = isinstance(reply, OutOfMemoryError | ReadOnlyError) or str(reply).startswith(
            ("MISCONF", "NOREPLICAS")
        )
        return str(reply)[:200].rstrip(".") if is_refused else None

    def outage(self, now: float) -> tuple[float | None, float]:
        """Return when the latest time began and ended in which workers could not write.

        The beginning is None if only the server's own state tells of it, and the end 0 if nothing
        does. A reader cannot see an outage of the network between the workers and Redis.
        """
        key = self._key("outage")
        if self.refusal():
            return None, now
        uptime, stored = self._ask([("EVAL", _UPTIME, 1, key), ("GET", key)])
        restarted_at = now - int(uptime) if isinstance(uptime, bytes) else 0.0
        with suppress(AttributeError, ValueError):
            began_at, ended_at = map(float, stored.split())
            if ended_at >= restarted_at - 1:
                return began_at, ended_at
        return None, restarted_at

    def _get(self, kind: str, ids: Sequence[str]) -> list[Any]:
        prefix = self._key(kind)
        return self._connection.get_all([prefix + each for each in ids])

    def _scored(self, name: str, low: float, high: float) -> list[tuple[str, float]]:
        [reply] = self._fetch([("ZRANGEBYSCORE", self._key(name), low, high, "WITHSCORES")])
        return scored(reply)
