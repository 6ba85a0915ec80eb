"""How long the jobs of each queue waited."""

from typing import Any

from histostore.buckets import FINE_BUCKET_COUNT
from histostore.query.percentiles import FINE_BOUNDS_US, estimate_seconds
from histostore.query.summaries import merge_by_key, name_keys
from histostore.storage.read.rows import Rows


def wait_figures(rows: Rows) -> dict[str, dict[str, Any]]:
    """Return, for each queue in rows of WAITS, the wait keywords of a `QueueSummary`."""
    queues, keys = name_keys(rows, 0)
    columns = {name: rows.column(name) for name in ("total_us", "longest_us")}
    _, merged = merge_by_key(
        keys, columns | {"counts": rows.columns("bucket_0", FINE_BUCKET_COUNT)}
    )
    counts, longest_us = merged["counts"], merged["longest_us"]
    figures = {"max_wait_seconds": longest_us / 1e6}
    figures["p50_wait_seconds"], figures["p95_wait_seconds"] = estimate_seconds(
        counts, (50, 95), FINE_BOUNDS_US, longest_us, merged["total_us"]
    )
    return {
        queue: {name: float(values[place]) for name, values in figures.items()}
        for place, queue in enumerate(queues)
    }
