"""A table's rows, as numpy columns."""

from collections import defaultdict
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from histostore.storage.read.index import Series
from histostore.storage.schema.tables import HOURS, Table

Integers = NDArray[np.int64]

_INSTANT_BITS = 40
_INSTANT_MASK = (1 << _INSTANT_BITS) - 1


def place(series: Any, at: Any) -> Any:
    """Make one number of a series' number and a time, which sorts as the pair does."""
    return series << _INSTANT_BITS | at


class Spill(NamedTuple):
    place: int
    position: int
    amount: int


class Part(NamedTuple):
    """Rows in the order of their places. Each piece has the bytes of some rows of one block."""

    places: Integers
    pieces: list[bytes]
    spills: list[Spill]


class Rows:
    """A table's rows in a window: those of one series together, and in time order.

    ``series`` holds each row's index into ``names``, and ``at`` the start of its step. In the
    hours ``summed``, the parts have rows of a finer tier, which become one row for each hour.
    """

    def __init__(
        self, table: Table, series: list[Series], parts: list[Part], summed: range = range(0)
    ) -> None:
        # For each table that adds to these rows: its own, and for each the index of our row.
        self.details: dict[Table, tuple[Rows, Integers]] = {}
        self.warnings: list[str] = []
        self._table = table
        places = np.concatenate([np.empty(0, np.int64), *(part.places for part in parts)])
        pieces = [piece for part in parts for piece in part.pieces]
        if len(parts) > 1:
            counts = np.fromiter(map(len, pieces), np.int64) // table.row_bytes
            order = places[counts.cumsum() - counts].argsort(kind="stable")
            pieces = [pieces[each] for each in order.tolist()]
            places.sort(kind="stable")
        # The padding lets any field, even of no rows, be read as the top of eight bytes.
        self._data = b"".join([*pieces, bytes(table.row_bytes + 8)])

        self._stored_places, self._summed = places, summed
        self._starts: Integers | None = None  # of the stored rows that make up each row
        if summed and len(places):
            hours = places - (places & _INSTANT_MASK) % HOURS.step_seconds
            self._starts = np.flatnonzero(np.diff(hours, prepend=-1))
            places = hours[self._starts]
        self.at: Integers = places & _INSTANT_MASK
        counts = np.diff(places.searchsorted(place(np.arange(len(series) + 1), 0)))
        present = list(compress(series, counts.tolist()))
        self.series: Integers = np.arange(len(present)).repeat(counts[counts > 0])
        self.names = [each.names for each in present]
        self.owners = [each.owner for each in present]

        self._spills: dict[int, list[tuple[int, int]]] = defaultdict(list)
        if spills := [spill for part in parts for spill in part.spills]:
            wanted = np.array([spill.place for spill in spills])
            for spill, row in zip(spills, _find(wanted, self._stored_places).tolist(), strict=True):
                if row >= 0:
                    self._spills[spill.position].append((row, spill.amount))

    def __len__(self) -> int:
        return len(self.at)

    def attach(self, detail: "Rows") -> None:
        """Match another table's rows to ours. One without a match, written just now, gets -1."""
        ours = {owner: number for number, owner in enumerate(self.owners)}
        series = np.array([ours[owner] for owner in detail.owners], np.int64)[detail.series]
        matches = _find(place(series, detail.at), place(self.series, self.at))
        self.details[detail._table] = detail, matches

    def added(self, table: Table, field_name: str) -> Integers:
        """Return what a table that was read as a detail adds to each row."""
        sums = np.zeros(len(self) + 1, np.int64)  # the last takes those without a match
        if table in self.details:
            detail, matches = self.details[table]
            np.add.at(sums, matches, detail.column(field_name))
        return sums[:-1]

    def added_columns(self, table: Table) -> NDArray[Any]:
        """Likewise for all of its counters, if it has at most one row for each of ours."""
        detail, matches = self.details[table]
        counts = detail.columns(table.fields[0].name, len(table.fields))
        aligned = np.zeros((len(self) + 1, len(table.fields)), counts.dtype.newbyteorder("="))
        aligned[matches] = counts
        return aligned[:-1]

    def column(self, field_name: str) -> Integers:
        position = self._table.positions[field_name]
        field = self._table.fields[position]
        words = self._view(position, 1, ">i8" if field.signed else ">u8")[:, 0]
        values: Integers = (words >> 64 - field.bits).view(np.int64)
        for row, amount in self._spills.get(position, ()):
            values[row] += amount
        if self._starts is None:
            return values
        at, step = self._stored_places & _INSTANT_MASK, HOURS.step_seconds
        is_finer = (at >= self._summed.start * step) & (at < self._summed.stop * step)
        values = np.where(is_finer, field.in_step(values, at, step), values)
        return (np.maximum if field.merge == "max" else np.add).reduceat(values, self._starts)

    def columns(self, first_field_name: str, count: int) -> NDArray[Any]:
        """Return neighbouring 16-bit counters as a matrix, which is wider only if some spilled."""
        first = self._table.positions[first_field_name]
        spilled = [position for position in self._spills if first <= position < first + count]
        matrix: NDArray[Any] = self._view(first, count, ">u2")
        matrix = matrix.astype(np.int64) if spilled else matrix
        for position in spilled:
            for row, amount in self._spills[position]:
                matrix[row, position - first] += amount
        if self._starts is None:
            return matrix
        return np.add.reduceat(matrix, self._starts, dtype=np.int64)

    def _view(self, position: int, count: int, dtype: str) -> NDArray[Any]:
        return np.ndarray(
            (len(self._stored_places), count),
            dtype,
            self._data,
            offset=self._table.byte_offsets[position],
            strides=(self._table.row_bytes, np.dtype(dtype).itemsize),
        )


def _find(wanted: Integers, ascending: Integers) -> Integers:
    """Return the index of each wanted number, or -1."""
    found = np.searchsorted(ascending, wanted)
    return np.where(np.append(ascending, -1)[found] == wanted, found, -1)
