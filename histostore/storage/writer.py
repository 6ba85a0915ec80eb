"""Delivering batches exactly once."""

import hashlib
import json
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from redis.exceptions import NoScriptError

from histostore.settings import Settings
from histostore.storage import batches
from histostore.storage.batches import Batch, Row
from histostore.storage.connection import Command, Connection
from histostore.storage.damage import Damage
from histostore.storage.keys import Keys
from histostore.storage.scripts import script
from histostore.storage.tables import Event


@dataclass
class Call:
    """A numbered batch. The server applies each number once, whoever sends it and with what."""

    batch: Batch
    writer_id: str
    sequence: int
    sealed_at: float
    is_confirmed: bool = False


class Writer:
    """One process's side of the protocol."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.connection = Connection(settings)
        self._keys = Keys(settings.namespace)
        self._id = os.urandom(9).hex()
        self._sealed: Counter[str] = Counter()

    def seal(self, rows: list[Row], events: list[Event]) -> list[Call]:
        calls = []
        for batch in batches.split(rows, events):
            self._sealed[batch.shard] += 1
            calls.append(Call(batch, self._id, self._sealed[batch.shard], time.time()))
        return calls

    def retire(self) -> list[Command]:
        """Go on under a new id. Return the commands that free the old id's guards."""
        guards = [self._keys.guard(shard, self._id) for shard in self._sealed]
        self._id, self._sealed = os.urandom(9).hex(), Counter()
        return [("DEL", guard) for guard in guards]

    def send(
        self, calls: list[Call], commands: list[Command], on_damage: Callable[[list[Damage]], None]
    ) -> None:
        """Send the calls, and commands that are safe to repeat, in one round trip.

        ``calls`` holds, in order, all that is unconfirmed of each of its writers. Those that
        arrive are marked; if any does not, this raises StoreError.
        """
        apply = script("apply")
        try:
            errors = self._round_trip(("EVALSHA", apply.sha1), calls, commands, on_damage)
            if any(isinstance(error, NoScriptError) for error in errors):
                errors = self._round_trip(("EVAL", apply.source), calls, [], on_damage)
            if errors:
                raise self.connection.explain(errors[0])
        except Exception:
            # The primary or the slot's owner may be another server by the next try.
            self.connection.close()
            raise

    def _round_trip(
        self,
        run_script: Command,
        calls: list[Call],
        more: list[Command],
        on_damage: Callable[[list[Damage]], None],
    ) -> list[Exception]:
        calls = [call for call in calls if not call.is_confirmed]
        clock = (int(time.time()), json.dumps([socket.gethostname()]))
        commands: list[Command] = []
        confirmed: dict[str, int] = {}
        for call in calls:
            guard = self._keys.guard(call.batch.shard, call.writer_id)
            keys, document = batches.encode(call.batch, self._keys, self._settings)
            numbers = (call.sequence, confirmed.setdefault(guard, call.sequence - 1))
            commands.append((*run_script, 1 + len(keys), guard, *keys, *numbers, document, *clock))
        replies = self.connection.pipelined([*commands, *more])
        for call, reply in zip(calls, replies, strict=False):
            if not isinstance(reply, Exception):
                call.is_confirmed = True
                if reply:
                    on_damage([Damage.parse(entry) for entry in reply])
        return [reply for reply in replies if isinstance(reply, Exception)]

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
