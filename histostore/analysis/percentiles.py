"""Nearest-rank percentiles, estimated from histograms.

An estimate lies in the same bucket as the true value, and never above the longest run.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from histostore.buckets import FINE_EDGES_MICROSECONDS, UPPER_EDGES_MICROSECONDS

Integers = NDArray[np.int64]


def _bounds(upper_edges_us: Sequence[int]) -> Integers:
    """Return the lowest and the highest microsecond of each bucket, as two lines."""
    return np.array([[0, *upper_edges_us], [*(edge - 1 for edge in upper_edges_us), 2**62]])


BOUNDS_US = _bounds(UPPER_EDGES_MICROSECONDS)
FINE_BOUNDS_US = _bounds(FINE_EDGES_MICROSECONDS)


def rank_of(histograms: Integers, percent: int) -> Integers:
    ranks: Integers = -(-histograms.sum(axis=1) * percent // 100)
    return ranks


def locate(histograms: Integers, ranks: Integers) -> tuple[Integers, Integers, Integers]:
    """Return the bucket that holds each rank, the runs in it, and the rank among those."""
    cumulative = histograms.cumsum(axis=1)
    buckets = (cumulative < ranks[:, None]).sum(axis=1)
    chosen = np.arange(len(histograms)), buckets
    return buckets, histograms[chosen], ranks - cumulative[chosen] + histograms[chosen]


def estimate_seconds(
    histograms: Integers,
    ranks: Integers,
    bounds_us: Integers,
    longest_us: Integers,
    mean_us: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Estimate the run of each rank, taking the runs of a bucket as evenly spread.

    `mean_us` is the mean of a histogram's runs, or 0 where it is not known.
    """
    buckets, counts, places = locate(histograms, ranks)
    highest = np.minimum(bounds_us[1, buckets], longest_us)
    # If one bucket has every run, a high mean shows that they lie near the top of it.
    floor = np.where(counts == histograms.sum(axis=1), 2 * mean_us - highest, 0)
    lowest = np.minimum(np.maximum(bounds_us[0, buckets], floor), highest)
    # n runs cut a bucket into n + 1 gaps, or n where the last of them is known: the longest.
    gaps = np.maximum(counts + (longest_us > highest), 1)
    return np.asarray(np.rint(lowest + (highest - lowest) * (places / gaps)) / 1e6)
