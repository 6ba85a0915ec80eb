"""Nearest-rank percentiles, estimated from histograms.

An estimate lies in the same bucket as the true value, and never above the longest run.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from histostore.buckets import FINE_EDGES_MICROSECONDS, UPPER_EDGES_MICROSECONDS
from histostore.storage.read.rows import Integers


def _bounds(upper_edges_us: Sequence[int]) -> Integers:
    """Return the lowest and the highest microsecond of each bucket, as two lines."""
    return np.array([[0, *upper_edges_us], [*(edge - 1 for edge in upper_edges_us), 2**62]])


BOUNDS_US = _bounds(UPPER_EDGES_MICROSECONDS)
FINE_BOUNDS_US = _bounds(FINE_EDGES_MICROSECONDS)
_LOG_WIDTH_RATIO = np.log(1.5)
_STEEPEST_SLOPE = 4


def estimate_seconds(
    histograms: Integers,
    percents: Sequence[int],
    bounds_us: Integers,
    longest_us: Integers,
    total_us: Integers,
) -> NDArray[np.float64]:
    """Estimate each percent of each histogram. `longest_us` and `total_us` are of its runs."""
    lines, cumulative = np.arange(len(histograms)), histograms.cumsum(axis=1)
    runs = cumulative[:, -1]
    ranks = -(-np.outer(percents, runs) // 100)
    buckets = (cumulative >= ranks[..., None]).argmax(axis=-1)
    counts = histograms[lines, buckets]
    bottom, top = bounds_us[:, buckets]
    highest = np.minimum(top, longest_us)
    # If one bucket has every run, a high mean shows that they lie near the top of it.
    floor = np.where(counts == runs, 2 * total_us / runs.clip(1) - highest, 0)
    lowest = np.minimum(np.maximum(bottom, floor), highest)
    # n runs cut a bucket into n + 1 gaps, or n where the last of them is known: the longest.
    share = (ranks - cumulative[lines, buckets] + counts) / (counts + (longest_us > top)).clip(1)

    # Runs crowd towards the fuller neighbour: take their density as exponential across the bucket.
    last = histograms.shape[1] - 1
    before = histograms[lines, buckets - 1] * (buckets > 0)
    after = histograms[lines, np.minimum(buckets + 1, last)] * (buckets < last)
    slope = (np.log((after + 1) / (before + 1)) / 2 - _LOG_WIDTH_RATIO) * (before + after > 0)
    slope = slope.clip(-_STEEPEST_SLOPE, _STEEPEST_SLOPE) * (highest - lowest) / (top - bottom)
    slope[abs(slope) < 1e-9] = 1e-9
    position = np.log1p(share * np.expm1(slope)) / slope
    return np.asarray(np.rint(lowest + (highest - lowest) * position.clip(0, 1)) / 1e6)
