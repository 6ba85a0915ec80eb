"""Reading the single runs that are kept of many classes at once."""

import uuid
from collections.abc import Iterator
from contextlib import suppress

from histostore.storage.read.index import Names
from histostore.storage.read.snapshot import Select, Snapshot
from histostore.storage.schema.lines import FAILED_RUNS, FailedRun
from histostore.storage.schema.tables import OTHER

_SERIES_PER_ROUND_TRIP = 100


def failed_runs(
    snapshot: Snapshot, select: Select, since: float, job_id: str | None
) -> Iterator[tuple[Names, list[FailedRun] | None]]:
    """Yield each series' latest failures and retries; None if they are lost or damaged."""
    # Classes past the limit on series overwrite one another's runs.
    index = snapshot.index(
        FAILED_RUNS, max(since, snapshot.now - snapshot.settings.history_retention)
    )
    found = [series for series in index if select(series.names) and series.names[0] != OTHER]
    [attachment] = FAILED_RUNS.attachments
    for first in range(0, len(found), _SERIES_PER_ROUND_TRIP):
        some = found[first : first + _SERIES_PER_ROUND_TRIP]
        keys = (snapshot.keys.by_series(attachment, series.id) for series in some)
        for series, value in zip(some, snapshot.fetch(("HGET", k, 0) for k in keys), strict=True):
            runs = FAILED_RUNS.unpack(value, job_id or "")
            yield series.names, None if runs is None else [*map(FailedRun._make, runs)]


def packed_ends(job_id: str) -> tuple[bytes, ...]:
    """Return the ways in which a packed slow run with this id may end."""
    with suppress(ValueError):
        return job_id.encode(errors="replace"), uuid.UUID(job_id).bytes
    return (job_id.encode(errors="replace"),)
