"""One namespace in one Redis: taking snapshots of it, and clearing it."""

import json
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from histostore.alerts import Alerts, Rule
from histostore.errors import StoreError
from histostore.settings import Settings
from histostore.storage.checks import CheckStore
from histostore.storage.connection import Connection
from histostore.storage.read.index import Indexes
from histostore.storage.read.live import LiveReader
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.keys import INBOX, RELEASED_INBOX, SHARDS, Keys
from histostore.storage.schema.state import State
from histostore.storage.write.inbox import Inbox, InboxState

# A reader that may not fold, or cannot, does not try again for each query of a page.
_FOLD_RETRY_SECONDS = 5


class Store:
    """Every method raises StoreError when Redis cannot be used.

    ``settings`` are those of the latest snapshot, or this process's own before the first.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = self.own_settings = settings
        self._connection = Connection(settings)
        self._keys = Keys(settings.namespace)
        self._fetch = self._connection.fetch
        self._inboxes = [
            Inbox(self._connection, settings.namespace, number=number)
            for number in (RELEASED_INBOX, INBOX)
        ]
        self._folds_again_at = -math.inf
        self.live = LiveReader(self._connection, settings.namespace)
        self.checks = CheckStore(self._connection, settings.namespace)

    @property
    def client(self) -> Any:
        return self._connection.client

    def ping(self) -> None:
        self._connection.ping()

    def close(self) -> None:
        self._connection.close()

    def now(self) -> float:
        """Read Redis's clock."""
        return self.live.now()

    def snapshot(self) -> Snapshot:
        """Bring the rows up to date, and read the time and the store's settings."""
        commands = [("HGETALL", self._keys.state(shard)) for shard in SHARDS]
        looks = [inbox.command("look") for inbox in self._inboxes]
        *replies, alerts = self._connection.pipelined(
            [*commands, *looks, ("GET", self._keys.check("alerts"))]
        )
        hashes, is_behind = replies[: len(commands)], False
        is_stale = any(isinstance(each, Exception) for each in hashes)
        for inbox, reply in zip(self._inboxes, replies[len(commands) :], strict=True):
            if not isinstance(reply, Exception):
                waiting = inbox.finish_look(reply)
                is_tried = waiting.is_due_for_readers and time.monotonic() >= self._folds_again_at
                is_done = is_tried and self._catch_up(inbox, waiting)
                is_stale |= is_tried
                is_behind |= waiting.is_overdue and not is_done
        hashes = self._fetch(commands) if is_stale else hashes
        state = State.merge(hashes, self.now())
        settings = state.complete(self.own_settings)
        if "alerts" not in settings.explicit:
            with suppress(LookupError, TypeError, ValueError):  # a checker may have shared its own
                rules = tuple(Rule(*each) for each in json.loads(alerts)["rules"])
                settings = replace(settings, alerts=Alerts(rules))
        self.settings = settings
        indexes = Indexes(self._connection, self._keys, state, hashes)
        return Snapshot(self._connection, self.live, settings, state, indexes, is_behind)

    def _catch_up(self, inbox: Inbox, waiting: InboxState) -> bool:
        with suppress(StoreError):
            if inbox.catch_up(waiting):
                return True
        self._folds_again_at = time.monotonic() + _FOLD_RETRY_SECONDS
        return False

    def clear(self) -> int:
        """Remove the namespace's keys, and return how many there were."""
        with self._connection.explaining_errors():
            keys = set(self.client.scan_iter(match=self._keys.pattern, count=1000))
        return sum(self._fetch(("UNLINK", key) for key in keys))
