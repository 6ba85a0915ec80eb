"""The 26 run-time buckets, and the finer ones that divide the first and the last of them.

The 25 edges are Sidekiq's, so that the two tools' charts compare.
"""

from bisect import bisect_right

_UPPER_EDGES_MILLISECONDS = (
    20, 30, 45, 65, 100, 150, 225, 335, 500, 750, 1100, 1700, 2500, 3800, 5750, 8500,
    13_000, 20_000, 30_000, 45_000, 65_000, 100_000, 150_000, 225_000, 335_000,
)  # fmt: skip
# Each of these is at most 1.5 times the one before.
_FAST_EDGES_MICROSECONDS = (
    50, 75, 110, 160, 240, 360, 540, 800, 1200, 1800, 2700, 4000, 6000, 9000, 13_500,
)  # fmt: skip
_SLOW_EDGES_MINUTES = (
    8, 12, 18, 27, 40, 60, 90, 120, 180, 270, 360, 540, 720, 1080, 1440, 2160, 2880,
)  # fmt: skip

UPPER_EDGES_MICROSECONDS = tuple(edge * 1000 for edge in _UPPER_EDGES_MILLISECONDS)
UPPER_EDGES_SECONDS = tuple(edge / 1000 for edge in _UPPER_EDGES_MILLISECONDS)
# The last bucket has no upper edge.
BUCKET_COUNT = len(UPPER_EDGES_SECONDS) + 1

FINE_EDGES_MICROSECONDS = (
    *_FAST_EDGES_MICROSECONDS,
    *UPPER_EDGES_MICROSECONDS,
    *(edge * 60_000_000 for edge in _SLOW_EDGES_MINUTES),
)
FINE_EDGES_SECONDS = tuple(edge / 1e6 for edge in FINE_EDGES_MICROSECONDS)
FINE_BUCKET_COUNT = len(FINE_EDGES_SECONDS) + 1
# The fine buckets that make up the first of the 26, and those that make up the last.
FAST_BUCKETS = range(len(_FAST_EDGES_MICROSECONDS) + 1)
SLOW_BUCKETS = range(FINE_BUCKET_COUNT - len(_SLOW_EDGES_MINUTES) - 1, FINE_BUCKET_COUNT)

# Times compare in whole microseconds. Moving each edge down by half of one rounds every run
# without touching it.
ROUNDING_EDGES_SECONDS = tuple((edge - 0.5) / 1e6 for edge in UPPER_EDGES_MICROSECONDS)
FINE_ROUNDING_EDGES_SECONDS = tuple((edge - 0.5) / 1e6 for edge in FINE_EDGES_MICROSECONDS)


def bucket_of(seconds: float) -> int:
    """Return the first bucket whose upper edge is strictly greater than the time."""
    return bisect_right(ROUNDING_EDGES_SECONDS, seconds)
