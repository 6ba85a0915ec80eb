"""What is stored: tables of fixed-width rows, their tiers, and streams of events."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, Literal, NamedTuple

from histostore.buckets import BUCKET_COUNT
from histostore.settings import Settings

FORMAT_VERSION = 1
STEPS_PER_BLOCK = 120
TOTALS_IDLE_SECONDS = 30 * 86_400
# The name under which whatever is past a limit on series is counted.
OTHER = "(other)"

# By position: a number for each field, and hexadecimal text for each attachment.
SparseRow = dict[int, Any]


@dataclass(frozen=True)
class Field:
    """One BITFIELD counter. A sum that outgrows it spills into a side key; a maximum stops."""

    name: str
    bits: int
    signed: bool = False
    merge: Literal["sum", "max"] = "sum"

    @property
    def encoding(self) -> str:
        return f"{'i' if self.signed else 'u'}{self.bits}"


@dataclass(frozen=True)
class Tier:
    """A step length, and the setting that says how long its rows live."""

    code: str
    step_seconds: int
    is_trend: bool
    steps_per_block: int = STEPS_PER_BLOCK

    @property
    def block_seconds(self) -> int:
        return self.step_seconds * self.steps_per_block

    def retention_seconds(self, settings: Settings) -> int:
        return round(settings.trend_retention if self.is_trend else settings.retention)


MINUTES = Tier("m", 60, is_trend=False)
TEN_MINUTES = Tier("t", 600, is_trend=True)
TREND_MINUTES = Tier("l", 60, is_trend=True)


class Table:
    """Rows of one shape: one for each series (a tuple of names) and step of each tier.

    A row may carry `attachments`: bytes that are stored beside it, of which the greatest is kept.
    A table with a `parent` adds to the parent's rows: its names begin with the parent's two, and
    it shares their shard. A table that `is_bounded` holds about ``max_series`` series.
    """

    by_code: ClassVar[dict[str, "Table"]] = {}

    def __init__(
        self,
        code: str,
        fields: tuple[Field, ...],
        tiers: tuple[Tier, ...],
        totals: bool,
        *,
        attachments: tuple[str, ...] = (),
        parent: "Table | None" = None,
        is_bounded: bool = False,
    ) -> None:
        if any(field.bits % 8 or not 0 < field.bits < 64 for field in fields):
            raise ValueError("a field takes one to seven whole bytes")
        self.by_code[code] = self
        self.code = code
        self.fields = fields
        self.tiers = tiers
        self.totals = totals
        self.attachments = attachments
        self.parent = parent
        self.is_bounded = is_bounded
        names = (*(field.name for field in fields), *attachments)
        self.positions = {name: position for position, name in enumerate(names)}
        self.maxima = frozenset(
            n for n in range(len(names)) if n >= len(fields) or fields[n].merge == "max"
        )
        self.byte_offsets = tuple(accumulate((field.bits // 8 for field in fields), initial=0))
        self.row_bytes = self.byte_offsets[-1]

    def merge(self, row: SparseRow, more: SparseRow) -> None:
        """Add one sparse row, keyed by field position, into another."""
        maxima = self.maxima
        for position, value in more.items():
            if (held := row.get(position)) is None:
                row[position] = value
            else:
                row[position] = max(held, value) if position in maxima else held + value


JOBS = Table(
    code="j",
    fields=(
        *(Field(f"bucket_{bucket}", 16) for bucket in range(BUCKET_COUNT)),
        Field("failures", 16),
        Field("retries", 16),
        Field("total_us", 48),
        Field("longest_us", 48, merge="max"),
        Field("wait_count", 16),
        Field("wait_us", 48),
        Field("cpu_count", 16),
        Field("cpu_us", 40),
        Field("cpu_run_us", 48),
        # One more than the peak, so that zero can mean "not measured".
        Field("peak_bytes", 48, merge="max"),
        Field("heap_bytes", 40, signed=True),
        Field("heap_measured", 8, merge="max"),
    ),
    tiers=(MINUTES, TEN_MINUTES),
    totals=True,
    attachments=("slowest", "last_success", "last_failure"),
    is_bounded=True,
)

DROPS = Table(code="d", fields=(Field("runs", 48),), tiers=(TREND_MINUTES,), totals=True)


@dataclass(frozen=True)
class Stream:
    """Timed events, kept by the hour. ``keep_seconds`` defaults to ``trend_retention``."""

    code: str
    cap_per_hour: int
    keep_seconds: float | None = None

    def retention_seconds(self, settings: Settings) -> int:
        return round(self.keep_seconds or settings.trend_retention)


class Event(NamedTuple):
    """An entry in a stream. The same text in the same hour is the same entry."""

    stream: Stream
    at: float
    text: str
