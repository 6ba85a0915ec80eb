"""What is stored: tables of fixed-width rows, their tiers, and streams of events."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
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
    """One BITFIELD counter. A sum that outgrows it spills into a side key; a maximum stops.

    With an `edge`, it is a maximum that dates something: the time from the "start", or to the
    "end", of the `span_seconds` around it. In a longer step it is seconds from that step's edge.
    """

    name: str
    bits: int
    signed: bool = False
    merge: Literal["sum", "max"] = "sum"
    edge: Literal["start", "end"] | None = None
    span_seconds: int = 0
    units_per_second: int = 1

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in range(8, 64, 8):
            raise ValueError("a field takes one to seven whole bytes")
        if self.edge and not self.span_seconds > 0 < self.units_per_second:
            raise ValueError("a field with an edge needs a span and a unit")

    @property
    def encoding(self) -> str:
        return f"{'i' if self.signed else 'u'}{self.bits}"

    def in_step(self, value: Any, at: Any, step_seconds: int) -> Any:
        """Return the value of a row at `at` as a row of this step holds it. Both may be arrays."""
        if self.edge is None or step_seconds <= self.span_seconds:
            return value
        before = at % step_seconds - at % self.span_seconds
        further = before if self.edge == "start" else step_seconds - self.span_seconds - before
        return further - (-value // self.units_per_second)


@dataclass(frozen=True)
class Tier:
    """A step length, and the setting that says how long its rows live."""

    code: str
    step_seconds: int
    setting: str
    steps_per_block: int = STEPS_PER_BLOCK

    @property
    def block_seconds(self) -> int:
        return self.step_seconds * self.steps_per_block

    def retention_seconds(self, settings: Settings) -> int:
        return round(float(getattr(settings, self.setting)))

    def blocks(self, start: float, end: float, settings: Settings, now: float) -> range:
        """Number the blocks that hold what is still kept of a span."""
        start = max(start, now - self.retention_seconds(settings))
        return range(int(start // self.block_seconds), int(end // self.block_seconds) + 1)


MINUTES = Tier("m", 60, "retention")
TEN_MINUTES = Tier("t", 600, "trend_retention")
HOURS = Tier("h", 3600, "history_retention")
TREND_MINUTES = Tier("l", 60, "trend_retention")
RUN_TIERS = (MINUTES, TEN_MINUTES, HOURS)
FLEET_TIERS = (TREND_MINUTES, HOURS)


@dataclass(frozen=True)
class Attachment:
    """Bytes that travel with a row. They begin with a rank, and the greatest is kept.

    It is kept for each "step" of its `tiers`, or for the whole "series". Of one that is kept as an
    "instant" only the rank is stored, in a sorted set of all series. `key` names its keys.
    """

    name: str
    key: str
    kept_by: Literal["step", "series", "instant"]
    tiers: tuple[Tier, ...] = ()


class Table:
    """Rows of one shape: one for each series (a tuple of `names`) and step of each tier.

    A table with a `parent` adds to the parent's rows: its names begin with the parent's two, and it
    shares their shard. It may have a limit of `most_per_parent` series for each of the parent's.
    Every table holds about ``max_series`` series. Its code and fields never change.
    """

    by_code: ClassVar[dict[str, "Table"]] = {}

    def __init__(
        self,
        code: str,
        names: tuple[str, ...],
        fields: tuple[Field, ...],
        tiers: tuple[Tier, ...],
        *,
        totals: bool = False,
        attachments: tuple[Attachment, ...] = (),
        parent: "Table | None" = None,
        most_per_parent: int = 0,
    ) -> None:
        self.code = code
        self.names = names
        self.fields = fields
        self.tiers = tiers
        self.totals = totals
        self.attachments = attachments
        self.parent = parent
        self.most_per_parent = most_per_parent
        columns = [*(field.name for field in fields), *(each.name for each in attachments)]
        self.positions = {name: position for position, name in enumerate(columns)}
        self.maxima = frozenset(
            n for n in range(len(columns)) if n >= len(fields) or fields[n].merge == "max"
        )
        self.byte_offsets = tuple(accumulate((field.bits // 8 for field in fields), initial=0))
        self.row_bytes = self.byte_offsets[-1]
        self.by_code[code] = self

    def declaration(self) -> dict[str, Any]:
        """Describe the table in JSON's types, for a process that does not know it."""
        return {
            "code": self.code,
            "names": self.names,
            "fields": [*map(asdict, self.fields)],
            "tiers": [*map(asdict, self.tiers)],
            "totals": self.totals,
            "attachments": [*map(asdict, self.attachments)],
            "parent": self.parent and self.parent.code,
            "most_per_parent": self.most_per_parent,
        }

    @classmethod
    def learn(cls, declared: Mapping[str, Any]) -> None:
        """Take a `declaration`, unless its table is known."""

        def tiers(owner: Mapping[str, Any]) -> tuple[Tier, ...]:
            own = tuple(Tier(**tier) for tier in owner["tiers"])
            if not all(tier.block_seconds > 0 < tier.retention_seconds(Settings()) for tier in own):
                raise ValueError("a tier has no length")
            return own

        if declared["code"] not in cls.by_code:
            attachments = [{**each, "tiers": tiers(each)} for each in declared["attachments"]]
            cls(
                str(declared["code"]),
                tuple(declared["names"]),
                tuple(Field(**field) for field in declared["fields"]),
                tiers(declared),
                totals=bool(declared["totals"]),
                attachments=tuple(Attachment(**each) for each in attachments),
                parent=declared["parent"] and cls.by_code[declared["parent"]],
                most_per_parent=int(declared["most_per_parent"]),
            )

    def merge(self, row: SparseRow, more: SparseRow) -> None:
        """Add one sparse row, keyed by field position, into another."""
        maxima = self.maxima
        for position, value in more.items():
            if (held := row.get(position)) is None:
                row[position] = value
            else:
                row[position] = max(held, value) if position in maxima else held + value


# The longest run of each step is kept. Ten-minute steps would add a seventh to the whole store.
SLOWEST = Attachment("slowest", "s", "step", (MINUTES, Tier("h", 3600, "trend_retention", 24)))
LAST_SUCCESS = Attachment("last_success", "last_success", "instant")
LAST_FAILURE = Attachment("last_failure", "last_failure", "instant")

JOBS = Table(
    code="j",
    names=("job_class", "queue"),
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
    tiers=RUN_TIERS,
    totals=True,
    attachments=(SLOWEST, LAST_SUCCESS, LAST_FAILURE),
)

DROPS = Table("d", (), (Field("runs", 48),), FLEET_TIERS, totals=True)


@dataclass(frozen=True)
class Stream:
    """Timed events, kept by the hour. `keep` is seconds or a setting; by default, the longest.

    With `latest`, its events have names instead, and that many are kept of each name until `keep`
    after its last. It holds about ``max_series`` names.
    """

    by_code: ClassVar[dict[str, "Stream"]] = {}

    code: str
    cap_per_hour: int = 0
    keep: float | str | None = None
    latest: int = 0

    def __post_init__(self) -> None:
        self.by_code.setdefault(self.code, self)

    def retention_seconds(self, settings: Settings) -> int:
        keep = self.keep or HOURS.setting
        return round(float(getattr(settings, keep) if isinstance(keep, str) else keep))


class Event(NamedTuple):
    """An entry in a stream. The same text in the same hour, or name, is the same entry."""

    stream: Stream
    at: float
    text: str
    name: str = ""
