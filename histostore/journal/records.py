"""A finished run as bytes: a head, and details unless it is a success with nothing more to say."""

import struct
from collections.abc import Iterator
from marshal import dumps, loads
from mmap import mmap
from typing import Any
from zlib import adler32

from histostore.journal.checks import OUTCOMES
from histostore.storage.schema.tallies import Tally

# The name's number; the details' length in heads, whether there are any, the outcome's position in
# _OUTCOMES, and the details' checksum; the start by the monotonic clock, or 0; the seconds; the end
# in epoch seconds.
HEAD = struct.Struct("=HH?BHddd")
HEAD_BYTES = HEAD.size
_HAS_DETAILS_AT, _OUTCOME_AT = 4, 5
_MARSHAL_VERSION = 2
# A record with no outcome is no run. It only carries heap growth or sampled places.
_OUTCOMES = (*OUTCOMES, None)
_POSITIONS = {outcome: position for position, outcome in enumerate(_OUTCOMES)}

# In the order of the arguments of `details_of`. It is a plain tuple, which marshal can write.
Details = tuple[Any, ...]
# The name's number, the outcome, the seconds, the end and the details.
Detailed = tuple[int, Any, float, float, Details]

_pack_all, _unpack_end = HEAD.pack, struct.Struct("=HHxB10xdd").unpack_from
# For a record with no details, and for one that has no start either.
pack_head = struct.Struct("=H6xddd").pack
pack_end = struct.Struct("=H14xdd").pack


def details_of(
    wait: float | None = None,
    job_id: str | None = None,
    tenant: str | None = None,
    error: object = None,  # a Failure: the run's own or, of a success, the one that it logged
    cpu: float | None = None,
    peak: float | None = None,
    is_step: bool = False,
    growth: float | None = None,
    places: Tally | None = None,
) -> Details:
    return wait, job_id, tenant, error, cpu, peak, is_step, growth, places


def pack(
    number: int, outcome: str | None, started: float, seconds: float, at: float, details: Details
) -> bytes:
    data = dumps(details, _MARSHAL_VERSION)
    length = len(data) // HEAD_BYTES + 1
    data = data.ljust(length * HEAD_BYTES, b"\0")
    position, checksum = _POSITIONS[outcome], adler32(data) >> 16
    return _pack_all(number, length, True, position, checksum, started, seconds, at or 1e-3) + data


def unpack(chunk: bytes) -> tuple[bytes, list[Detailed]]:
    """Return the heads with no details, and the other records."""
    # The last flag ends the search.
    flags, plain, detailed = chunk[_HAS_DETAILS_AT::HEAD_BYTES] + b"\1", [], []
    position, start, size = 0, 0, len(chunk)
    while start < size:
        if flags[position]:
            number, length, outcome, seconds, at = _unpack_end(chunk, start)
            position += 1 + length
            details = loads(chunk[start + HEAD_BYTES : position * HEAD_BYTES])
            detailed.append((number, _OUTCOMES[outcome], seconds, at, details))
        else:
            position = flags.index(1, position)
            plain.append(chunk[start : position * HEAD_BYTES])
        start = position * HEAD_BYTES
    return b"".join(plain), detailed


def whole_records(ring: bytes | mmap, offset: int = 0) -> Iterator[int]:
    """Yield where each record ends, up to the first that a kill tore or that was never written."""
    while offset < len(ring):
        number, length, *_, checksum, _, _, at = HEAD.unpack_from(ring, offset)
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
    """Count the runs."""
    starts = [0, *whole_records(chunk)][:-1]
    return sum(chunk[start + _OUTCOME_AT] != _POSITIONS[None] for start in starts)
