"""Delivering batches exactly once."""

import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from histostore.settings import Settings
from histostore.storage import batches
from histostore.storage.batches import Batch, Row
from histostore.storage.connection import Command, Connection
from histostore.storage.damage import Damage
from histostore.storage.inbox import Inbox, InboxState, Stamp
from histostore.storage.keys import Keys
from histostore.storage.tables import Event

# As in inbox.lua.
GUARD_SECONDS = 6 * 3600


@dataclass
class Call:
    """A numbered batch. The server takes each number once, whoever sends it and with what."""

    batch: Batch
    writer_id: str
    sequence: int
    sealed_at: float
    is_confirmed: bool = False


class Writer:
    """One process's side of the protocol. A method that asks Redis may raise StoreError."""

    def __init__(self, settings: Settings, on_damage: Callable[[list[Damage]], None]) -> None:
        self._settings = settings
        self.connection = Connection(settings)
        self.inbox = Inbox(self.connection, settings.namespace, on_damage)
        self._keys = Keys(settings.namespace)
        self._id = os.urandom(9).hex()
        self._sealed = 0
        self._state = InboxState()
        self._last_serial = 0

    @property
    def has_unfolded(self) -> bool:
        """Whether, at the last look, a batch that this process sent was still in the inbox."""
        return self._state.rows > 0 and self._state.head < self._last_serial

    def seal(self, rows: list[Row], events: list[Event]) -> list[Call]:
        calls = []
        for batch in batches.split(rows, events):
            self._sealed += 1
            calls.append(Call(batch, self._id, self._sealed, time.time()))
        return calls

    def retire(self) -> list[Command]:
        """Go on under a new id. Return the commands that free the old id's guard."""
        commands: list[Command] = [("DEL", self._keys.guard(self._id))] if self._sealed else []
        self._id, self._sealed = os.urandom(9).hex(), 0
        return commands

    def send(self, calls: list[Call], commands: list[Command], *, is_urgent: bool) -> None:
        """Send the calls, and commands that are safe to repeat, in one round trip.

        ``calls`` holds, in order, all that is unconfirmed of each of its writers. Those that
        arrive are marked; if any does not, this raises.
        ``is_urgent`` says that ``catch_up`` follows. Should it not, anyone else folds at once.
        """
        calls = [call for call in calls if not call.is_confirmed]
        interval_seconds = 0 if is_urgent else self._settings.flush_interval
        confirmed: dict[str, int] = {}
        own = []
        for call in calls:
            before = confirmed.setdefault(call.writer_id, call.sequence - 1)
            stamp = Stamp(call.writer_id, call.sequence, before, int(time.time() * 1e6))
            own.append(self.inbox.add(call.batch, self._settings, stamp, interval_seconds))
        if not calls and (is_urgent or self.has_unfolded):
            own = [self.inbox.command("look")]
        replies = self.connection.pipelined([*own, *commands])
        for position, reply in enumerate(replies[: len(own)]):
            if not isinstance(reply, Exception):
                self._state = self.inbox.read_reply(reply)
                if calls:
                    calls[position].is_confirmed, self._last_serial = True, self._state.last
                    self.inbox.progress += 1
        if errors := [reply for reply in replies if isinstance(reply, Exception)]:
            if "inbox is full" in str(errors[0]):
                self.inbox.fold(self.inbox.look())
            raise self.connection.explain(errors[0])

    def fold_if_due(self) -> None:
        """Take a turn at folding the fleet's batches, if the last reply said that one is free."""
        if self.has_unfolded and self._state.is_free and self._state.is_due_for_workers:
            self._state = self.inbox.fold(self._state)

    def catch_up(self) -> bool:
        """Return True once all that was in the inbox at the last look is in the rows."""
        if is_done := self.inbox.catch_up(self._state):
            self._state = InboxState()
        return is_done

    def close(self) -> None:
        self.connection.close()


def store_key(settings: Settings) -> str:
    """Digest the server, database and namespace, but no password, which may change."""
    client = settings.client
    place: object
    if client is None:
        options = settings.url.partition("?")[2].split("&")
        place = settings.address, [option for option in options if option.startswith("db=")]
    elif hasattr(client, "nodes_manager"):
        place = sorted(client.nodes_manager.startup_nodes)
    else:
        pool = client.connection_pool
        place = [pool.connection_kwargs.get(name) for name in ("host", "port", "path", "db")]
        if hasattr(pool, "sentinel_manager"):
            sentinels = [each.get_connection_kwargs() for each in pool.sentinel_manager.sentinels]
            place = place, pool.service_name, [(each["host"], each["port"]) for each in sentinels]
    return hashlib.blake2b(repr((place, settings.namespace)).encode(), digest_size=8).hexdigest()
