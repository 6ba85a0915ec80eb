"""Heap readings take the share of time that the setting gives, by a clock that the test moves."""

import pytest

from histostore.cost import sampler
from histostore.cost.growth import Growth


def run_jobs(monkeypatch, share, runs):
    """Jobs and readings take a millisecond each. Return the readings before each job."""
    milliseconds, readings = 10**7, []

    class Heap:
        def check_speed(self):
            pass

        def bytes_in_use(self):
            nonlocal milliseconds
            milliseconds += 1
            readings[-1] += 1
            return 0

    monkeypatch.setattr(sampler, "Heap", Heap)
    monkeypatch.setattr(sampler, "fill_free_lists", lambda: None)
    for clock in ("perf_counter", "thread_time"):
        monkeypatch.setattr(sampler, clock, lambda: milliseconds / 1000)
    growth = Growth(lambda *_: None, lambda *_: None, skip_first_runs=False)
    own = sampler.HeapSampler(share, growth, lambda: 0, lambda: False, lambda reason: None)
    for _ in range(runs):
        readings.append(0)
        own.start_run("job", "mail")
        milliseconds += 1
    own.abandon()
    return readings


def test_with_a_share_of_one_the_heap_is_read_before_every_run(monkeypatch):
    assert all(run_jobs(monkeypatch, 1, 500))


@pytest.mark.parametrize("share", [0.005, 0.05])
def test_after_the_first_allowance_readings_take_their_share(monkeypatch, share):
    later = run_jobs(monkeypatch, share, 60_000)[20_000:]
    assert sum(later) / (sum(later) + len(later)) == pytest.approx(share, rel=0.05)
