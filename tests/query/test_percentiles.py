import math
import random

import pytest

import histostore
from histostore.process.runtime import runtime
from histostore.storage.schema.tables import JOBS
from tests.query.model import bucket
from tests.webui.scenes import flush, minutes_ago


@pytest.mark.parametrize(
    ("times", "p50", "factor"),
    [
        ([600] * 99 + [10_800], 600, 1.5),
        ([10_800] * 100, 10_800, 1),
        ([14_400] * 100, 14_400, 1),
        ([0.0002] * 500 + [0.025], 0.0002, 1.5),
    ],
)
def test_the_median_is_true_in_both_end_buckets(metrics, times, p50, factor):
    for seconds in times:
        histostore.record("Job", seconds)
    flush()
    for period in ("1h", "24h"):
        assert p50 / factor <= metrics.job("Job", period=period).p50_seconds <= p50 * factor


def test_any_percentile_of_any_runs_is_within_one_bucket(metrics):
    chance, runs = random.Random(12), {}
    for number in range(150):
        centres = [10 ** chance.uniform(-4, 4.93) for _ in range(chance.randint(1, 4))]
        spread = chance.choice((0, 0.1, 1))
        times = [
            chance.choice(centres) * chance.lognormvariate(0, spread)
            for _ in range(chance.randint(1, 200))
        ]
        runs[f"Job{number}"] = times = sorted(min(max(each, 1e-4), 86_400) for each in times)
        for seconds in times:
            at = minutes_ago(chance.randint(1, 3))
            histostore.record(
                f"Job{number}", seconds, queue=f"Job{number}", wait_seconds=seconds, at=at
            )
    flush()
    queues = metrics.queues().queues
    assert len(queues) == 150
    for queue in queues:
        times = runs[queue.queue]
        assert queue.max_wait_seconds == pytest.approx(times[-1], abs=1e-6)
        for figure in ("p50", "p95", "p99", "p50_wait", "p95_wait"):
            truth = times[math.ceil(len(times) * int(figure[1:3]) / 100) - 1]
            estimate = getattr(queue, f"{figure}_seconds")
            shares_an_inner_bucket = 0 < bucket(truth) == bucket(estimate) < 25
            assert shares_an_inner_bucket or truth / 1.5 <= estimate <= truth * 1.5


def test_runs_of_older_workers_count_and_borrow_the_fine_buckets(metrics):
    old = {"bucket_0": 90, "total_us": 90 * 2000, "longest_us": 15_000}
    runtime().add_row(JOBS, ("Job", "default"), minutes_ago(1), old)
    for _ in range(10):
        histostore.record("Job", 0.002, at=minutes_ago(1))
    flush()
    job = metrics.job("Job")
    assert (job.successes, job.fine_histogram) == (100, None)
    assert 0.0018 <= job.p50_seconds < 0.0027
