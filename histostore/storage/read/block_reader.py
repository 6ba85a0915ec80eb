"""Fetching the blocks that hold a window, and noticing those that are missing."""

from dataclasses import dataclass

import numpy as np

from histostore.settings import Settings
from histostore.storage.connection import Connection
from histostore.storage.read.blocks import Blocks
from histostore.storage.read.index import Series
from histostore.storage.read.rows import Integers, Part, Rows, Spill, place
from histostore.storage.replies import WRONG_TYPE, parse_spill
from histostore.storage.schema.damage import Damage
from histostore.storage.schema.keys import Keys
from histostore.storage.schema.state import State
from histostore.storage.schema.tables import (
    HOURS,
    MINUTES,
    STEPS_PER_BLOCK,
    TEN_MINUTES,
    Table,
    Tier,
)

# A key this near its expiry may be gone by the time it is read, and that is no damage.
_EXPIRY_MARGIN_SECONDS = 600
_HOUR = HOURS.step_seconds


@dataclass(frozen=True)
class BlockReader:
    """Reads some series of one table, and adds to ``damages``.

    ``last_at`` has each one's newest minute. A window counts steps from the epoch.
    """

    keys: Keys
    connection: Connection
    settings: Settings
    state: State
    table: Table
    series: list[Series]
    last_at: list[float]
    damages: list[Damage]

    def read(self, tier: Tier, window: range, cut_tens: frozenset[int] | None) -> Rows:
        """With ``cut_tens``, minutes are read from ten-minute rows, but for those of these tens."""
        if not (window and self.series):
            parts = []
        elif tier == HOURS and (summed := self._hours_to_sum(window)):
            return Rows(self.table, self.series, self._joined_hours(window, summed), summed)
        elif cut_tens is None:
            parts = [self._cut(self._fetch_window(tier, window), window)]
        else:
            parts = self._tens_and_edges(window, cut_tens)
        return Rows(self.table, self.series, parts)

    def _hours_to_sum(self, hours: range) -> range:
        """Return the hours that lack released workers' runs, as far as finer rows have them."""
        state, finer = self.state, self.table.tiers[-2:][0]
        if finer == HOURS or not state.released_write_at:
            return range(0)
        first = int(state.now - finer.retention_seconds(self.settings)) // _HOUR
        # Part of that hour has expired, so its own row is the better one if it can have one.
        first += any(not s.is_released and s.first_at // _HOUR <= first for s in state.statements)
        return range(max(first, hours.start), min(state.released_write_at // _HOUR + 1, hours.stop))

    def _joined_hours(self, hours: range, summed: range) -> list[Part]:
        finer = self.table.tiers[-2]
        steps = range(*(hour * _HOUR // finer.step_seconds for hour in (summed.start, summed.stop)))
        blocks = self._fetch_window(HOURS, hours)
        return [
            self._cut(blocks, range(hours.start, summed.start)),
            self._cut(self._fetch_window(finer, steps), steps),
            self._cut(blocks, range(summed.stop, hours.stop)),
        ]

    def _tens_and_edges(self, minutes: range, cut_tens: frozenset[int]) -> list[Part]:
        first, last = minutes[0] // 10, minutes[-1] // 10
        tens = self._fetch_window(TEN_MINUTES, range(first, last + 1))
        parts = [self._cut(tens, range(first + (first in cut_tens), last + (last not in cut_tens)))]
        for ten in cut_tens:
            series = tens.series[tens.count_rows(range(ten, ten + 1)) > 0]
            blocks = self._fetch(MINUTES, series, np.full_like(series, ten * 10 // STEPS_PER_BLOCK))
            # The ten-minute row says that the block of minutes should be there.
            if ten * 600 > self._kept_since(MINUTES):
                self._note_absent(blocks, np.flatnonzero(blocks.is_absent))
            edge = range(max(ten * 10, minutes.start), min(ten * 10 + 10, minutes.stop))
            parts.append(self._cut(blocks, edge))
        return parts

    def _fetch_window(self, tier: Tier, window: range) -> Blocks:
        last_at = np.array(self.last_at)
        newest = (last_at // tier.block_seconds).astype(np.int64)
        numbers = np.arange(window[0] // STEPS_PER_BLOCK, window[-1] // STEPS_PER_BLOCK + 1)
        series, places = np.nonzero(numbers <= newest[:, None])
        blocks = self._fetch(tier, series, numbers := numbers[places])
        if blocks.is_absent.any():
            # The index names each series' newest block, and each block the one before it.
            is_newest = numbers == newest[series]
            linked = place(series, blocks.previous_numbers)[~blocks.is_absent]
            is_expected = is_newest | np.isin(place(series, numbers), linked)
            held_at = np.where(is_newest, last_at[series], numbers * tier.block_seconds)
            is_missed = blocks.is_absent & is_expected & (held_at > self._kept_since(tier))
            self._note_absent(blocks, np.flatnonzero(is_missed))
        return blocks

    def _fetch(self, tier: Tier, series: Integers, numbers: Integers) -> Blocks:
        values = self.connection.get_all(self._keys_of(tier, series, numbers))
        blocks = Blocks(self.table, tier, series, numbers, values)
        for each in series[blocks.is_newer]:
            self._note("newer", each)
        for each in series[blocks.is_broken]:
            self._note("size", each)
        return blocks

    def _cut(self, blocks: Blocks, window: range) -> Part:
        part = blocks.cut(window)
        if not blocks.spill_counts.any():
            return part
        step_seconds = blocks.tier.step_seconds
        spilled = np.flatnonzero(blocks.spill_counts * blocks.count_rows(window))
        keys = self._keys_of(blocks.tier, blocks.series[spilled], blocks.numbers[spilled])
        replies = self.connection.fetch(("HGETALL", self.keys.spill(key)) for key in keys)
        for block, amounts in zip(spilled, map(parse_spill, replies), strict=True):
            series, first_step = blocks.series[block], int(blocks.numbers[block]) * STEPS_PER_BLOCK
            if len(amounts) < blocks.spill_counts[block]:
                self._note("gone", series)
            part.spills.extend(
                Spill(place(series, (first_step + step) * step_seconds), position, amount)
                for (step, position), amount in amounts.items()
                if first_step + step in window
            )
        return part

    def _keys_of(self, tier: Tier, series: Integers, numbers: Integers) -> list[str]:
        pairs = zip(series.tolist(), numbers.tolist(), strict=True)
        block = self.keys.block
        return [block(self.table, tier, self.series[n].id, number) for n, number in pairs]

    def _kept_since(self, tier: Tier) -> float:
        oldest = self.state.now - tier.retention_seconds(self.settings)
        return max(oldest + _EXPIRY_MARGIN_SECONDS, self.state.complete_since(tier))

    def _note_absent(self, blocks: Blocks, chosen: Integers) -> None:
        # MGET does not tell a key of another type from a missing one.
        keys = self._keys_of(blocks.tier, blocks.series[chosen], blocks.numbers[chosen])
        replies = self.connection.fetch(("GET", key) for key in keys)
        for series, reply in zip(blocks.series[chosen], replies, strict=True):
            self._note("type" if reply is WRONG_TYPE else "gone", series)

    def _note(self, reason: str, series: int) -> None:
        self.damages.append(Damage(reason, self.table.code, self.series[series].id.index_entry))
