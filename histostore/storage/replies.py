"""Redis's replies, read so that a damaged key raises nothing."""

import json
from typing import Any

from histostore.storage.schema.tables import STEPS_PER_BLOCK

# Stands for the reply to a command whose key holds another type.
WRONG_TYPE = object()


def load_json(stored: bytes | str) -> Any:
    """For readers, since workers have no orjson. It is faster, but refuses lone surrogates."""
    import orjson

    try:
        return orjson.loads(stored)
    except orjson.JSONDecodeError:
        return json.loads(stored)


def pairs(reply: Any) -> list[Any]:
    """Read a WITHSCORES reply, which is flat in RESP2 and paired in RESP3."""
    if reply is WRONG_TYPE or not reply:
        return []
    return list(zip(reply[::2], reply[1::2], strict=True)) if isinstance(reply[0], bytes) else reply


def scored(reply: Any) -> list[tuple[str, float]]:
    return [(member.decode(errors="replace"), float(score)) for member, score in pairs(reply)]


def fields_in(reply: Any) -> dict[bytes, bytes]:
    return reply if isinstance(reply, dict) else {}


def numbers_in(reply: Any) -> dict[str, int]:
    """Read a hash of integers, leaving out whatever else it holds."""
    return {
        name.decode(errors="replace"): int(value)
        for name, value in fields_in(reply).items()
        if value.removeprefix(b"-").isdigit()
    }


def parse_spill(reply: Any) -> dict[tuple[int, int], int]:
    amounts = {}
    for name, amount in numbers_in(reply).items():
        step, _, position = name.partition(":")
        if step.isdecimal() and position.isdecimal() and int(step) < STEPS_PER_BLOCK:
            amounts[int(step), int(position)] = amount
    return amounts
