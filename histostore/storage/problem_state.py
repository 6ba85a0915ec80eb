"""The little that checks remember between them: small JSON documents, and a lock for each."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from histostore.storage.connection import Connection
from histostore.storage.schema.job_tables import LAST_RUN_SECONDS
from histostore.storage.schema.keys import SHARDS, identify

# Longer than a delivery can take, with its timeouts and its second try.
_LOCK_SECONDS = 60


class SharedDocument:
    """Every method raises StoreError when Redis cannot be used."""

    def __init__(self, connection: Connection, namespace: str, name: str) -> None:
        self._fetch = connection.fetch
        # The name may be a URL with a secret in it.
        self._key = f"{namespace}:{{{SHARDS[0]}}}:check:{identify(name).digest}"

    def load(self) -> dict[str, Any]:
        """Return the document, which is empty if it is absent or damaged."""
        [value] = self._fetch([("GET", self._key)])
        with contextlib.suppress(TypeError, ValueError):
            return dict(json.loads(value))
        return {}

    def save(self, document: dict[str, Any]) -> None:
        self._fetch([("SET", self._key, json.dumps(document), "EX", LAST_RUN_SECONDS)])

    @contextlib.contextmanager
    def lock(self) -> Iterator[bool]:
        """Yield whether this process now has the document to itself."""
        key, token = f"{self._key}:lock", os.urandom(9).hex().encode()
        [is_ours] = self._fetch([("SET", key, token, "NX", "EX", _LOCK_SECONDS)])
        try:
            yield bool(is_ours)
        finally:
            if is_ours and self._fetch([("GET", key)]) == [token]:
                self._fetch([("DEL", key)])
