"""What checks keep: incidents, mutes, small JSON documents, and the locks that guard them."""

import contextlib
import json
import math
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from histostore.errors import StoreError
from histostore.storage import scripts
from histostore.storage.connection import Connection
from histostore.storage.replies import fields_in, scored
from histostore.storage.schema.keys import Keys

KEPT_SECONDS = 90 * 86_400
MAX_INCIDENTS = 10_000
# Its holder renews it every second, so this is how long a killed one holds up the others.
_LOCK_SECONDS = 5


class StoredMute(NamedTuple):
    pattern: str
    until: float
    reason: str | None


class CheckStore:
    """Every method raises StoreError when Redis cannot be used. A damaged entry is left out."""

    def __init__(self, connection: Connection, namespace: str) -> None:
        self._fetch, self._key = connection.fetch, Keys(namespace).check

    def load(self, name: str) -> dict[str, Any]:
        return _document(*self._fetch([("GET", self._key(name))])) or {}

    def save(
        self, name: str, document: object, seconds: int = KEPT_SECONDS, *, if_new: bool = False
    ) -> bool:
        """Say whether it was stored."""
        options = "EX", seconds, *["NX"] * if_new
        return bool(*self._fetch([("SET", self._key(name), json.dumps(document), *options)]))

    @contextlib.contextmanager
    def lock(self, name: str) -> Iterator[str | None]:
        """Yield a token while this process has the name to itself, or None if another has it."""
        token, is_over = os.urandom(9).hex(), threading.Event()

        def ask(action: str) -> bool:
            keys = [self._key(f"{name}:lock")]
            return self._fetch([scripts.run("check", keys, action, token, _LOCK_SECONDS)]) == [1]

        def renew() -> None:
            with contextlib.suppress(StoreError):
                while not is_over.wait(1) and ask("hold"):
                    pass

        if not ask("hold"):
            yield None
            return
        renewer = threading.Thread(target=renew, name="histostore-lock", daemon=True)
        renewer.start()
        try:
            yield token
        finally:
            is_over.set()
            renewer.join()
            with contextlib.suppress(StoreError):
                ask("release")

    def save_check(
        self,
        token: str,
        state: object,
        incidents: Iterable[tuple[str, float | None, object]],
        unchecked: tuple[float, float] | None,
        now: float,
    ) -> bool:
        """Store it all or nothing. `incidents` has each one's id, end and document."""
        keys = map(self._key, ("state:lock", "state", "incidents", "incidents:index", "unchecked"))
        limits = KEPT_SECONDS, now - KEPT_SECONDS, MAX_INCIDENTS
        entries = (
            part
            for name, ended_at, document in incidents
            for part in (name, ended_at or "+inf", json.dumps(document))
        )
        arguments = "save", token, json.dumps(state), *limits, *(unchecked or ("", "")), *entries
        return self._fetch([scripts.run("check", list(keys), *arguments)]) == [1]

    def incident_ids(self, ended_from: float) -> list[str]:
        """Those that last come first, and then those that ended last."""
        return [name for name, _ in reversed(self._ended("incidents:index", ended_from))]

    def incidents(self, ids: list[str]) -> list[dict[str, Any]]:
        [reply] = self._fetch([("HMGET", self._key("incidents"), *ids)]) if ids else [[]]
        return list(filter(None, map(_document, reply))) if isinstance(reply, list) else []

    def unchecked(self, ended_from: float) -> list[tuple[float, float]]:
        return [(float(start), end) for start, end in self._ended("unchecked", ended_from)]

    def _ended(self, name: str, since: float) -> list[tuple[str, float]]:
        return scored(
            *self._fetch([("ZRANGEBYSCORE", self._key(name), since, "+inf", "WITHSCORES")])
        )

    def mutes(self, now: float) -> list[StoredMute]:
        """Those that have not ended, the soonest to end first."""
        lasting = (each for each in self._all_mutes() if each.until > now)
        return sorted(lasting, key=lambda each: each.until)

    def save_mute(self, mute: StoredMute, now: float) -> None:
        key, others = self._key("mutes"), self._all_mutes()
        last_end = max(each.until for each in (mute, *others))
        removals = [("HDEL", key, each.pattern) for each in others if each.until <= now]
        addition = "HSET", key, mute.pattern, json.dumps(mute._asdict())
        self._fetch([*removals, addition, ("EXPIRE", key, math.ceil(last_end - now))])

    def remove_mute(self, pattern: str) -> None:
        self._fetch([("HDEL", self._key("mutes"), pattern)])

    def _all_mutes(self) -> list[StoredMute]:
        [reply] = self._fetch([("HGETALL", self._key("mutes"))])
        documents = map(_document, fields_in(reply).values())
        return [StoredMute(**each) for each in documents if each and (*each,) == StoredMute._fields]


def _document(stored: Any) -> dict[str, Any] | None:
    with contextlib.suppress(TypeError, ValueError):
        return dict(json.loads(stored))
    return None
