"""The 26 run-time buckets. The edges are Sidekiq's, so that the two tools' charts compare."""

from bisect import bisect_right

_UPPER_EDGES_MILLISECONDS = (
    20, 30, 45, 65, 100, 150, 225, 335, 500, 750, 1100, 1700, 2500, 3800, 5750, 8500,
    13_000, 20_000, 30_000, 45_000, 65_000, 100_000, 150_000, 225_000, 335_000,
)  # fmt: skip

UPPER_EDGES_MICROSECONDS = tuple(edge * 1000 for edge in _UPPER_EDGES_MILLISECONDS)
UPPER_EDGES_SECONDS = tuple(edge / 1000 for edge in _UPPER_EDGES_MILLISECONDS)
# The last bucket has no upper edge.
BUCKET_COUNT = len(UPPER_EDGES_SECONDS) + 1

# Times compare in whole microseconds. Moving each edge down by half of one rounds every run
# without touching it.
ROUNDING_EDGES_SECONDS = tuple((edge - 0.5) / 1e6 for edge in UPPER_EDGES_MICROSECONDS)


def bucket_of(seconds: float) -> int:
    """Return the first bucket whose upper edge is strictly greater than the time."""
    return bisect_right(ROUNDING_EDGES_SECONDS, seconds)
