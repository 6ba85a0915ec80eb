"""Classes that stopped because they go on under another name."""

import re
from collections.abc import Iterable


def renames(stopped: Iterable[str], new: Iterable[str]) -> dict[str, str]:
    """Pair each stopped class with a new one that differs only in its module."""
    by_function = {_function(name): name for name in new}
    pairs = ((name, by_function.get(_function(name), name)) for name in sorted(stopped))
    return {old: renamed for old, renamed in pairs if old != renamed}


def _function(job_class: str) -> str:
    return re.split(r"[.:/]", job_class)[-1]


def describe_renames(pairs: dict[str, str]) -> str:
    listed = [f"{old} is now {new}" for old, new in pairs.items()]
    return "; ".join(listed[:5]) + (f"; and {len(listed) - 5:,} more" if listed[5:] else "")
