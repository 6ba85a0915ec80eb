"""Whether a Redis is fit to hold a namespace. The checks leave nothing, and scan nothing."""

import os
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import redis
from redis.exceptions import NoScriptError

from histostore.storage.connection import Connection, is_cluster
from histostore.storage.read.store import Store
from histostore.storage.schema import fleet_tables
from histostore.storage.schema.job_tables import DETAILS, SKIPS, UNSTAMPED, WAITS, WORKER_NAMES
from histostore.storage.schema.keys import SHARDS, Keys
from histostore.storage.schema.live import BACKLOG
from histostore.storage.schema.tables import DROPS, JOBS, MINUTES
from histostore.storage.write.batches import Row
from histostore.storage.write.writer import Writer

_TABLES = (
    JOBS,
    *DETAILS,
    SKIPS,
    WAITS,
    fleet_tables.SUSPECTS,
    DROPS,
    BACKLOG,
    fleet_tables.FLEET,
    fleet_tables.RESTARTS,
    fleet_tables.KILLERS,
)
_STREAMS = (
    WORKER_NAMES,
    UNSTAMPED,
    fleet_tables.SUSPECT_EVENTS,
    fleet_tables.HEAP_OBSTACLE_EVENTS,
    fleet_tables.CRASH_EVENTS,
    fleet_tables.RECYCLE_EVENTS,
    fleet_tables.SAMPLE_EVENTS,
    fleet_tables.STOP_EVENTS,
)
_KEYS_PER_ROUND_TRIP = 2000
# A sum, one that overflows its field, a signed one, and maxima that rise and that stay.
_TRIAL_BATCHES = (
    {"bucket_0": 1, "failures": 60_000, "heap_bytes": 5, "longest_us": 900, "peak_bytes": 7},
    {"bucket_0": 2, "failures": 60_000, "heap_bytes": -9, "longest_us": 400, "peak_bytes": 8},
    {"failures": 60_000},
)
_TRIAL_RESULT = {
    "bucket_0": 3,
    "failures": 180_000,
    "heap_bytes": -4,
    "longest_us": 900,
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
                calls = writer.seal([Row(JOBS, ("doctor", "doctor"), minute, values)], [])
                writer.send(calls, [], is_urgent=True)
                writer.catch_up()
            rows = scratch.read(JOBS, MINUTES, minute, minute)
            stored = {name: int(rows.column(name).sum()) for name in _TRIAL_RESULT}
        finally:
            deletions = [("DEL", key) for key in scratch.key_names([JOBS])]
            writer.connection.pipelined(deletions)
    return [name for name, value in _TRIAL_RESULT.items() if stored[name] != value]


def footprint(store: Store) -> Footprint:
    """Measure every key that the indexes know."""
    keys = store.key_names(_TABLES, _STREAMS)
    with Connection(store.settings).explaining_errors():
        try:
            sizes = _ask_of_each(store.client, keys, ("MEMORY", "USAGE"), ("SAMPLES", 0))
        except redis.ResponseError:
            return Footprint(sum(_ask_of_each(store.client, keys, ("EXISTS",), ())), None)
    held = [size for size in sizes if size]
    return Footprint(len(held), sum(held))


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
        for first in range(0, len(held), _KEYS_PER_ROUND_TRIP):
            pipeline = server.pipeline(transaction=False)
            for key in held[first : first + _KEYS_PER_ROUND_TRIP]:
                pipeline.execute_command(*command, key, *options)
            replies += pipeline.execute()
    return replies
