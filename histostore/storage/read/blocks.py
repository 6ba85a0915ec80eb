"""Blocks, decoded many at a time with numpy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from histostore.storage.read.rows import Integers, Part, place
from histostore.storage.schema.tables import FORMAT_VERSION, STEPS_PER_BLOCK, Table, Tier

_HEADER_BYTES = 5
_HEAD_BYTES = _HEADER_BYTES + STEPS_PER_BLOCK
_ROW_NUMBERS = np.arange(STEPS_PER_BLOCK, dtype=np.uint8)


class Blocks:
    """Some keys of one table and tier. A key that is absent or damaged has no rows.

    The arrays have an entry for each key, and ``values`` Redis's reply. A window counts steps from
    the epoch.
    """

    def __init__(
        self, table: Table, tier: Tier, series: Integers, numbers: Integers, values: Sequence[Any]
    ) -> None:
        self.tier, self.series, self.numbers = tier, series, numbers
        self._row_bytes = table.row_bytes
        self._values = [value if type(value) is bytes else b"" for value in values]
        lengths = np.fromiter(map(len, self._values), np.int64)
        heads = np.array(self._values, f"S{_HEAD_BYTES}").view(np.uint8).reshape(-1, _HEAD_BYTES)
        formats, counts, spills_high, spills_low, back = heads[:, :_HEADER_BYTES].T.astype(np.int64)
        steps = heads[:, _HEADER_BYTES:]
        counts[counts > STEPS_PER_BLOCK] = 0
        is_row = heads[:, 1:2] > _ROW_NUMBERS
        last_steps = steps[np.arange(len(steps)), counts - 1]
        is_whole = (
            (formats == FORMAT_VERSION)
            & (lengths == _HEADER_BYTES + counts * (1 + table.row_bytes))
            & (counts > 0)
            & (last_steps < STEPS_PER_BLOCK)
            & ~((steps[:, 1:] <= steps[:, :-1]) & is_row[:, 1:]).any(axis=1)
        )
        self.is_absent = lengths == 0
        self.is_newer = formats > FORMAT_VERSION
        self.is_broken = ~(is_whole | self.is_absent | self.is_newer)
        self.spill_counts = spills_high << 8 | spills_low
        self.previous_numbers = numbers - back * is_whole
        self._counts = counts * is_whole
        self._steps = steps[is_row & is_whole[:, None]]
        # Each row's block and step in one ascending number, so that one search serves all blocks.
        self._starts = np.arange(len(values)) * STEPS_PER_BLOCK
        self._places = np.repeat(self._starts, self._counts) + self._steps

    def count_rows(self, window: range) -> Integers:
        return self._rows_before(window.stop) - self._rows_before(window.start)

    def cut(self, window: range) -> Part:
        """Return the rows in the window, without their spills."""
        first, stop = self._rows_before(window.start), self._rows_before(window.stop)
        counts = stop - first
        rows = np.arange(counts.sum()) + np.repeat(stop - counts.cumsum(), counts)
        places = place(self.series, self.numbers * self.tier.block_seconds).repeat(counts)
        places += self._steps[rows].astype(np.int64) * self.tier.step_seconds
        skipped = first - (self._counts.cumsum() - self._counts)
        starts = _HEADER_BYTES + self._counts + skipped * self._row_bytes
        spans = zip(self._values, starts.tolist(), (counts * self._row_bytes).tolist(), strict=True)
        pieces = [value[start : start + size] for value, start, size in spans if size]
        return Part(places, pieces, [])

    def _rows_before(self, step: int) -> Integers:
        """For each block, count its rows before the step, and all rows of the blocks before it."""
        own_steps = np.maximum(step - self.numbers * STEPS_PER_BLOCK, 0)
        wanted = self._starts + np.minimum(own_steps, STEPS_PER_BLOCK)
        return np.asarray(self._places.searchsorted(wanted))
