"""Delivering batches exactly once."""

import hashlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from histostore.settings import Settings
from histostore.storage.connection import Command, Connection, Dated
from histostore.storage.schema.damage import Damage
from histostore.storage.schema.keys import INBOX, RELEASED_INBOX
from histostore.storage.schema.tables import Event
from histostore.storage.write import batches, inbox_entry
from histostore.storage.write.batches import Batch, Row
from histostore.storage.write.inbox import Inbox, InboxState
from histostore.storage.write.inbox_entry import Stamp
from histostore.storage.write.server_clock import ServerClock
from histostore.storage.write.shift import shifted

# As in inbox.lua.
GUARD_SECONDS = 6 * 3600
# A released worker's id is shorter. What it left on its host goes to the inbox that has its guard.
_ID_BYTES, _RELEASED_ID_LENGTH = 10, 18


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
        self._released = Inbox(self.connection, settings.namespace, on_damage, RELEASED_INBOX)
        self._id = os.urandom(_ID_BYTES).hex()
        self._sealed = 0
        self._clock = ServerClock()
        self._state = InboxState()
        self._last_serial: float = 0  # infinite until the latest batch is known to have one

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
        last_entry = Stamp(self._id, self._sealed + 1).text(rows=0)
        commands = [*self.inbox.add(last_entry), self.inbox.command("look")] if self._sealed else []
        self._id, self._sealed = os.urandom(_ID_BYTES).hex(), 0
        return commands

    def connect(self) -> None:
        """Read the server's clock and the inbox's state, unless what is known of them will do."""
        if self._clock.needs_reading or self._state.is_full:
            self._clock.read(self._admit)

    def send(self, calls: list[Call], commands: list[Command | Dated], *, is_urgent: bool) -> None:
        """Send the calls, and with the first of them commands that are safe to repeat.

        ``calls`` holds, in order, all that is unconfirmed of each of its writers. Those that
        arrive are marked; if any does not, this raises.
        ``is_urgent`` says that ``catch_up`` follows. Should it not, anyone else folds at once.
        """
        calls = [call for call in calls if not call.is_confirmed]
        self.connect()
        now = self._clock.now()
        # With no batch to send, the state is not read: whoever finds a fold due asks for the turn.
        self._state = self._state._replace(now=int(now * 1e6), is_free=True)
        others = [each for c in commands for each in (c(now) if callable(c) else [c])]
        interval_seconds = 0 if is_urgent else self._settings.flush_interval
        # One at a time: the guard would refuse a batch that arrived after a later one.
        for call in calls:
            if self._state.is_full:
                self.connection.raise_refusal(self.connection.pipelined(others))
                self._learn(self.inbox.fold(self._state))
                raise self.connection.explain(OverflowError("the inbox is full"))
            stamp = Stamp(call.writer_id, call.sequence, int(now), interval_seconds)
            is_released = len(call.writer_id) == _RELEASED_ID_LENGTH
            inbox, number = (self._released, RELEASED_INBOX) if is_released else (self.inbox, INBOX)
            batch = shifted(call.batch, self._clock.minutes_behind)
            own = inbox.add(inbox_entry.pack(batch, self._settings, stamp, number))
            replies, others = self.connection.pipelined([*own, *others]), []
            if not isinstance(replies[0], Exception):
                call.is_confirmed, self._last_serial = True, math.inf
                self.inbox.progress += 1
                stored = InboxState.read(replies[len(own) - 1], now)
                self._state = stored.with_batch(interval_seconds)
            self.connection.raise_refusal(replies)
        self.connection.raise_refusal(self.connection.pipelined(others))

    def _admit(self) -> float:
        """Return the server's time."""
        self._learn(self.inbox.admit(time.time()))
        return self._state.now / 1e6

    def _learn(self, state: InboxState) -> None:
        """Take a state from the script, which has admitted all that arrived before."""
        self._state, self._last_serial = state, min(self._last_serial, state.last)

    def fold_if_due(self) -> None:
        """Take a turn at folding the fleet's batches, if one seems due and free."""
        if self.has_unfolded and self._state.is_free and self._state.is_due_for_workers:
            self._learn(self.inbox.fold(self._state))
            if (released := self._released.look()).is_free and released.is_due_for_workers:
                self._released.fold(released)

    def catch_up(self) -> bool:
        """Return True once all that is in the inbox now is in the rows."""
        self._clock.read(self._admit)
        is_done = self.inbox.catch_up(self._state)
        is_done = is_done and self._released.catch_up(self._released.look())
        if is_done:
            self._state = InboxState()
        return is_done

    def close(self) -> None:
        """The next use may reach another server, with another clock."""
        self.connection.close()
        self._clock = ServerClock()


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
