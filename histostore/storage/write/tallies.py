"""Adding a fold's tallies to those that are stored.

Lua has no zlib, so the folder reads the stored values and hands the script their successors.
"""

import json
import zlib
from collections import defaultdict

from histostore.storage.connection import Connection
from histostore.storage.schema.job_tables import RANK_BYTES, rank_of
from histostore.storage.schema.keys import Keys, series_id
from histostore.storage.schema.tables import Attachment, SparseRow
from histostore.storage.schema.tallies import MergedTable
from histostore.storage.write.batches import Batch, Row, Rules

Names = tuple[str, ...]


class StoredTallies:
    """Each series' values, as the calls made so far will leave them."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._values: dict[tuple[Names, Attachment], object] = {}

    def read(
        self, connection: Connection, keys: Keys, series: list[tuple[MergedTable, Names]]
    ) -> None:
        wanted = [(names, each) for table, names in series for each in table.attachments]
        commands = (("HGET", keys.by_series(each, series_id(names)), 0) for names, each in wanted)
        self._values = dict(zip(wanted, connection.fetch(commands), strict=True))

    def add(self, batch: Batch) -> Batch:
        """Return the batch with one row of new values in place of each series' tallies."""
        rows: list[Row] = []
        by_series: dict[tuple[MergedTable, Names], list[Row]] = defaultdict(list)
        for row in batch.rows:
            own = by_series[row.table, row.names] if isinstance(row.table, MergedTable) else rows
            own.append(row)
        for series, own in by_series.items():
            rows.append(Row(*series, max(row.at for row in own), self._add(*series, own)))
        return Batch(rows, batch.events)

    def _add(self, table: MergedTable, names: Names, rows: list[Row]) -> SparseRow:
        held = [self._values[names, each] for each in table.attachments]
        additions = [(row.at, row.values[len(held)]) for row in rows]
        documents = table.successors(held, additions, self._rules.state.now, self._rules.settings)
        return {n: self._replace(names, table.attachments[n], d) for n, d in documents.items()}

    def _replace(self, names: Names, attachment: Attachment, document: object) -> str:
        """The script keeps the value with the greater version."""
        held = self._values[names, attachment]
        version = min(rank_of(held) + 1 if isinstance(held, bytes) else 1, 256**RANK_BYTES - 1)
        text = json.dumps(document, separators=(",", ":"))
        packed = version.to_bytes(RANK_BYTES, "big") + zlib.compress(text.encode())
        self._values[names, attachment] = packed
        return packed.hex()
