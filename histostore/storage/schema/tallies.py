"""Sums by name, of which only the heaviest are kept: a space that does not grow with the names."""

import json
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from itertools import islice
from operator import add, iadd
from typing import Any, NamedTuple

from histostore.settings import Settings
from histostore.storage.schema.job_tables import RANK_BYTES
from histostore.storage.schema.tables import JOBS, OTHER, Attachment, SparseRow, Table

# Each name's amounts. While more may be added, a score for each ranked amount follows.
Tally = dict[str, list[int]]
# Where a row has its tally, until a fold makes the table's two attachments of it.
TALLY = 2

_MALFORMED = zlib.error, ArithmeticError, LookupError, TypeError, ValueError

_CANDIDATES = 150
_ALL_KEPT_UP_TO = 25
_KEPT_SHARE = 0.015
_HOUR, _DAY = 3600, 86_400
_FINE_SECONDS = 3 * _HOUR


class MergedTable(Table):
    """Has no stored rows. A fold merges a row's last value into the values of its series."""

    def is_addition(self, value: object) -> bool:
        """It may raise instead, for a value that is malformed inside."""
        raise NotImplementedError

    def successors(
        self, held: list[object], additions: list[tuple[int, Any]], now: float, settings: Settings
    ) -> dict[int, object]:
        """Given the stored values and each row's time and value, return documents by position."""
        raise NotImplementedError


class Span(NamedTuple):
    """A table's step, an hour or a day."""

    at: int
    seconds: int


class Tallies(NamedTuple):
    """The tallies of some spans, as columns. Each span has as many names as its size."""

    sizes: dict[Span, int]
    names: list[str]
    amounts: "list[array[int]]"

    @classmethod
    def of(cls, spans: dict[Span, Any], width: int) -> "Tallies":
        """Join each span's columns. Raise one of _MALFORMED unless they hold names and amounts."""
        spans = {span: own for span, own in spans.items() if own[0]}
        columns = [*zip(*spans.values(), strict=True)] or [()] * (1 + width)
        [sizes] = {(*map(len, column),) for column in columns}
        names, *amounts = (reduce(iadd, column, list[Any]()) for column in columns)
        if len(amounts) != width or not all(names):
            raise ValueError("not a tally")
        "".join(names).encode()  # raises for anything but text that UTF-8 can hold
        return cls(dict(zip(spans, sizes, strict=True)), names, [array("Q", n) for n in amounts])

    def by_span(self) -> dict[Span, Tally]:
        entries = zip(self.names, map(list, zip(*self.amounts, strict=True)), strict=True)
        return {span: dict(islice(entries, size)) for span, size in self.sizes.items()}


