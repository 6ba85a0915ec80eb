"""What is stored beside the job rows: finer buckets, errors, skips, waits and single runs."""

import hashlib
import json
import re
import uuid
import zlib
from typing import NamedTuple

from histostore.buckets import FAST_BUCKETS, FINE_BUCKET_COUNT, SLOW_BUCKETS
from histostore.storage.schema.tables import JOBS, RUN_TIERS, Attachment, Field, Stream, Table

MAX_ERROR_KINDS = 20
LAST_RUN_SECONDS = 35 * 86_400
# An attachment begins with a number of this size, by which the greatest is kept. It travels as
# hexadecimal text, which JSON can carry, and the script stores the bytes.
RANK_BYTES = 6


def _buckets(count: int) -> tuple[Field, ...]:
    return tuple(Field(f"bucket_{bucket}", 16) for bucket in range(count))


def _detail(code: str, fields: tuple[Field, ...], *, totals: bool = False) -> Table:
    """Declare more fields for a job row. Only a step that needs them has a row."""
    return Table(code, JOBS.names, fields, RUN_TIERS, totals=totals, parent=JOBS)


# The runs of a job row's first and last bucket.
FAST = _detail("jf", _buckets(len(FAST_BUCKETS)))
SLOW = _detail("js", _buckets(len(SLOW_BUCKETS)), totals=True)
# Those of a job row's failures and retries that the application expects.
EXPECTED = _detail("jx", (Field("failures", 16), Field("retries", 16)), totals=True)
# The successes that logged errors, all of which the application expects.
EXPECTED_LOGS = _detail("jy", (Field("count", 16),))
# The time of runs that were part of another run, by whether they succeeded.
NESTED = _detail("jn", (Field("total_us", 48), Field("failed_us", 48)))

EXAMPLE = Attachment("example", "example", "series")
# In the name `function` of an error, this comes before the type that it was raised from.
CAUSED_BY = " from "
ERRORS = Table(
    code="je",
    names=(*JOBS.names, "error_type", "file", "function"),  # "" for what is unknown
    fields=(
        Field("count", 16),
        Field("run_us", 40),
        Field("first_to_end", 16, merge="max", edge="end", span_seconds=600),
        Field("start_to_last", 16, merge="max", edge="start", span_seconds=600),
    ),
    tiers=RUN_TIERS,
    totals=True,
    attachments=(EXAMPLE,),
    parent=JOBS,
    most_per_parent=MAX_ERROR_KINDS,
)
# The same errors, by the line of the job's own function.
ERROR_LINES = Table(
    "ji",
    (*ERRORS.names, "line"),
    (Field("count", 16),),
    RUN_TIERS,
    parent=JOBS,
    most_per_parent=3 * MAX_ERROR_KINDS,
)
# The successes that logged an error, by their first. The logger stands for the error's type.
LOGGED = Table(
    "jl",
    ERRORS.names,
    ERRORS.fields,
    RUN_TIERS,
    totals=True,
    attachments=(Attachment("example", "logged", "series"),),
    parent=JOBS,
    most_per_parent=MAX_ERROR_KINDS,
)
DETAILS = (FAST, SLOW, ERRORS, EXPECTED, NESTED, LOGGED)

# It has no parent, since a class may have skips and no job row.
SKIPS = Table("jk", JOBS.names, (Field("skipped", 16),), RUN_TIERS, totals=True)

WAITS = Table(
    code="w",
    names=("queue",),
    fields=(
        *_buckets(FINE_BUCKET_COUNT),
        Field("total_us", 48),
        Field("longest_us", 48, merge="max"),
    ),
    tiers=RUN_TIERS,
    totals=True,
)

# The names of the workers, for which a slow run holds only a digest.
WORKER_NAMES = Stream("n", cap_per_hour=5000, keep="trend_retention")
# The job classes that arrived without the time at which they were sent.
UNSTAMPED = Stream("ju", cap_per_hour=200, keep=2 * 3600)

