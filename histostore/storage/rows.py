"""Blocks, decoded with numpy."""

from bisect import bisect_left
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histostore.storage.tables import FORMAT_VERSION, STEPS_PER_BLOCK, Table, Tier

HEADER_BYTES = 5


class UnreadableBlock(Exception):
    """The argument is the reason, as ``damage`` knows it."""


class Block:
    """The rows of one key that fall in a window. Making one may raise UnreadableBlock."""

    __slots__ = ("blocks_back", "key", "number", "rows", "series", "spill_count", "steps", "tier")

    def __init__(
        self,
        key: str,
        value: bytes,
        table: Table,
        tier: Tier,
        series: int,
        number: int,
        window: range,
    ) -> None:
        if value and value[0] > FORMAT_VERSION:
            raise UnreadableBlock("newer")
        row_bytes = table.row_bytes
        if len(value) < HEADER_BYTES or len(value) != HEADER_BYTES + value[1] * (1 + row_bytes):
            raise UnreadableBlock("size")
        offset = HEADER_BYTES + value[1]
        steps = value[HEADER_BYTES:offset]
        if value[0] != FORMAT_VERSION or not steps or steps[-1] >= STEPS_PER_BLOCK:
            raise UnreadableBlock("size")
        first = bisect_left(steps, window.start - number * STEPS_PER_BLOCK)
        stop = bisect_left(steps, window.stop - number * STEPS_PER_BLOCK)
        self.key, self.tier, self.series, self.number = key, tier, series, number
        self.steps = steps[first:stop]
        self.rows = value[offset + first * row_bytes : offset + stop * row_bytes]
        self.spill_count, self.blocks_back = value[2] << 8 | value[3], value[4]

    @property
    def first_at(self) -> int:
        return (self.number * STEPS_PER_BLOCK + self.steps[0]) * self.tier.step_seconds

    def drop_end(self, step: int, table: Table) -> None:
        """Leave out the row of this step, which is the first or the last."""
        if step == self.steps[0]:
            self.steps, self.rows = self.steps[1:], self.rows[table.row_bytes :]
        else:
            self.steps, self.rows = self.steps[:-1], self.rows[: -table.row_bytes]


class Rows:
    """A table's rows in a window: those of one series together, and in time order.

    ``series`` holds each row's index into ``names``, and ``at`` the start of its step.
    """

    def __init__(
        self,
        table: Table,
        names: list[tuple[str, ...]],
        shards: list[str],
        blocks: list[Block],
        spills: dict[int, dict[tuple[int, int], int]],
    ) -> None:
        self.names = names
        # For each table that adds to this one: its rows, and for each the index of our row.
        self.details: dict[Table, tuple[Rows, NDArray[np.int64]]] = {}
        self._shards = shards
        self.problems: list[str] = []
        self._table = table
        counts = np.array([len(block.steps) for block in blocks], np.int64)
        steps = np.frombuffer(b"".join([block.steps for block in blocks]), np.uint8)
        places, numbers, lengths = (
            np.array([(b.series, b.number, b.tier.step_seconds) for b in blocks], np.int64)
            .reshape(-1, 3)
            .T
        )
        self.series: NDArray[np.int64] = np.repeat(
            np.unique(places, return_inverse=True)[1], counts
        )
        first_steps = np.repeat(numbers * STEPS_PER_BLOCK, counts)
        self.at: NDArray[np.int64] = (first_steps + steps) * np.repeat(lengths, counts)
        # The padding lets any field, even of no rows, be read as the top of eight bytes.
        self._bytes = b"".join([*(block.rows for block in blocks), bytes(table.row_bytes + 8)])

        first_rows = np.cumsum(counts) - counts
        self._spills: dict[int, list[tuple[int, int]]] = {}
        for block_index, amounts in spills.items():
            for (step, position), amount in amounts.items():
                if (row := blocks[block_index].steps.find(step)) >= 0:
                    row += int(first_rows[block_index])
                    self._spills.setdefault(position, []).append((row, amount))

    def __len__(self) -> int:
        return len(self.at)

    def attach(self, detail: "Rows") -> None:
        """Match another table's rows to ours. One without a match, written just now, gets -1."""
        ours = {each: n for n, each in enumerate(zip(self._shards, self.names, strict=True))}
        owners = zip(detail._shards, (names[:2] for names in detail.names), strict=True)
        series = np.array([ours.get(each, -1) for each in owners], np.int64)[detail.series]
        held, wanted = np.append(self.series << 40 | self.at, -1), series << 40 | detail.at
        matches = np.searchsorted(held[:-1], wanted)
        self.details[detail._table] = detail, np.where(held[matches] == wanted, matches, -1)

    def column(self, field_name: str) -> NDArray[np.int64]:
        position = self._table.positions[field_name]
        field = self._table.fields[position]
        words = self._view(position, 1, ">i8" if field.signed else ">u8")[:, 0]
        values = words.astype(words.dtype.newbyteorder("="))
        values >>= 64 - field.bits
        for row, amount in self._spills.get(position, ()):
            values.view(np.int64)[row] += amount
        return values.view(np.int64)

    def columns(self, first_field_name: str, count: int) -> NDArray[Any]:
        """Return neighbouring 16-bit counters as a matrix."""
        first = self._table.positions[first_field_name]
        spilled = [position for position in self._spills if first <= position < first + count]
        matrix: NDArray[Any] = self._view(first, count, ">u2").astype(np.int64)
        for position in spilled:
            for row, amount in self._spills[position]:
                matrix[row, position - first] += amount
        return matrix

    def _view(self, position: int, count: int, dtype: str) -> NDArray[np.integer]:
        return np.ndarray(
            (len(self), count),
            dtype,
            self._bytes,
            offset=self._table.byte_offsets[position],
            strides=(self._table.row_bytes, np.dtype(dtype).itemsize),
        )
