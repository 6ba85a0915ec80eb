"""Reading each class's heaviest tenants."""

from collections.abc import Iterator

from histostore.storage.read.snapshot import Select, Snapshot
from histostore.storage.schema.tables import OTHER
from histostore.storage.schema.tenants import EARLIER, LATEST, TENANTS, Span, Tally, unpack_spans


def stored_tenants(
    snapshot: Snapshot, select: Select, start: float, stop: float
) -> Iterator[tuple[str, dict[Span, Tally] | None]]:
    """Yield each series' class, and its spans that overlap this one; None if they are damaged."""
    # Classes past the limit on series overwrite one another's tenants.
    index = snapshot.index(TENANTS, start // 3600 * 3600)
    found = [series for series in index if select(series.names) and series.names[0] != OTHER]
    for series in found:
        keys = (snapshot.keys.by_series(each, series.id) for each in (LATEST, EARLIER))
        values = snapshot.fetch(("HGET", key, 0) for key in keys)
        spans = unpack_spans(values[0], LATEST)
        if spans and start < min(spans).at:
            # An hour that ended between the two reads is in both.
            earlier = unpack_spans(values[1], EARLIER)
            spans = None if earlier is None else spans | earlier
        wanted = [span for span in spans or () if start - span.seconds < span.at < stop]
        yield series.names[0], {span: spans[span] for span in wanted} if spans else None