_OUTCOMES = ("success", "failure", "retry")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_WORKER_DIGEST_BYTES = 3
_HAS_TENANT = 8


def worker_digest(name: str) -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=_WORKER_DIGEST_BYTES).digest()


def pack_instant(at: float) -> str:
    return int(at * 1000).to_bytes(RANK_BYTES, "big").hex()


def rank_of(attachment: bytes) -> int:
    return int.from_bytes(attachment[:RANK_BYTES], "big")


class SlowRun(NamedTuple):
    """One is stored for each class and minute, so it is packed: 27 bytes with a UUID."""

    seconds: float
    at: float
    outcome: str
    worker_digest: bytes
    job_id: str | None
    tenant: str | None = None

    def pack(self) -> str:
        tenant = (self.tenant or "").encode()
        job_id = self.job_id or ""
        is_uuid = _UUID.fullmatch(job_id) is not None
        flags = int(self.at % 3600) << 4 | _OUTCOMES.index(self.outcome) << 1 | is_uuid
        flags |= _HAS_TENANT if tenant else 0
        rank = round(self.seconds * 1e6).to_bytes(RANK_BYTES, "big")
        tenant = bytes([len(tenant)]) + tenant if tenant else b""
        id_bytes = uuid.UUID(job_id).bytes if is_uuid else job_id.encode(errors="replace")
        return (rank + flags.to_bytes(2, "big") + self.worker_digest + tenant + id_bytes).hex()

    @staticmethod
    def ended_at(value: bytes, step_at: int) -> int:
        """Read only this, which is enough to choose among thousands."""
        return step_at // 3600 * 3600 + (int.from_bytes(value[RANK_BYTES:][:2], "big") >> 4)

    @classmethod
    def unpack(cls, value: bytes, step_at: int) -> "SlowRun":
        """Raise ValueError for bytes that `pack` did not make."""
        flags = int.from_bytes(value[RANK_BYTES : RANK_BYTES + 2], "big")
        rest = value[RANK_BYTES + 2 :]
        digest, id_bytes = rest[:_WORKER_DIGEST_BYTES], rest[_WORKER_DIGEST_BYTES:]
        if len(digest) < _WORKER_DIGEST_BYTES or (outcome := flags >> 1 & 3) >= len(_OUTCOMES):
            raise ValueError("not a packed run")
        tenant = None
        if flags & _HAS_TENANT and id_bytes:
            tenant, id_bytes = id_bytes[1 : 1 + id_bytes[0]].decode(), id_bytes[1 + id_bytes[0] :]
        job_id = str(uuid.UUID(bytes=id_bytes)) if flags & 1 else id_bytes.decode()
        at = cls.ended_at(value, step_at)
        return cls(rank_of(value) / 1e6, at, _OUTCOMES[outcome], digest, job_id or None, tenant)


Frame = tuple[str, int, str]  # file, line, function


class Example(NamedTuple):
    """The latest failure of one kind. `line` is that of its location."""

    at: float
    job_id: str | None
    worker: str
    message: str | None
    line: int | None
    stack: tuple[Frame, ...]
    is_expected: bool = False
    tenant: str | None = None

    def pack(self) -> str:
        return pack_instant(self.at) + zlib.compress(json.dumps(self[1:]).encode()).hex()

    @classmethod
    def unpack(cls, value: bytes) -> "Example":
        """Raise ValueError for bytes that `pack` did not make."""
        try:
            text = zlib.decompress(value[RANK_BYTES:])
            job_id, worker, message, line, stack, *later = json.loads(text)
            frames = tuple((str(file), int(number), str(name)) for file, number, name, *_ in stack)
        except (zlib.error, TypeError) as error:
            raise ValueError("not a packed example") from error
        return cls(rank_of(value) / 1000, job_id, worker, message, line, frames, *later[:2])
