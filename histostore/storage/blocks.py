"""Fetching the blocks that hold a window, and noticing those that are missing."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from histostore.settings import Settings
from histostore.storage.connection import Connection
from histostore.storage.damage import Damage
from histostore.storage.keys import Keys, SeriesId
from histostore.storage.replies import WRONG_TYPE, parse_spill
from histostore.storage.rows import Block, Rows, UnreadableBlock
from histostore.storage.tables import MINUTES, STEPS_PER_BLOCK, TEN_MINUTES, Table, Tier

# A key this near its expiry may be gone by the server's clock, and that is no damage.
_CLOCK_MARGIN_SECONDS = 600


class Series(NamedTuple):
    names: tuple[str, ...]
    id: SeriesId
    last_at: float


@dataclass(frozen=True)
class BlockReader:
    """Reads one window, which counts steps of ``tier`` from the epoch, and adds to ``damages``.

    With ``cut_tens``, a window of minutes is read from ten-minute rows, but for those of its ten
    minutes that it cuts.
    """

    keys: Keys
    connection: Connection
    settings: Settings
    tier: Tier
    window: range
    cut_tens: frozenset[int] | None
    damages: list[Damage]
    _missed: list[tuple[str, Series]] = field(default_factory=list)

    def read(self, table: Table, found: list[Series]) -> Rows:
        if not self.window:
            blocks = []
        elif self.cut_tens is None:
            blocks = self._blocks(table, self.tier, found, self.window)
        else:
            blocks = self._tens_and_edges(table, found, self.cut_tens)
        blocks = [block for block in blocks if block.steps]
        replies = self.connection.fetch(("GET", key) for key, _ in self._missed)
        for (_, series), reply in zip(self._missed, replies, strict=True):
            self._note("type" if reply is WRONG_TYPE else "gone", table, series)
        self._missed.clear()

        spills = {}
        spilled = [n for n, block in enumerate(blocks) if block.spill_count]
        replies = self.connection.fetch(
            ("HGETALL", self.keys.spill(blocks[n].key)) for n in spilled
        )
        for number, reply in zip(spilled, replies, strict=True):
            spills[number] = parse_spill(reply)
            if len(spills[number]) < blocks[number].spill_count:
                self._note("gone", table, found[blocks[number].series])

        # Only series with a row in the window are named.
        present = [found[position] for position in dict.fromkeys(b.series for b in blocks)]
        names, shards = [each.names for each in present], [each.id.shard for each in present]
        return Rows(table, names, shards, blocks, spills)

    def _tens_and_edges(
        self, table: Table, found: list[Series], cut_tens: frozenset[int]
    ) -> list[Block]:
        window, blocks, edges = self.window, [], []
        cuts = [(*divmod(ten, STEPS_PER_BLOCK), ten) for ten in cut_tens]
        for block in self._blocks(
            table, TEN_MINUTES, found, range(window[0] // 10, window[-1] // 10 + 1)
        ):
            for number, step, ten in cuts:
                if block.number == number and step in block.steps:
                    block.drop_end(step, table)
                    edges.append((block.series, ten))
            blocks.append(block)
        wanted = [(position, ten * 10 // STEPS_PER_BLOCK) for position, ten in edges]
        minutes = {
            ten: range(max(ten * 10, window[0]), min(ten * 10 + 10, window.stop))
            for ten in cut_tens
        }
        windows = [minutes[ten] for _, ten in edges]
        fetched, absent = self._fetch_blocks(table, MINUTES, found, wanted, windows)
        # The ten-minute row says that the block of minutes should be there.
        for (position, ten), pair in zip(edges, wanted, strict=True):
            if pair in absent and self._is_kept(MINUTES, ten * 600):
                self._note_absent(table, MINUTES, found[position], pair[1])
        blocks = [block for block in blocks + fetched if block.steps]
        return sorted(blocks, key=lambda block: (block.series, block.first_at))

    def _blocks(self, table: Table, tier: Tier, found: list[Series], window: range) -> list[Block]:
        first, last = window[0] // STEPS_PER_BLOCK, window[-1] // STEPS_PER_BLOCK
        newest = [int(series.last_at // tier.block_seconds) for series in found]
        wanted = [
            (position, number)
            for position, own_last in enumerate(newest)
            for number in range(first, min(last, own_last) + 1)
        ]
        blocks, absent = self._fetch_blocks(table, tier, found, wanted, [window] * len(wanted))
        if absent:
            # The index names each series' newest block, and each block the one before it.
            expected = {*enumerate(newest), *((b.series, b.number - b.blocks_back) for b in blocks)}
            for position, number in expected & absent:
                is_newest = number == newest[position]
                held_at = found[position].last_at if is_newest else number * tier.block_seconds
                if self._is_kept(tier, held_at):
                    self._note_absent(table, tier, found[position], number)
        return blocks

    def _fetch_blocks(
        self,
        table: Table,
        tier: Tier,
        found: list[Series],
        wanted: list[tuple[int, int]],
        windows: list[range],
    ) -> tuple[list[Block], set[tuple[int, int]]]:
        """``wanted`` pairs a place in ``found`` with a block's number. Also return the absent."""
        keys = [self.keys.block(table, tier, found[at].id, number) for at, number in wanted]
        replies = self.connection.get_all(keys, [found[at].id.shard for at, _ in wanted])
        blocks, absent = [], set()
        for pair, key, window, value in zip(wanted, keys, windows, replies, strict=True):
            try:
                if value is None or value is WRONG_TYPE:
                    absent.add(pair)
                else:
                    blocks.append(Block(key, value, table, tier, *pair, window))
            except UnreadableBlock as error:
                self._note(error.args[0], table, found[pair[0]])
        return blocks, absent

    def _is_kept(self, tier: Tier, at: float) -> bool:
        return at > time.time() - tier.retention_seconds(self.settings) + _CLOCK_MARGIN_SECONDS

    def _note_absent(self, table: Table, tier: Tier, series: Series, number: int) -> None:
        self._missed.append((self.keys.block(table, tier, series.id, number), series))

    def _note(self, reason: str, table: Table, series: Series) -> None:
        self.damages.append(Damage(reason, table.code, series.id.index_entry))
