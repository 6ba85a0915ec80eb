"""Descriptions of damaged keys."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from histostore.names import printable

_NAMES_SHOWN = 3
_CAUSES = {
    "gone": "a key was evicted, deleted or overwritten",
    "type": "a key held a value of the wrong type",
    "size": "a key was truncated or overwritten",
    "newer": "a key has a newer format than this version of histostore knows; upgrade it",
    "index": "an index was evicted or deleted, which hides each series until it next runs",
    "totals": "a running total was evicted or damaged, and starts again from zero",
    "refused": "Redis refused a command in the middle of a batch; check the user's permissions",
    "waiting": "no worker has folded the latest batches, and this reader could not write",
    "aside": "a batch could not be read, and was set aside",
    "names": "a list of latest events has as many names as max_series allows",
    "lost": "Redis lost confirmed data to eviction, a restart, a failover or being cleared",
}
_CLOCK = "The clock of {} is over two minutes {}, so its runs may count at the wrong time."
_FULL = (
    "The store holds as many series as max_series allows, so new ones count under (other). "
    "Keep ids out of job and queue names{}. To tell customers apart, give runs a tenant."
)
_QUEUES_FULL = (
    "The store holds as many queues as max_series allows, so new ones are not shown. "
    "Keep ids out of queue names."
)
_ID = re.compile(r"[0-9a-fA-F]{8}[0-9a-fA-F-]*|\d+")


class Damage(NamedTuple):
    reason: str
    table_code: str
    index_entry: str = ""

    @classmethod
    def parse(cls, entry: bytes) -> "Damage":
        reason, _, rest = entry.decode(errors="replace").partition(" ")
        table_code, _, index_entry = rest.partition(" ")
        return cls(reason, table_code, index_entry)


@lru_cache(maxsize=32_768)
def names_in(index_entry: str) -> tuple[str, ...] | None:
    """Return the names that an index entry spells, or None if it is not one of ours."""
    try:
        names = json.loads(index_entry)
    except ValueError:
        return None
    is_ours = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names) if is_ours else None


def commonest_pattern(series: Iterable[tuple[str, ...]]) -> str:
    """Return, as an index entry, the name that most series share once ids are masked."""
    names = {name for each in series for name in each}
    patterns = Counter(_ID.sub("*", name) for name in names).most_common(1)
    return json.dumps([pattern for pattern, count in patterns if count > 1])


def describe(damages: Iterable[Damage]) -> list[str]:
    """Return one sentence for each cause."""
    names_by_reason: dict[str, set[str]] = defaultdict(set)
    for damage in damages:
        names_by_reason[damage.reason].update((names_in(damage.index_entry) or ())[:1])
    sentences = []
    for reason, names in sorted(names_by_reason.items()):
        whose = ", ".join(printable(name) for name in sorted(names)[:_NAMES_SHOWN])
        if len(names) > _NAMES_SHOWN:
            whose += f" and {len(names) - _NAMES_SHOWN:,} more"
        if reason in ("ahead", "behind"):
            sentences.append(_CLOCK.format(whose, "fast" if reason == "ahead" else "slow"))
        elif reason == "queues":
            sentences.append(_QUEUES_FULL)
        elif reason == "full":
            sentences.append(_FULL.format(whose and f"; most are like {whose}"))
        else:
            cause = _CAUSES.get(reason, "a key was damaged")
            sentences.append(f"Some figures{whose and ' of '}{whose} are missing: {cause}.")
    return sentences
