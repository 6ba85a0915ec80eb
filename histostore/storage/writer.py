"""Delivering batches exactly once."""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from redis.exceptions import NoScriptError

from histostore.settings import Settings
from histostore.storage import batches, marks
from histostore.storage.batches import Batch, Row
from histostore.storage.connection import Connection
from histostore.storage.damage import Damage
from histostore.storage.keys import Keys
from histostore.storage.scripts import script
from histostore.storage.tables import Event


@dataclass
class Call:
    """A numbered batch. The server applies each number once, whatever the call then holds."""

    batch: Batch
    sequence: int
    sealed_at: float


class Writer:
    """One process's side of the protocol. Only one thread uses it."""

    def __init__(self, settings: Settings) -> None:
        self.unconfirmed: list[Call] = []
        self._settings = settings
        self._connection = Connection(settings)
        self._keys = Keys(settings.namespace)
        self._id = os.urandom(9).hex()
        self._sealed: Counter[str] = Counter()
        self._confirmed: Counter[str] = Counter()

    def seal(self, rows: list[Row], events: list[Event]) -> None:
        for batch in batches.split(rows, events):
            self._sealed[batch.shard] += 1
            self.unconfirmed.append(Call(batch, self._sealed[batch.shard], time.time()))

    def send(self, on_damage: Callable[[list[Damage]], None]) -> None:
        """Send what is unconfirmed, in one round trip. Raise StoreError if any of it remains."""
        apply = script("apply")
        try:
            errors = self._round_trip(("EVALSHA", apply.sha1), on_damage)
            if any(isinstance(error, NoScriptError) for error in errors):
                errors = self._round_trip(("EVAL", apply.source), on_damage)
            if errors:
                raise self._connection.explain(errors[0])
        except Exception:
            # The primary or the slot's owner may be another server by the next try.
            self._connection.close()
            raise

    def _round_trip(
        self, command: tuple[str, str | bytes], on_damage: Callable[[list[Damage]], None]
    ) -> list[Exception]:
        commands = []
        for call in self.unconfirmed:
            shard = call.batch.shard
            keys, document = batches.encode(call.batch, self._keys, self._settings)
            keys.insert(0, self._keys.guard(shard, self._id))
            numbers = (call.sequence, self._confirmed[shard])
            commands.append((*command, len(keys), *keys, *numbers, document))
        errors = []
        replies = self._connection.pipelined(commands)
        for call, reply in zip(self.unconfirmed, replies, strict=True):
            if isinstance(reply, Exception):
                errors.append(reply)
                continue
            self._confirmed[call.batch.shard] = call.sequence
            if reply:
                on_damage([Damage.parse(entry) for entry in reply])
        self.unconfirmed = [
            call for call in self.unconfirmed if call.sequence > self._confirmed[call.batch.shard]
        ]
        return errors

    def report_release(self, label: str, at: float, *, may_mark: bool) -> None:
        marks.report_release(self._connection, self._keys, label, at, may_mark=may_mark)

    def remove_guards(self) -> None:
        """Free the guards. Safe once all is confirmed, since later calls carry that count."""
        if self._sealed and not self.unconfirmed:
            guards = [self._keys.guard(shard, self._id) for shard in self._sealed]
            self._connection.pipelined(("DEL", guard) for guard in guards)

    def close(self) -> None:
        self._connection.close()
