"""What reporters store: usage by the minute, restart counts, and the events that go with them."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, NamedTuple

from histostore.reasons import CRASHED
from histostore.storage.schema.tables import FLEET_TIERS, Event, Field, Stream, Table

MINUTE_MS = 60_000

_WATCHED: dict[str, Any] = {"merge": "max", "span_seconds": 60, "units_per_second": 1000}
_COUNT = Field("count", 32)

# Amounts are multiplied by the time for which they were held, so the rows of any number of
# reporters add up, however often and whenever each one samples.
FLEET = Table(
    code="f",
    names=("supervisor",),
    fields=(
        Field("memory_kib_ms", 48),
        Field("cpu_us", 40),
        Field("supervisor_kib_ms", 48),
        Field("worker_ms", 32),
        # The first and last instants that were watched.
        Field("first_to_end_ms", 16, edge="end", **_WATCHED),
        Field("start_to_last_ms", 16, edge="start", **_WATCHED),
    ),
    tiers=FLEET_TIERS,
)
RESTARTS = Table("r", ("supervisor", "queue_group", "reason"), (_COUNT,), FLEET_TIERS, totals=True)
KILLERS = Table("k", ("job_class",), (_COUNT,), FLEET_TIERS)
SUSPECTS = Table(
    code="m",
    names=("supervisor", "job_class", "cause"),
    fields=(_COUNT, Field("most_bytes", 48, merge="max")),
    tiers=FLEET_TIERS,
)

# Apart, so that a fleet which recycles workers all day cannot push out its rare crashes.
CRASH_EVENTS = Stream("c", cap_per_hour=200)
RECYCLE_EVENTS = Stream("r", cap_per_hour=200)
# The name of a supervisor, when one of its reporters stops in good order.
STOP_EVENTS = Stream("o", cap_per_hour=1000)
SAMPLE_EVENTS = Stream("s", cap_per_hour=20_000, keep=300)
# Only read: released workers stored a restart's suspect beside its event.
SUSPECT_EVENTS = Stream("m", cap_per_hour=400)
# Each text is a reason why some worker does not sample its heap.
HEAP_OBSTACLE_EVENTS = Stream("h", cap_per_hour=20)


@dataclass(frozen=True)
class Usage:
    """What one supervisor's processes hold, at an instant or as a mean over a span."""

    memory_bytes: float = 0
    cpu_cores: float = 0
    supervisor_memory_bytes: float = 0
    workers: float = 0


def usage_rows(start: float, end: float, usage: Usage) -> Iterator[tuple[int, dict[str, int]]]:
    """Share a span of time out among the minutes that it touches, as (minute, FLEET row)."""
    start_ms, end_ms = round(start * 1000), round(end * 1000)
    for minute_ms in range(start_ms - start_ms % MINUTE_MS, end_ms, MINUTE_MS):
        first_ms, last_ms = max(start_ms - minute_ms, 0), min(end_ms - minute_ms, MINUTE_MS)
        held_ms = last_ms - first_ms
        if held_ms > 0:
            row = {
                "memory_kib_ms": round(usage.memory_bytes / 1024 * held_ms),
                "cpu_us": round(usage.cpu_cores * 1000 * held_ms),
                "supervisor_kib_ms": round(usage.supervisor_memory_bytes / 1024 * held_ms),
                "worker_ms": round(usage.workers * held_ms),
                "first_to_end_ms": MINUTE_MS - first_ms,
                "start_to_last_ms": last_ms,
            }
            yield minute_ms // 1000, row


@dataclass(frozen=True)
class Sample:
    """One reporter's usage over one span. Readers use it for the minutes still being written."""

    reporter: str
    supervisor: str
    start: float
    end: float
    usage: Usage
    # Until then the reporter is taken to be running, unless this sample is its last.
    valid_until: float
    is_last: bool = False

    def to_event(self) -> Event:
        # Filed under its expiry, so that one range read finds the reporters that are running.
        facts = *astuple(self)[:5], self.is_last, round(self.valid_until, 3)
        text = json.dumps(facts, separators=(",", ":"))
        return Event(SAMPLE_EVENTS, self.valid_until, text)

    @classmethod
    def parse(cls, at: float, text: str) -> "Sample":
        reporter, supervisor, start, end, usage, is_last, *own_expiry = json.loads(text)
        # The event was moved to Redis's clock, and its text was not.
        shift = round(at - own_expiry[0]) if own_expiry else 0
        span, amounts = (float(start) + shift, float(end) + shift), Usage(*map(float, usage))
        return cls(str(reporter), str(supervisor), *span, amounts, at, is_last)


@dataclass(frozen=True, kw_only=True)
class RestartEvent:
    """One worker that died and was replaced."""

    at: float
    supervisor: str
    queue_group: str
    reason: str
    running: tuple[str, ...] = ()
    signal: str | None = None
    memory_bytes: int | None = None
    worker: str | None = None
    suspect: "Suspect | None" = None
    # Keeps alike restarts from merging into one event.
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    @property
    def job_class(self) -> str | None:
        """The class that was running. With several at once, nothing says which is to blame."""
        return self.running[0] if len(self.running) == 1 else None

    def rows(self) -> Iterator[tuple[Table, tuple[str, ...], dict[str, int]]]:
        """Yield the counts to add, as (table, names, row)."""
        yield RESTARTS, (self.supervisor, self.queue_group, self.reason), {"count": 1}
        if self.reason == CRASHED and self.job_class is not None:
            yield KILLERS, (self.job_class,), {"count": 1}

    def to_event(self) -> Event:
        facts = {name: value for name, value in asdict(self).items() if value and name != "at"}
        stream = CRASH_EVENTS if self.reason == CRASHED else RECYCLE_EVENTS
        return Event(stream, self.at, json.dumps(facts, separators=(",", ":")))

    @classmethod
    def parse(cls, at: float, text: str) -> "RestartEvent":
        facts = dict(json.loads(text))
        suspect = Suspect(*facts.pop("suspect")) if "suspect" in facts else None
        return cls(at=at, running=tuple(facts.pop("running", ())), suspect=suspect, **facts)


class Suspect(NamedTuple):
    """The class that explains a worker's memory: what it kept ("leak"), or its "peak"."""

    job_class: str
    cause: str
    size_bytes: int

    def row(self, restart: RestartEvent) -> tuple[tuple[str, ...], float, dict[str, int]]:
        names = restart.supervisor, self.job_class, self.cause
        return names, restart.at, {"count": 1, "most_bytes": self.size_bytes}

    @classmethod
    def parse(cls, text: str) -> tuple[str, "Suspect"]:
        """Return the restart's id, and its suspect."""
        restart_id, job_class, cause, size_bytes = json.loads(text)
        return str(restart_id), cls(str(job_class), str(cause), int(size_bytes))
