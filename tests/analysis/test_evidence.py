import math

import numpy as np
import pytest

from histostore.analysis import evidence
from histostore.analysis.evidence import Evidence, Sample
from histostore.analysis.tails import hypergeometric, normal_tail, student_tail
from histostore.buckets import BUCKET_COUNT, bucket_of


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 29, 58])
@pytest.mark.parametrize("score", [0.5, 2, 5])
def test_students_tail_is_the_integral_of_its_density(score, degrees):
    points = (np.arange(100_000) + 0.5) * score / 100_000
    scale = math.gamma((degrees + 1) / 2) / math.gamma(degrees / 2) / math.sqrt(degrees * math.pi)
    density = scale * (1 + points**2 / degrees) ** (-(degrees + 1) / 2)
    assert student_tail(score, degrees) == pytest.approx(0.5 - density.mean() * score, rel=1e-4)


def test_the_normal_tail_has_its_known_value():
    assert normal_tail(1.959964) == pytest.approx(0.025)


def test_the_failure_test_agrees_with_counting_the_ways():
    def chance(failed_after):
        ways = math.comb(32, failed_after) * math.comb(368, 200 - failed_after)
        return ways / math.comb(400, 200)

    before, after = (Sample(np.array([200.0]), np.array([failed])) for failed in (2.0, 30.0))
    expected = chance(30) / 2 + chance(31) + chance(32)
    assert evidence.failure_test(before, after).rose == pytest.approx(expected)


def test_a_billion_runs_need_no_billion_terms():
    counts, chances = hypergeometric(10**9, 10**8, 5 * 10**8)
    assert len(counts) < 10**6
    assert counts @ chances == pytest.approx(5 * 10**7)


def test_no_set_of_runs_has_more_variance_than_its_ceiling():
    random = np.random.default_rng(3)
    for _ in range(300):
        runs = random.lognormal(random.uniform(-8, 6), random.uniform(0, 2), random.integers(1, 99))
        runs = runs.round(6)
        histogram = np.bincount([bucket_of(each) for each in runs], minlength=BUCKET_COUNT)
        ceiling = evidence.variance_ceiling(histogram.astype(float), runs.sum(), runs.max())
        assert runs.var() * (1 - 1e-9) - 1e-12 <= ceiling <= runs.max() ** 2 / 4 + 1e-12


def test_only_tests_that_could_raise_an_alarm_share_the_budget():
    able, unable = (Evidence(), 1.0), (Evidence(best_possible=0.1), 1.0)
    assert evidence.threshold([able] * 10 + [unable] * 90, 0.02) == pytest.approx(0.002)
    borderline = (Evidence(best_possible=0.0015), 1.0)
    assert evidence.threshold([able] * 10 + [borderline] * 90, 0.02) < 0.0015
