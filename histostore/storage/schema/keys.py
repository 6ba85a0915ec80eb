"""Key names."""

import base64
import hashlib
import json
import re
from functools import lru_cache
from typing import NamedTuple

from histostore.storage.schema.tables import Attachment, Stream, Table, Tier

# One hash tag in each sixteenth of Redis Cluster's slots, so that any even split shares them out.
SHARDS = (
    "ma", "qp", "dj", "wz", "lg", "pv", "uh", "iy", "ly", "ph", "uv", "yc", "rz", "qn", "dt", "ha",
)  # fmt: skip
EVENT_BLOCK_SECONDS = 3600
# Released workers write to inbox 1, and drop a batch that has a table which they do not know.
RELEASED_INBOX, INBOX = 1, 2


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


def shard_of(stream: Stream, name: str = "") -> str:
    return series_id((name if stream.latest else stream.code,)).shard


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

    def saved_totals(self, table: Table, shard: str) -> str:
        return f"{self._prefixes[shard]}saved:{table.code}"

    def by_step(self, attachment: Attachment, tier: Tier, series: SeriesId, number: int) -> str:
        return f"{self._prefixes[series.shard]}{attachment.key}{tier.code}:{series.digest}:{number}"

    def by_series(self, attachment: Attachment, series: SeriesId) -> str:
        return f"{self._prefixes[series.shard]}{attachment.key}:{series.digest}"

    def last_runs(self, key: str, shard: str) -> str:
        return f"{self._prefixes[shard]}{key}"

    def kinds(self, table: Table, parent: SeriesId) -> str:
        """The series that a table with `most_per_parent` has under one parent."""
        # Released workers share that of the errors.
        name = "kinds" if table.code == "je" else f"kinds:{table.code}"
        return f"{self._prefixes[parent.shard]}{name}:{parent.digest}"

    def index(self, table: Table, shard: str) -> str:
        return f"{self._prefixes[shard]}index:{table.code}"

    def events(self, stream: Stream, hour: int) -> str:
        return f"{self._prefixes[shard_of(stream)]}notes:{stream.code}:{hour}"

    def latest_events(self, stream: Stream, name: SeriesId) -> str:
        return f"{self._prefixes[name.shard]}latest:{stream.code}:{name.digest}"

    def event_names(self, stream: Stream, shard: str) -> str:
        return f"{self._prefixes[shard]}names:{stream.code}"

    def live(self, name: str) -> str:
        return f"{self._prefixes[SHARDS[1]]}live:{name}"

    def check(self, name: str) -> str:
        return f"{self._prefixes[SHARDS[0]]}check:{name}"

    def schedules(self, name: str) -> str:
        return f"{self._prefixes[SHARDS[2]]}schedules:{name}"

    def state(self, shard: str) -> str:
        return f"{self._prefixes[shard]}state"

    def damage(self, shard: str) -> str:
        return f"{self._prefixes[shard]}damage"

    def trial(self, shard: str) -> str:
        """A key for trying commands on, which never outlasts a script."""
        return f"{self._prefixes[shard]}trial"

    def verdict(self, kind: str, at: float, label: str) -> str:
        return f"{self.deploys}:{kind}:{identify(f'{at:.3f} {label}').digest}"

    def inbox(self, number: int = INBOX) -> tuple[str, str, str, str, str]:
        """Its state, its batches, its guards, where its damage is noted, and what it set aside."""
        inbox = f"{self._prefixes[SHARDS[1]]}inbox:{number}"
        return f"{inbox}:state", inbox, f"{inbox}:guards", self.damage(SHARDS[1]), f"{inbox}:aside"

    @property
    def deploys(self) -> str:
        return f"{self._prefixes[SHARDS[0]]}deploys"

    def release(self, label: str) -> str:
        return f"{self._prefixes[SHARDS[0]]}release:{identify(label).digest}"