class TallyTable(MergedTable):
    """For each class, queue and step, the names that lead in one of the last `ranked` `amounts`.

    The rest add up under ``(other)``. The `latest` step has more names than the `earlier` spans.
    """

    def __init__(
        self, code: str, key: str, amounts: int, ranked: int, step_seconds: int = _HOUR
    ) -> None:
        self.amounts, self.ranked, self.step_seconds = amounts, ranked, step_seconds
        self.latest = Attachment("latest", key, "series")
        self.earlier = Attachment("earlier", f"{key}:earlier", "series")
        attachments = self.latest, self.earlier
        super().__init__(code, JOBS.names, (), (), attachments=attachments, parent=JOBS)

    def row(self, amounts: Tally) -> SparseRow:
        scored = {name: [*own, *own[-self.ranked :]] for name, own in amounts.items()}
        self.thin(scored)
        return {TALLY: scored}

    def merge(self, row: SparseRow, more: SparseRow) -> None:
        add_tally(row[TALLY], more[TALLY])
        if len(row[TALLY]) > (self.ranked + 1) * _CANDIDATES:
            self.thin(row[TALLY])

    def thin(self, held: Tally) -> None:
        """Move the lightest names to ``(other)``, by the method of Misra and Gries.

        Every score falls by that of the first name without a place. So one that was heavy early
        gives way to one that is heavy now, however little of it each flush brings.
        """
        named = [numbers for name, numbers in held.items() if name != OTHER]
        if len(named) <= _CANDIDATES:
            return
        for score in range(self.amounts, self.amounts + self.ranked):
            if cut := sorted(numbers[score] for numbers in named)[-_CANDIDATES - 1]:
                for numbers in named:
                    numbers[score] = numbers[score] - cut if numbers[score] > cut else 0
        _to_other(held, [name for name, own in held.items() if not any(own[self.amounts :])])

    def heaviest(self, held: Tally, *, is_old: bool) -> Tally:
        """Return what is kept of a span that is over, without the scores.

        In a quiet hour any one failure is a large share. Such names are kept only at first.
        """
        kept = {name: numbers[: self.amounts] for name, numbers in held.items()}
        if len(kept) > _ALL_KEPT_UP_TO or OTHER in kept:
            totals = map(sum, zip(*kept.values(), strict=True))
            least = [max(_KEPT_SHARE * total, is_old) for total in totals]
            ranked = range(-self.ranked, 0)
            light = [name for name, own in kept.items() if all(own[i] <= least[i] for i in ranked)]
            _to_other(kept, light)
        return kept

    def successors(
        self, held: list[object], additions: list[tuple[int, Any]], now: float, settings: Settings
    ) -> dict[int, object]:
        steps, step = self._held(held[0], self.latest), self.step_seconds
        for at, tally in additions:
            add_tally(steps.setdefault(Span(at // step * step, step), {}), tally)
        self.thin(latest := steps.pop(newest := max(steps)))
        if not steps:
            return {0: _document({newest: latest})}
        days_before = (now - settings.trend_retention) // _DAY * _DAY
        hours_before = (now - _FINE_SECONDS) // _HOUR * _HOUR
        spans: dict[Span, Tally] = defaultdict(dict)
        earlier = self._held(held[1], self.earlier)
        for (at, length), own in (*earlier.items(), *steps.items()):
            if at >= now - settings.history_retention - _DAY:
                seconds = _DAY if at < days_before else _HOUR if at < hours_before else step
                seconds = max(seconds, length)
                add_tally(spans[Span(at // seconds * seconds, seconds)], own)
        kept = {
            span: self.heaviest(own, is_old=span.at < now - _DAY) for span, own in spans.items()
        }
        return {0: _document({newest: latest}), 1: _document(kept)}

    def is_addition(self, value: object) -> bool:
        if isinstance(value, dict):
            Tallies.of({Span(0, 0): _columns(value)}, self.amounts + self.ranked)
        return isinstance(value, dict)

    def unpack(
        self,
        value: Any,
        attachment: Attachment,
        is_wanted: Callable[[int, int], bool] = lambda at, seconds: True,
        loads: Callable[[bytes], Any] = json.loads,
    ) -> Tallies | None:
        """Return None for a value that `successors` did not make."""
        with suppress(*_MALFORMED):
            stored = [] if value is None else loads(zlib.decompress(value[RANK_BYTES:]))
            spans = {Span(int(s[0]), int(s[1])): s[2:] for s in stored if is_wanted(s[0], s[1])}
            return Tallies.of(spans, self.amounts + self.ranked * (attachment is self.latest))
        return None

    def _held(self, value: object, attachment: Attachment) -> dict[Span, Tally]:
        return tallies.by_span() if (tallies := self.unpack(value, attachment)) else {}


def add_tally(held: Tally, more: Tally) -> None:
    """A name keeps its scores only if both sides have them."""
    for name, numbers in more.items():
        held[name] = [*map(add, held[name], numbers)] if name in held else [*numbers]


def _to_other(held: Tally, names: list[str]) -> None:
    if light := [held.pop(name) for name in {*names, OTHER} if name in held]:
        held[OTHER] = [*map(sum, zip(*light, strict=True))]


def _columns(tally: Tally) -> list[Any]:
    """Columns compress better than rows, and are quicker to check and to add up."""
    return [[*tally], *zip(*tally.values(), strict=True)]


def _document(spans: dict[Span, Tally]) -> object:
    return [(*span, *_columns(own)) for span, own in sorted(spans.items())]
