"""The Lua scripts, read from the package on first use."""

import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Script(NamedTuple):
    source: bytes
    sha1: str


@cache
def script(name: str) -> Script:
    source = Path(__file__).with_name(f"{name}.lua").read_bytes()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest())
