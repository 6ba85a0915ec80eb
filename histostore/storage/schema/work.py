"""What a worker's status says of its last ten minutes. No series is kept for a worker."""

import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

WORK_MINUTES = 10
RECENT_MINUTES = 4
MAX_COMPARED = 32

# A series' key. Then, for the recent minutes and for all: its successes, its unexpected errors,
# and the mean and the variance of the logarithms of the successes' seconds.
COMPARED = struct.Struct("<IHHeeHHee")


def series_key(job_class: str, queue: str) -> int:
    return zlib.crc32(f"{job_class}\n{queue}".encode(errors="replace")) or 1


class WorkSummary(NamedTuple):
    """The lists have a count for each minute, the one in progress first.

    `compared` has a COMPARED for each of the busiest series, in base 64.
    """

    executions: int
    failures: int
    retries: int
    mean_seconds: float | None
    idle_seconds: float | None
    runs_by_minute: list[int]
    errors_by_minute: list[int]
    compared: str

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "WorkSummary | None":
        """A released worker sends none."""
        return cls(**stored) if stored.keys() == cls.__annotations__.keys() else None
