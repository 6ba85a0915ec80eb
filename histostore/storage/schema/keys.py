"""Key names."""

import base64
import hashlib
import json
import re
from functools import cached_property, lru_cache
from typing import NamedTuple

from histostore.storage.schema.tables import Stream, Table, Tier

# One hash tag in each sixteenth of Redis Cluster's slots, so that any even split shares them out.
SHARDS = (
    "ma", "qp", "dj", "wz", "lg", "pv", "uh", "iy", "ly", "ph", "uv", "yc", "rz", "qn", "dt", "ha",
)  # fmt: skip
EVENT_BLOCK_SECONDS = 3600


class SeriesId(NamedTuple):
    """A series as Redis knows it. Users' text is in the index only, never in a key."""

    shard: str
    digest: str
    index_entry: str


@lru_cache(maxsize=8192)
def series_id(names: tuple[str, ...]) -> SeriesId:
    return identify(json.dumps(names, ensure_ascii=False, separators=(",", ":")))


def identify(index_entry: str) -> SeriesId:
    digest = hashlib.blake2b(index_entry.encode(), digest_size=9).digest()
    shard = SHARDS[digest[0] % len(SHARDS)]
    return SeriesId(shard, base64.urlsafe_b64encode(digest).decode(), index_entry)


def shard_of(stream: Stream) -> str:
    return series_id((stream.code,)).shard


class Keys:
    """The keys of one namespace."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._prefixes = {shard: f"{namespace}:{{{shard}}}:" for shard in SHARDS}

    @property
    def pattern(self) -> str:
        """Match this namespace and no other: a namespace never holds a brace."""
        return re.sub(r"[*?\[\]\\]", r"\\\g<0>", self._namespace) + ":{*"

    def block(self, table: Table, tier: Tier, series: SeriesId, number: int) -> str:
        return f"{self._prefixes[series.shard]}{table.code}{tier.code}:{series.digest}:{number}"

    @staticmethod
    def spill(block_key: str) -> str:
        return f"{block_key}:spill"

    def totals(self, table: Table, series: SeriesId) -> str:
        return f"{self._prefixes[series.shard]}{table.code}:{series.digest}"

    def slowest(self, tier: Tier, series: SeriesId, number: int) -> str:
        return f"{self._prefixes[series.shard]}s{tier.code}:{series.digest}:{number}"

    def example(self, series: SeriesId) -> str:
        return f"{self._prefixes[series.shard]}example:{series.digest}"

    def error_kinds(self, job: SeriesId) -> str:
        return f"{self._prefixes[job.shard]}kinds:{job.digest}"

    def last_runs(self, attachment: str, shard: str) -> str:
        return f"{self._prefixes[shard]}{attachment}"

    def index(self, table: Table, shard: str) -> str:
        return f"{self._prefixes[shard]}index:{table.code}"

    def events(self, stream: Stream, hour: int) -> str:
        return f"{self._prefixes[shard_of(stream)]}notes:{stream.code}:{hour}"

    def live(self, name: str) -> str:
        return f"{self._prefixes[SHARDS[1]]}live:{name}"

    def state(self, shard: str) -> str:
        return f"{self._prefixes[shard]}state"

    def damage(self, shard: str) -> str:
        return f"{self._prefixes[shard]}damage"

    def trial(self, shard: str) -> str:
        """A key for trying commands on, which never outlasts a script."""
        return f"{self._prefixes[shard]}trial"

    @cached_property
    def inbox(self) -> tuple[str, str, str, str]:
        """Its state, its batches, its guards, and where its damage is noted."""
        inbox = f"{self._prefixes[SHARDS[1]]}inbox:1"
        return f"{inbox}:state", inbox, f"{inbox}:guards", self.damage(SHARDS[1])

    @property
    def deploys(self) -> str:
        return f"{self._prefixes[SHARDS[0]]}deploys"

    def release(self, label: str) -> str:
        return f"{self._prefixes[SHARDS[0]]}release:{identify(label).digest}"
