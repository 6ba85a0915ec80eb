"""The writes of workers' statuses and queues' readings."""

import json
import math
import time
from collections.abc import Sequence
from typing import Any

from histostore.settings import Settings
from histostore.storage import scripts
from histostore.storage.connection import Command, Dated
from histostore.storage.schema.keys import SHARDS, Keys, identify
from histostore.storage.schema.live import (
    SILENT_LISTED_SECONDS,
    BrokerFailure,
    Waiting,
    WorkerStatus,
)

FINDING_INTERVALS = 3
_MISSING_BEATS = 3
_MISSING_SECONDS = 300
_LATENESS_SECONDS = 0.5
_DAY_SECONDS = 86_400
_TREND_SECONDS = 300
_TREND_LENGTH = 100
# No setting, since every worker prunes the index that they share.
_STATUS_SECONDS = 15 * _DAY_SECONDS


class LiveCommands:
    """Builds the writes. Each is safe to repeat, so it needs no guard."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._key = Keys(settings.namespace).live
        self._damage = Keys(settings.namespace).damage(SHARDS[1])

    def status(
        self, status: WorkerStatus, stacks: dict[str, Any], cut_off_seconds: float, *, is_new: bool
    ) -> Dated:
        """``cut_off_seconds`` is how long the worker has been unable to write, or 0."""
        silence_seconds = _MISSING_BEATS * self._settings.flush_interval + _LATENESS_SECONDS
        listed = math.ceil(silence_seconds) + SILENT_LISTED_SECONDS
        index, document = self._key("workers"), _dumps([*vars(status).values()][:-5])
        commands: list[Command] = []
        if is_new or cut_off_seconds:
            seconds = _STATUS_SECONDS, math.ceil(cut_off_seconds)
            commands.append(self._run(("workers", "outage"), "join", status.id, *seconds))
        if stacks:
            commands.append(("SET", self._key(f"stacks:{status.id}"), _dumps(stacks), "EX", listed))
        key = self._key(f"worker:{status.id}")
        return lambda now: [
            ("SET", key, f"{now:.6f} {document}", "EX", _STATUS_SECONDS),
            *commands,
            ("ZADD", index, math.ceil(now + silence_seconds), status.id),
            ("EXPIRE", index, _STATUS_SECONDS),
        ]

    def leave(self, worker_id: str) -> list[Command]:
        return [
            ("DEL", self._key(f"worker:{worker_id}")),
            ("DEL", self._key(f"stacks:{worker_id}")),
            ("ZREM", self._key("workers"), worker_id),
        ]

    def explain(self, worker_id: str, last_runs: Sequence[Sequence[Any]] | None = None) -> Command:
        """`last_runs` are the class, queue and id of the jobs that a journal shows to have died."""
        line = "" if last_runs is None else f"\n{_dumps(last_runs)}"
        return self._run(("workers", f"worker:{worker_id}"), "explain", worker_id, line)

    def reading(self, queue: str, waiting: Waiting) -> Command:
        digest, interval = identify(queue).digest, math.ceil(self._settings.sample_interval)
        # A backlog that nobody measures any more stays in sight, with its age.
        keep_seconds = 2 * interval + (_DAY_SECONDS if waiting.depth else SILENT_LISTED_SECONDS)
        keys = [*map(self._key, ("queues", f"queue:{digest}", f"depths:{digest}")), self._damage]
        trend = waiting.depth, max(_TREND_SECONDS, 4 * interval), _TREND_LENGTH
        document = _dumps([queue, *waiting])
        arguments = digest, document, keep_seconds, 2 * _DAY_SECONDS, *trend
        return scripts.run("live", keys, "queue", *arguments, self._settings.max_series)

    def unreachable(self, queues: Sequence[str], failure: BrokerFailure) -> list[Command]:
        key = self._key("unreachable")
        commands = [("HSET", key, queue, _dumps(failure)) for queue in queues]
        return [*commands, ("EXPIRE", key, _DAY_SECONDS)]

    def claim_measuring(self, queue: str) -> Command:
        """The reply is true for one of all those who ask within a ``sample_interval``."""
        lease_ms = max(round(self._settings.sample_interval * 950), 1)
        return "SET", self._key(f"measuring:{identify(queue).digest}"), 1, "NX", "PX", lease_ms

    def claim_finding(self, broker: str, *, is_held: bool) -> Command:
        """The reply is true for the one who is to look for a broker's queues. It renews that."""
        lease_ms = round(self._settings.sample_interval * FINDING_INTERVALS * 1000)
        key = self._key(f"finding:{identify(broker).digest}")
        return "SET", key, 1, "PX", lease_ms, *(() if is_held else ("NX",))

    def place(self, place: str, queues: Sequence[str], until: float) -> list[Command]:
        """Say that these queues are measured in this kind of broker, under this prefix."""
        key = self._key("places")
        return [("HSET", key, place, _dumps([until, queues])), ("EXPIRE", key, _DAY_SECONDS)]

    def note_missing(self, queue: str) -> Command:
        return "SET", self._key(f"missing:{identify(queue).digest}"), 1, "EX", _MISSING_SECONDS

    def ask_if_missing(self, queue: str) -> Command:
        return "EXISTS", self._key(f"missing:{identify(queue).digest}")

    def ask_if_larger(self, workers: int) -> Command:
        """The reply is true if more than this many workers are alive."""
        return "ZRANGEBYSCORE", self._key("workers"), int(time.time()), "+inf", "LIMIT", workers, 1

    def _run(self, names: Sequence[str], *arguments: object) -> Command:
        return scripts.run("live", [*map(self._key, names)], *arguments)


def _dumps(document: object) -> str:
    return json.dumps(document, separators=(",", ":"))
