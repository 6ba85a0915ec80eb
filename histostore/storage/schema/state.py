"""What a namespace says about itself: when each table was written, and with which settings."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from histostore.settings import Settings
from histostore.storage.schema.tables import Table

_SETTINGS_FIELD = re.compile(r"settings:([01]):(\d{1,9}):(\d{1,9})", re.ASCII)


def settings_field(settings: Settings) -> str:
    """Name the field of the state hash in which writers with these settings store the time."""
    retentions = f"{round(settings.retention)}:{round(settings.trend_retention)}"
    return f"settings:{int(settings.insights)}:{retentions}"


class _WriterSettings(NamedTuple):
    insights: bool
    retention: int
    trend_retention: int
    written_at: int


@dataclass(frozen=True)
class State:
    """The state hashes of all shards, with the largest value of each field."""

    fields: Mapping[str, int]

    @classmethod
    def merge(cls, hashes: Iterable[Mapping[str, int]]) -> "State":
        fields: dict[str, int] = {}
        for each in hashes:
            for name, number in each.items():
                fields[name] = max(number, fields.get(name, number))
        return cls(fields)

    def written_at(self, *tables: Table) -> int | None:
        """Return when any of the tables last got a row, by the server's clock."""
        return max(self.fields.get(f"written_at:{table.code}", 0) for table in tables) or None

    @property
    def last_write_at(self) -> int | None:
        times = (at for name, at in self.fields.items() if name.startswith("written_at:"))
        return max(times, default=None)

    def complete(self, own: Settings) -> Settings:
        """Take from the writers what a reader did not set: insights and the two retentions."""
        writers = [
            _WriterSettings(match[1] == "1", int(match[2]), int(match[3]), at)
            for name, at in self.fields.items()
            if (match := _SETTINGS_FIELD.fullmatch(name))
        ]
        if not writers:
            return own
        newest = max(each.written_at for each in writers)
        writers = [each for each in writers if each.written_at + each.trend_retention >= newest]
        # Minute rows are complete only as far back as every recent writer keeps them.
        longest = max(each.retention for each in writers)
        retention: float = min(w.retention for w in writers if w.written_at + longest >= newest)
        trend_retention: float = max(each.trend_retention for each in writers)
        if "retention" in own.explicit:
            retention, trend_retention = own.retention, max(trend_retention, own.retention)
        if "trend_retention" in own.explicit:
            trend_retention = own.trend_retention
        insights = any(each.insights for each in writers)
        return replace(
            own,
            insights=own.insights if "insights" in own.explicit else insights,
            retention=min(retention, trend_retention),
            trend_retention=trend_retention,
        )
