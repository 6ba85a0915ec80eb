"""A finished run as bytes: a head, and details unless it is a success with nothing more to say."""

import struct
from collections.abc import Iterator
from marshal import dumps, loads
from mmap import mmap
from typing import Any
from zlib import adler32

# The name's number; the details' length in heads, whether there are any, and their checksum; the
# start by the monotonic clock, or 0; the seconds; the end in epoch seconds.
HEAD = struct.Struct("=HH?xHddd")
HEAD_BYTES = HEAD.size
_HAS_DETAILS_AT = 4
_MARSHAL_VERSION = 2

# Outcome, wait, CPU seconds, peak bytes, heap growth, job id, failure, whether the run is a step of
# another, tenant, and the error that a success logged. An outcome of None is no run, and only
# carries growth or, in one more field, a tally of places. New fields go last.
Details = tuple[Any, ...]

_pack_all, _unpack_end = HEAD.pack, struct.Struct("=HH12xdd").unpack_from
# For a record with no details, and for one that has no start either.
pack_head = struct.Struct("=H6xddd").pack
pack_end = struct.Struct("=H14xdd").pack


def details_of(
    outcome: str, wait: float | None, job_id: str | None, failure: object, tenant: str | None
) -> Details:
    """For a run that another process had, and whose cost is unknown."""
    return outcome, wait, None, None, None, job_id, failure, False, tenant, None


def pack(number: int, started: float, seconds: float, at: float, details: Details) -> bytes:
    data = dumps(details, _MARSHAL_VERSION)
    length = len(data) // HEAD_BYTES + 1
    data = data.ljust(length * HEAD_BYTES, b"\0")
    return _pack_all(number, length, True, adler32(data) >> 16, started, seconds, at or 1e-3) + data


def unpack(chunk: bytes) -> tuple[bytes, list[tuple[int, float, float, Details]]]:
    """Return the heads with no details, and each other's number, seconds, end and details."""
    flags, plain, detailed, position, end = chunk[_HAS_DETAILS_AT::HEAD_BYTES], [], [], 0, 0
    while (found := flags.find(1, position)) >= 0:
        start = found * HEAD_BYTES
        if start > end:
            plain.append(chunk[end:start])
        number, length, seconds, at = _unpack_end(chunk, start)
        position = found + 1 + length
        end = position * HEAD_BYTES
        detailed.append((number, seconds, at, loads(chunk[start + HEAD_BYTES : end])))
    return b"".join([*plain, chunk[end:]]), detailed


def whole_records(ring: bytes | mmap, offset: int = 0) -> Iterator[int]:
    """Yield where each record ends, up to the first that a kill tore or that was never written."""
    while offset < len(ring):
        number, length, _, checksum, _, _, at = HEAD.unpack_from(ring, offset)
        start = offset + HEAD_BYTES
        offset = start + length * HEAD_BYTES
        if not number or not at or adler32(ring[start:offset]) >> 16 != checksum:
            return
        yield offset


def number_of_run_at(ring: mmap, first: int, clock: float, now: float) -> int | None:
    """Look among the last few records for a run that was in progress at this instant."""
    end = ring.tell()
    for offset in range(end - HEAD_BYTES, max(end - 64 * HEAD_BYTES, first) - 1, -HEAD_BYTES):
        # Details are read as heads too, and do not give such times.
        number, *_, started, seconds, _ = HEAD.unpack_from(ring, offset)
        if 0 < started <= clock <= started + seconds <= now:
            return int(number)
    return None


def count(chunk: bytes) -> int:
    return sum(1 for _ in whole_records(chunk))
