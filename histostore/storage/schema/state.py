"""What a namespace says about itself: when it was written, and which settings are in force."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from histostore.settings import Settings
from histostore.storage.schema.tables import HOURS, TEN_MINUTES, Table, Tier

STATEMENT_SECONDS = 86_400
# How far Redis's clock may step back before what was written earlier is out of sight.
_STEP_BACK_SECONDS = 2 * 3600
_LIMITS = ("retention", "trend_retention", "history_retention", "max_series")
_STATEMENT = re.compile(r"settings:([01](?::\d{1,9}){2}(?:(?::\d{1,9}){2})?)", re.ASCII)


def written_fields(table: Table) -> tuple[str, str]:
    """Name the fields that say when a table last got a row. Released workers set the second."""
    return f"folded_at:{table.code}", f"written_at:{table.code}"


class Stated(NamedTuple):
    """The settings that a writer sends with each batch. Retentions are seconds."""

    insights: int
    retention: int
    trend_retention: int
    history_retention: int
    max_series: int

    @classmethod
    def of(cls, settings: Settings) -> "Stated":
        return cls(*(round(getattr(settings, name)) for name in cls._fields))

    @classmethod
    def released(cls, insights: int, retention: int, trend: int, max_series: int = 0) -> "Stated":
        """A released worker knows no history_retention, so it follows trend_retention."""
        history = Settings.history_retention if trend == Settings.trend_retention else trend
        return cls(insights, retention, trend, round(history), max_series or Settings.max_series)

    @property
    def text(self) -> str:
        return ":".join(map(str, self))


class Statement(NamedTuple):
    """When some settings were first and last stated, and by which host last.

    A released worker stores only the last time, and applies its own settings when it folds.
    """

    stated: Stated
    last_at: int
    first_at: int = 0
    host: str | None = None

    @property
    def is_released(self) -> bool:
        return self.host is None


@dataclass(frozen=True)
class State:
    """The state hashes of all shards, merged. Its times, and `now`, are by Redis's clock."""

    now: float
    numbers: Mapping[str, int]
    hosts: Mapping[str, str]

    @classmethod
    def merge(cls, hashes: Iterable[Any], now: float) -> "State":
        numbers: dict[str, int] = {}
        hosts: dict[str, tuple[bytes, bytes]] = {}
        for fields in (each for each in hashes if isinstance(each, dict)):
            for key, value in fields.items():
                name = key.decode(errors="replace")
                if name.startswith("host:"):
                    at = fields.get(b"settings:" + key[5:], b"")
                    hosts[name] = max(hosts.get(name, (b"", b"")), (at, value))
                elif value.isdigit():
                    pick = min if name.startswith("first_at") else max
                    numbers[name] = pick(int(value), numbers.get(name, int(value)))
        names = {name: host.decode(errors="replace") for name, (_, host) in hosts.items()}
        return cls(now, numbers, names)

    def _latest(self, prefix: str | tuple[str, ...]) -> int:
        return max((at for name, at in self.numbers.items() if name.startswith(prefix)), default=0)

    def written_at(self, *tables: Table) -> int | None:
        """Return when any of the tables last got a row."""
        return max(self.numbers.get(name, 0) for t in tables for name in written_fields(t)) or None

    @property
    def last_write_at(self) -> int | None:
        return self._latest(("folded_at:", "written_at:")) or None

    @cached_property
    def released_write_at(self) -> int:
        """When a released worker last added rows, and no hour rows with them; or 0."""
        return self._latest("written_at:")

    @property
    def first_at(self) -> int | None:
        """The oldest minute that was ever written, unless released workers wrote too."""
        return None if self.released_write_at else self.numbers.get("first_at")

    @cached_property
    def latest(self) -> float:
        """Now, or the latest write if Redis's clock has stepped back since."""
        at = self._latest("folded_at:")
        return at if self.now < at < self.now + _STEP_BACK_SECONDS else self.now

    @cached_property
    def statements(self) -> list[Statement]:
        found = []
        for name, at in self.numbers.items():
            if match := _STATEMENT.fullmatch(name):
                text, numbers = match[1], [*map(int, match[1].split(":"))]
                if len(numbers) < len(Stated._fields):
                    found.append(Statement(Stated.released(*numbers), at))
                else:
                    first_at = self.numbers.get(f"first_at:{text}", at)
                    host = self.hosts.get(f"host:{text}", "")
                    found.append(Statement(Stated(*numbers), at, first_at, host))
        # The oldest workers state nothing, and are taken to have the defaults.
        stated_at = max((each.last_at for each in found if each.is_released), default=0)
        if self.released_write_at > stated_at + 3600 * bool(stated_at):
            found.append(Statement(Stated.of(Settings()), self.released_write_at))
        return found

    @cached_property
    def in_force(self) -> list[Statement]:
        """The statements of the last day in which anybody wrote."""
        newest = min(max((each.last_at for each in self.statements), default=0), self.now)
        return [each for each in self.statements if each.last_at > newest - STATEMENT_SECONDS]

    def complete(self, own: Settings) -> Settings:
        """Return the settings with the store's limits, and its insights unless they were set."""
        if not self.statements:
            return own
        limits: dict[str, Any] = {
            name: max(getattr(each.stated, name) for each in self.in_force) for name in _LIMITS
        }
        if "insights" not in own.explicit:
            oldest = max(each.last_at for each in self.statements) - limits["history_retention"]
            limits["insights"] = any(
                each.stated.insights for each in self.statements if each.last_at >= oldest
            )
        return replace(own, **limits)

    def complete_since(self, tier: Tier) -> float:
        """Return the time before which rows may be absent although the retention covers them.

        They were written under a shorter retention, or by a worker that knew no such tier.
        """
        lives = [(getattr(each.stated, tier.setting), each) for each in self.statements]
        life = max((getattr(each.stated, tier.setting) for each in self.in_force), default=0)
        raised_at = min((each.first_at for own, each in lives if own >= life), default=0)
        ends = [
            min(each.last_at, self.now - own, math.inf if each.is_released else raised_at)
            for own, each in lives
            if own < life and (each.is_released or each.first_at < raised_at)
        ]
        return max([self.released_write_at if tier == HOURS else 0, *ends])

    def kept_since(self, tier: Tier, settings: Settings) -> float:
        """Return the time from which reading this tier gives every run."""
        since = self.complete_since(tier)
        if tier == HOURS:  # finer rows stand in for those that are absent
            since = min(since, self.kept_since(TEN_MINUTES, settings))
        return max(since, self.now - tier.retention_seconds(settings))

    def with_statement(self, stated: Stated, at: int, host: str) -> "State":
        """Return the state once a batch that was sent at this time is folded."""
        at, text = min(at, int(self.now)), stated.text
        last, first = f"settings:{text}", f"first_at:{text}"
        news = {last: max(at, self.numbers.get(last, 0)), first: self.numbers.get(first, at)}
        return State(self.now, {**self.numbers, **news}, {**self.hosts, f"host:{text}": host})

    def fields_of(self, stated: Stated) -> dict[str, object]:
        """Return the fields that store one statement."""
        every: dict[str, object] = {**self.numbers, **self.hosts}
        names = (f"{field}:{stated.text}" for field in ("settings", "first_at", "host"))
        return {name: every[name] for name in names}
