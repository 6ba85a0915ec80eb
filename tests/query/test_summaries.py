import random

import numpy as np
import pytest

from histostore.query.summaries import Groups
from tests.query.model import bucket


def estimate(times, percent):
    """From the 26 buckets alone, as older workers record them."""
    histogram = np.bincount([bucket(seconds) for seconds in times], minlength=26)
    columns = {"longest_us": max(times), "total_us": sum(times)}
    columns = {name: np.array([round(seconds * 1e6)]) for name, seconds in columns.items()}
    columns["histograms"] = histogram[None]
    return Groups(np.zeros(1), columns).percentile_seconds(percent)[0, 0]


@pytest.mark.parametrize("seconds", [0, 0.002, 0.020, 0.05, 335, 86_400])
def test_every_percentile_of_one_run_is_that_run(seconds):
    assert [estimate([seconds], percent) for percent in (50, 95, 99)] == [seconds] * 3


def test_a_percentile_in_the_first_bucket_stays_under_20_ms():
    assert estimate([0.001] * 9900 + [60] * 100, 99) < 0.020


@pytest.mark.parametrize("percent", [50, 95, 99])
@pytest.mark.parametrize("median_seconds", [0.1, 0.7, 5])
def test_estimates_for_a_smooth_spread_are_within_a_tenth(median_seconds, percent):
    chance = random.Random(percent)
    times = [median_seconds * chance.lognormvariate(0, 0.8) for _ in range(10_000)]

    assert estimate(times, percent) == pytest.approx(np.percentile(times, percent), rel=0.1)
