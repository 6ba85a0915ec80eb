"""Reading the heaviest names of a `TallyTable`."""

from collections.abc import Iterator

from histostore.storage.read.index import Names
from histostore.storage.read.snapshot import Select, Snapshot
from histostore.storage.schema.tables import OTHER
from histostore.storage.schema.tallies import Span, Tally, TallyTable

_SERIES_PER_ROUND_TRIP = 50


def read_tallies(
    snapshot: Snapshot, table: TallyTable, select: Select, start: float, stop: float
) -> Iterator[tuple[Names, dict[Span, Tally] | None]]:
    """Yield each series, and its spans that overlap this one; None if they are damaged."""
    # Classes past the limit on series overwrite one another's tallies.
    index = snapshot.index(table, start // 3600 * 3600)
    found = [series for series in index if select(series.names) and series.names[0] != OTHER]
    for first in range(0, len(found), _SERIES_PER_ROUND_TRIP):
        some = found[first : first + _SERIES_PER_ROUND_TRIP]
        keys = (snapshot.keys.by_series(a, series.id) for series in some for a in table.attachments)
        values = snapshot.fetch(("HGET", key, 0) for key in keys)
        for series, latest, packed in zip(some, values[::2], values[1::2], strict=True):
            spans = table.unpack(latest, table.latest)
            if spans and start < min(spans).at:
                # An hour that ended between the two reads is in both.
                earlier = table.unpack(packed, table.earlier)
                spans = None if earlier is None else spans | earlier
            wanted = [span for span in spans or () if start - span.seconds < span.at < stop]
            yield series.names, {span: spans[span] for span in wanted} if spans else None
