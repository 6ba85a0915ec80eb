"""A finished run as bytes: a head, and details unless it is a success with nothing more to say."""

import struct
from collections.abc import Iterator
from marshal import dumps
from mmap import mmap
from typing import Any
from zlib import crc32

# The key; the start by the monotonic clock, or 0; the seconds; the end in epoch seconds.
HEAD = struct.Struct("=Qddd")
# The key has 32 bits of the details' checksum, 16 of their length in heads, and the name's number.
NUMBER_MASK = LENGTH_MASK = 0xFFFF
_MARSHAL_VERSION = 2
_PADDING = [bytes(length) for length in range(HEAD.size)]

# Outcome, wait, CPU seconds, peak bytes, heap growth, job id, failure, whether the run is a step of
# another, tenant, and the error that a success logged. An outcome of None is no run, and only
# carries growth or, in one more field, a tally of places. New fields go last.
Details = tuple[Any, ...]

pack_head = HEAD.pack


def pack(number: int, started: float, seconds: float, at: float, details: Details) -> bytes:
    data = dumps(details, _MARSHAL_VERSION)
    data += _PADDING[-len(data) % 32]
    key = crc32(data) << 32 | len(data) // 32 << 16 | number
    return pack_head(key, started, seconds, at or 0.001) + data


def whole_records(ring: bytes | mmap, offset: int = 0) -> Iterator[int]:
    """Yield where each record ends, up to the first that a kill tore or that was never written."""
    while offset < len(ring):
        key, _, _, at = HEAD.unpack_from(ring, offset)
        start = offset + HEAD.size
        offset = start + (key >> 16 & LENGTH_MASK) * HEAD.size
        if not key or not at or crc32(ring[start:offset]) != key >> 32:
            return
        yield offset


def number_of_run_at(ring: mmap, first: int, clock: float, now: float) -> int | None:
    """Look among the last few records for a run that was in progress at this instant."""
    end = ring.tell()
    for offset in range(end - HEAD.size, max(end - 64 * HEAD.size, first) - 1, -HEAD.size):
        # Details are read as heads too, and do not give such times.
        key, started, seconds, _ = HEAD.unpack_from(ring, offset)
        if 0 < started <= clock <= started + seconds <= now:
            return int(key & NUMBER_MASK)
    return None


def count(chunk: bytes) -> int:
    return sum(1 for _ in whole_records(chunk))
