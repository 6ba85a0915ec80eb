"""Writing deploy marks: on request, and when the fleet's release changes."""

import math
import os
import time
from typing import Any

from histostore.settings import Settings
from histostore.storage import scripts
from histostore.storage.connection import Connection
from histostore.storage.replies import scored
from histostore.storage.schema.keys import Keys

MARK_RETENTION_SECONDS = 90 * 86_400
RELEASE_MEMORY_SECONDS = 600
_FLUSHES_PER_REPORT = 12
# How late a report may be, and how long a release may have no worker while they restart.
_GRACE_FLUSHES = 8


def add_mark(
    connection: Connection, keys: Keys, label: str, at: float | None, *, is_release: bool = False
) -> bool:
    """Mark a deploy. False means that the label already had a mark within a minute.

    An instant of None is now, by Redis's clock, and a negative one is that long ago.
    """
    arguments = (f"{at or 0:.3f}", label, MARK_RETENTION_SECONDS, int(is_release))
    return bool(_run(connection, "mark", [keys.deploys], *arguments))


def remove_marks(connection: Connection, keys: Keys, label: str) -> int:
    [entries] = connection.fetch([("ZRANGEBYSCORE", keys.deploys, "-inf", "+inf", "WITHSCORES")])
    own = [entry for entry, _ in scored(entries) if entry.partition(" ")[2] == label]
    return sum(connection.fetch(("ZREM", keys.deploys, entry) for entry in own))


class ReleaseReporter:
    """Tells Redis which release one process runs. Does nothing if the settings name none.

    `is_new` is false in a process forked from one that reported: its start is no deploy.
    Both methods raise StoreError, and may then be called again.
    """

    def __init__(self, settings: Settings, connection: Connection, *, is_new: bool = True) -> None:
        self._label = settings.release
        self._interval_seconds = _FLUSHES_PER_REPORT * settings.flush_interval
        self._grace_seconds = _GRACE_FLUSHES * settings.flush_interval
        self._connection = connection
        self._keys = Keys(settings.namespace)
        self._id = os.urandom(9).hex()
        self._started_at = time.monotonic()
        self._phase = "start" if is_new else "beat"
        self._due = -math.inf
        self._change: bytes | None = None  # release.lua's reply, until it is marked

    def report(self) -> None:
        """Call at every flush; only one call in twelve goes to Redis."""
        if self._label is None or time.monotonic() < self._due:
            return
        self._change = self._send(self._label, self._phase) or self._change
        self._phase = "beat"
        if self._change:
            is_start = self._change == b"start"
            at = self._started_at - time.monotonic() if is_start else float(self._change)
            add_mark(self._connection, self._keys, self._label, at, is_release=True)
            self._change = None
        self._due = time.monotonic() + self._interval_seconds

    def leave(self) -> None:
        """Call at an orderly exit, so that a rollback is marked without delay."""
        if self._label is not None and self._due > -math.inf:
            self._send(self._label, "exit")

    def _send(self, label: str, phase: str) -> Any:
        deploys = self._keys.deploys
        keys = [f"{deploys}:release", f"{deploys}:workers", self._keys.release(label)]
        pace = self._interval_seconds, self._grace_seconds
        lifetimes = max(RELEASE_MEMORY_SECONDS, math.ceil(sum(pace))), MARK_RETENTION_SECONDS
        return _run(self._connection, "release", keys, label, self._id, phase, *pace, *lifetimes)


def _run(connection: Connection, name: str, keys: list[str], *arguments: object) -> Any:
    replies = connection.pipelined([scripts.run(name, keys, *arguments)])
    connection.raise_refusal(replies)
    return replies[0]
