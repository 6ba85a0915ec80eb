"""Storing and removing declared schedules. Each write is safe to repeat."""

import json
import logging
import math
from collections.abc import Collection, Iterable

from histostore.storage.connection import Command, Connection
from histostore.storage.schema.keys import Keys, identify
from histostore.storage.schema.schedules import KEPT_SECONDS, MAX_SCHEDULES, StoredSchedule

log = logging.getLogger("histostore")


class ScheduleWriter:
    def __init__(self, connection: Connection, namespace: str) -> None:
        self._fetch, self._key = connection.fetch, Keys(namespace).schedules

    def claim(self, role: str, started_at: float, token: str, seconds: float) -> bool:
        """Of the processes in one role, the one that started last speaks for all.

        In a rolling deploy that one has the new code. Two that race agree at their next claim.
        """
        key = self._key(f"claim:{identify(role).digest}")
        [held] = self._fetch([("GET", key)])
        held_at, _, holder = (held.decode() if isinstance(held, bytes) else "0").partition(" ")
        if holder != token and float(held_at) > started_at:
            return False
        self._fetch([("SET", key, f"{started_at} {token}", "PX", math.ceil(seconds * 1000))])
        return True

    def note_running(self, schedulers: Iterable[str], until: float) -> None:
        self._set("schedulers", dict.fromkeys(schedulers, math.ceil(until)))

    def packed(self, names: Collection[str]) -> list[bytes | None]:
        [reply] = self._fetch([("HMGET", self._key("declared"), *names)])
        return reply if isinstance(reply, list) else [None] * len(names)

    def save(self, schedules: Iterable[StoredSchedule], new: Collection[str]) -> None:
        """Store these, of which some are `new`."""
        [count] = self._fetch([("HLEN", self._key("declared"))]) if new else [0]
        refused = set(sorted(new)[max(MAX_SCHEDULES - count, 0) :])
        packed = {each.definition.name: each.pack() for each in schedules}
        self._set("declared", {name: packed[name] for name in packed.keys() - refused})
        if refused:
            log.warning(
                "histostore keeps %s schedules, and leaves out %s.", MAX_SCHEDULES, len(refused)
            )

    def remove(self, names: Collection[str]) -> int:
        return sum(self._fetch(("HDEL", self._key("declared"), name) for name in names))

    def known_to_workers(self, scheduler: str, names: set[str], stored: set[str]) -> set[str]:
        """Add to the names that workers have known, and return those that are still `stored`."""
        [earlier] = self._fetch([("HGET", self._key("known"), scheduler)])
        known = names | (stored & set(json.loads(earlier) if isinstance(earlier, bytes) else ()))
        self._set("known", {scheduler: json.dumps(sorted(known))} if known else {})
        return known

    def _set(self, name: str, fields: dict[str, object]) -> None:
        commands: list[Command] = [("HSET", self._key(name), *pair) for pair in fields.items()]
        self._fetch([*commands, ("EXPIRE", self._key(name), KEPT_SECONDS)])
