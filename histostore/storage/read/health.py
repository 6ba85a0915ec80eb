"""Whether a Redis is fit to hold a namespace. The checks leave nothing, and scan nothing."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import redis
from redis.exceptions import NoScriptError

from histostore.storage.connection import Connection, batched, is_cluster
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.read.store import Store
from histostore.storage.replies import parse_spill
from histostore.storage.schema.keys import (
    EVENT_BLOCK_SECONDS,
    INBOX,
    RELEASED_INBOX,
    SHARDS,
    Keys,
    series_id,
)
from histostore.storage.schema.tables import JOBS, MINUTES, Stream, Table
from histostore.storage.write.batches import Row
from histostore.storage.write.writer import Writer

_KEYS_PER_ROUND_TRIP = 2000
# A sum, one that overflows its field, a signed one, and maxima that rise and that stay.
_TRIAL_NAMES = ("doctor", "doctor")
_TRIAL_BATCHES = (
    {"bucket_0": 1, "failures": 60_000, "heap_bytes": 5, "longest_us": 3 * 10**8, "peak_bytes": 7},
    {"bucket_0": 2, "failures": 60_000, "heap_bytes": -9, "longest_us": 400, "peak_bytes": 8},
    {"failures": 60_000},
)
_TRIAL_RESULT = {
    "bucket_0": 3,
    "failures": 180_000,
    "heap_bytes": -4,
    "longest_us": 3 * 10**8,
    "peak_bytes": 8,
}


@dataclass(frozen=True)
class Server:
    """One primary. `info` is empty, and the clock None, where this user may not ask."""

    info: dict[str, Any]
    clock_ahead_seconds: float | None


@dataclass(frozen=True)
class Footprint:
    """What the namespace holds. `size_bytes` is None where MEMORY USAGE is denied."""

    keys: int
    size_bytes: int | None


def servers(store: Store) -> list[Server]:
    """Describe the server, or each primary of a cluster."""
    client = store.client
    with Connection(store.settings).explaining_errors():
        if is_cluster(client):
            return [_describe(client.get_redis_connection(node)) for node in client.get_primaries()]
        return [_describe(client)]


def _describe(client: Any) -> Server:
    try:
        info = client.info()
    except redis.ResponseError:
        info = {}
    try:
        asked_at = time.time()
        seconds, microseconds = client.time()
        answered_at = time.time()
    except redis.ResponseError:
        return Server(info, None)
    # The server read its clock at some point of the round trip, so only the rest is skew.
    theirs = seconds + microseconds / 1e6
    return Server(info, theirs - min(max(theirs, asked_at), answered_at))


def refusals(store: Store) -> dict[str, str | None]:
    """Try BITFIELD and scripts in every shard, on a key that is never made. None means allowed."""
    keys = [Keys(store.settings.namespace).trial(shard) for shard in SHARDS]
    attempts: dict[str, list[Any]] = {
        "BITFIELD": [("BITFIELD", key, "GET", "u8", 0) for key in keys],
        "Scripts": [
            (command, script, 1, key)
            for key in keys
            for command, script in (("EVAL", "return redis.call('TIME')"), ("EVALSHA", "0" * 40))
        ],
    }
    with Connection(store.settings).explaining_errors():
        return {name: _first_refusal(store.client, tried) for name, tried in attempts.items()}


def _first_refusal(client: Any, commands: list[Any]) -> str | None:
    for command in commands:
        try:
            client.execute_command(*command)
        except NoScriptError:
            continue
        except redis.ResponseError as error:
            return " ".join(str(error).split())
    return None


def wrong_figures(store: Store) -> list[str]:
    """Write known runs to a scratch namespace, and name the figures that read back wrong."""
    namespace = f"{store.settings.namespace}:doctor-{os.urandom(4).hex()}"
    settings = replace(store.settings, namespace=namespace)
    minute = int(time.time() // 60 * 60)
    with closing(Store(settings)) as scratch, closing(Writer(settings, lambda _: None)) as writer:
        try:
            for figures in _TRIAL_BATCHES:
                values = {JOBS.positions[name]: value for name, value in figures.items()}
                calls = writer.seal([Row(JOBS, _TRIAL_NAMES, minute, values)], [])
                writer.send(calls, [], is_urgent=True)
                writer.catch_up()
            stored = _trial_row(scratch.snapshot())
        finally:
            writer.connection.pipelined(("DEL", key) for key in _key_names(scratch.snapshot()))
    return [name for name, value in _TRIAL_RESULT.items() if stored.get(name) != value]


def _trial_row(snapshot: Snapshot) -> dict[str, int]:
    """Read the only row of minutes without numpy, which a worker's image lacks."""
    stored = {}
    for last_at in snapshot.index(JOBS, 0).values():
        number = int(last_at // MINUTES.block_seconds)
        key = snapshot.keys.block(JOBS, MINUTES, series_id(_TRIAL_NAMES), number)
        block, spill = snapshot.fetch([("GET", key), ("HGETALL", snapshot.keys.spill(key))])
        row, offsets = (block or b"")[-JOBS.row_bytes :], JOBS.byte_offsets
        spilled = {position: amount for (_, position), amount in parse_spill(spill).items()}
        for n, field in enumerate(JOBS.fields):
            value = int.from_bytes(row[offsets[n] : offsets[n + 1]], "big", signed=field.signed)
            stored[field.name] = value + spilled.get(n, 0)
    return stored


def footprint(snapshot: Snapshot) -> Footprint:
    """Measure every key that the indexes know."""
    keys = [key.encode() for key in dict.fromkeys(_key_names(snapshot))]
    client = snapshot.connection.client
    with snapshot.connection.explaining_errors():
        try:
            sizes = _ask_of_each(client, keys, ("MEMORY", "USAGE"), ("SAMPLES", 0))
        except redis.ResponseError:
            return Footprint(sum(_ask_of_each(client, keys, ("EXISTS",), ())), None)
    held = [size for size in sizes if size]
    return Footprint(len(held), sum(held))


def _key_names(snapshot: Snapshot) -> Iterator[str]:
    """Yield every key that may hold a table or a stream, without a SCAN."""
    keys, settings, now = snapshot.keys, snapshot.settings, snapshot.now
    yield from (keys.deploys, *keys.inbox(RELEASED_INBOX), *keys.inbox(INBOX))
    yield from (key(shard) for shard in SHARDS for key in (keys.state, keys.damage))
    yield from map(keys.schedules, ("declared", "schedulers", "known"))
    yield from map(keys.check, ("state", "incidents", "incidents:index", "unchecked", "mutes"))
    for table in list(Table.by_code.values()):
        yield from _table_keys(snapshot, table)
    for stream in list(Stream.by_code.values()):
        if stream.latest:
            yield from (keys.event_names(stream, shard) for shard in SHARDS)
            names = snapshot.event_names(stream)
            yield from (keys.latest_events(stream, series_id((name,))) for name in names)
        else:
            first = int(now - stream.retention_seconds(settings)) // EVENT_BLOCK_SECONDS
            hours = range(first, int(now) // EVENT_BLOCK_SECONDS + 2)
            yield from (keys.events(stream, hour) for hour in hours)


def _table_keys(snapshot: Snapshot, table: Table) -> Iterator[str]:
    keys, kept = snapshot.keys, (snapshot.settings, snapshot.now)
    oldest = snapshot.state.first_at or 0
    for series, last_at in snapshot.index(table, 0).items():
        own, shard = series.id, series.id.shard
        yield from (keys.index(table, shard), keys.saved_totals(table, shard))
        if table.totals:
            yield keys.totals(table, own)
        if table.most_per_parent:
            yield keys.kinds(table, series_id(series.names[:2])._replace(shard=shard))
        for tier in table.tiers:
            for number in tier.blocks(oldest, last_at, *kept):
                yield (block_key := keys.block(table, tier, own, number))
                yield keys.spill(block_key)
        for each in table.attachments:
            if each.kept_by == "instant":
                yield keys.last_runs(each.key, shard)
            elif each.kept_by == "series":
                yield keys.by_series(each, own)
            for tier in each.tiers:
                for number in tier.blocks(oldest, last_at, *kept):
                    yield keys.by_step(each, tier, own, number)


def _ask_of_each(
    client: Any, keys: list[bytes], command: tuple[str, ...], options: tuple[Any, ...]
) -> list[Any]:
    # Cluster clients find the key of MEMORY USAGE by asking the server, once for each command.
    clustered, by_server = is_cluster(client), defaultdict(list)
    for key in keys:
        server = client.get_redis_connection(client.get_node_from_key(key)) if clustered else client
        by_server[server].append(key)
    replies = []
    for server, held in by_server.items():
        for some in batched(held, _KEYS_PER_ROUND_TRIP):
            pipeline = server.pipeline(transaction=False)
            for key in some:
                pipeline.execute_command(*command, key, *options)
            replies += pipeline.execute()
    return replies
