"""Descriptions of damaged keys."""

import json
from collections import defaultdict
from collections.abc import Iterable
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
}


class Damage(NamedTuple):
    reason: str
    table_code: str
    index_entry: str = ""

    @classmethod
    def parse(cls, entry: bytes) -> "Damage":
        reason, _, rest = entry.decode(errors="replace").partition(" ")
        table_code, _, index_entry = rest.partition(" ")
        return cls(reason, table_code, index_entry)


def names_in(index_entry: str) -> tuple[str, ...] | None:
    """Return the names that an index entry spells, or None if it is not one of ours."""
    try:
        names = json.loads(index_entry)
    except ValueError:
        return None
    is_ours = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names) if is_ours else None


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
        cause = _CAUSES.get(reason, "a key was damaged")
        sentences.append(f"Some figures{whose and ' of '}{whose} are missing: {cause}.")
    return sentences
