"""The Lua scripts, read from the package on first use."""

import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent / "write"


@cache
def _script(name: str) -> tuple[str, bytes]:
    source = (_FOLDER / f"{name}.lua").read_bytes()
    return hashlib.sha1(source, usedforsecurity=False).hexdigest(), source


def run(name: str, keys: Sequence[str], *arguments: object) -> tuple[Any, ...]:
    """Return a command for ``Connection``, which sends the source if the server lacks it."""
    return "EVALSHA", _script(name)[0], len(keys), *keys, *arguments


def source_of(sha1: str) -> bytes:
    """A script of another release, in a file that its process left on the host, does nothing."""
    scripts = dict(_script(path.stem) for path in _FOLDER.glob("*.lua"))
    return scripts.get(sha1, b"return")
