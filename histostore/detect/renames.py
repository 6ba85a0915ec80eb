"""Classes that stopped because they go on under another name."""

import re
from collections import defaultdict
from collections.abc import Iterable

_SEPARATOR = re.compile(r"[.:/]")


def renames(stopped: Iterable[str], new: Iterable[str]) -> dict[str, str]:
    """Pair stopped classes with new ones that differ only in their modules, the most alike first.

    A new class excuses only one, since many modules have a function of the same name.
    """
    by_function = defaultdict(list)
    for name in new:
        *module, function = _SEPARATOR.split(name)
        by_function[function].append((name, {*module}))
    candidates = []
    for old in stopped:
        *module, function = _SEPARATOR.split(old)
        candidates += [(len(of ^ {*module}), old, name) for name, of in by_function[function]]
    pairs, taken = dict[str, str](), set()
    for _, old, name in sorted(candidates):
        if old != name and old not in pairs and name not in taken:
            pairs[old] = name
            taken.add(name)
    return dict(sorted(pairs.items()))


def describe_renames(pairs: dict[str, str]) -> str:
    listed = [f"{old} is now {new}" for old, new in pairs.items()]
    return "; ".join(listed[:5]) + (f"; and {len(listed) - 5:,} more" if listed[5:] else "")
