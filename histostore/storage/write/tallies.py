"""Adding a fold's tallies to those that are stored.

Lua has no zlib, so the folder reads the stored values and hands the script their successors.
"""

from collections import defaultdict

from histostore.storage.connection import Connection
from histostore.storage.schema.job_tables import RANK_BYTES, rank_of
from histostore.storage.schema.keys import Keys, series_id
from histostore.storage.schema.tables import Attachment, SparseRow
from histostore.storage.schema.tallies import TALLY, Span, Tally, TallyTable, add_tally, pack_spans
from histostore.storage.write.batches import Batch, Row, Rules

_HOUR, _DAY = 3600, 86_400
Names = tuple[str, ...]
Series = tuple[TallyTable, Names]


class StoredTallies:
    """Each series' two values, as the calls made so far will leave them."""

    def __init__(self, rules: Rules) -> None:
        self._old_before = rules.state.now - _DAY
        self._days_before = (rules.state.now - rules.settings.trend_retention) // _DAY * _DAY
        self._gone_before = rules.state.now - rules.settings.history_retention - _DAY
        self._values: dict[tuple[Names, Attachment], object] = {}

    def read(self, connection: Connection, keys: Keys, series: list[Series]) -> None:
        wanted = [(names, each) for table, names in series for each in table.attachments]
        commands = (("HGET", keys.by_series(each, series_id(names)), 0) for names, each in wanted)
        self._values = dict(zip(wanted, connection.fetch(commands), strict=True))

    def add(self, batch: Batch) -> Batch:
        """Return the batch with one row of new values in place of each series' tallies."""
        rows: list[Row] = []
        by_series: dict[Series, list[Row]] = defaultdict(list)
        for row in batch.rows:
            own = by_series[row.table, row.names] if isinstance(row.table, TallyTable) else rows
            own.append(row)
        for series, own in by_series.items():
            rows.append(Row(*series, max(row.at for row in own), self._add(*series, own)))
        return Batch(rows, batch.events)

    def _add(self, table: TallyTable, names: Names, rows: list[Row]) -> SparseRow:
        hours = table.unpack(self._values[names, table.latest], table.latest) or {}
        for row in rows:
            add_tally(hours.setdefault(Span(row.at // _HOUR * _HOUR, _HOUR), {}), row.values[TALLY])
        table.thin(latest := hours.pop(newest := max(hours)))
        values = {0: self._replace(names, table.latest, {newest: latest})}
        if hours:
            spans: dict[Span, Tally] = defaultdict(dict)
            earlier = table.unpack(self._values[names, table.earlier], table.earlier) or {}
            for span, own in (*earlier.items(), *hours.items()):
                if span.at >= self._gone_before:
                    day = Span(span.at // _DAY * _DAY, _DAY)
                    add_tally(spans[day if span.at < self._days_before else span], own)
            kept = {
                span: table.heaviest(own, is_old=span.at < self._old_before)
                for span, own in spans.items()
            }
            values[1] = self._replace(names, table.earlier, kept)
        return values

    def _replace(self, names: Names, attachment: Attachment, spans: dict[Span, Tally]) -> str:
        """The script keeps the value with the greater version."""
        held = self._values[names, attachment]
        version = rank_of(held) + 1 if isinstance(held, bytes) else 1
        packed = pack_spans(min(version, 256**RANK_BYTES - 1), spans)
        self._values[names, attachment] = packed
        return packed.hex()
