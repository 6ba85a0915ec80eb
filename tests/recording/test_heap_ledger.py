"""How a few samples become a class's total."""

import random

import pytest

from histostore.recording.heap_ledger import Ledger


def booked(growths, sampled_runs):
    """Play a class's runs as the meter does, and return the sum of all that it books."""
    ledger, total = Ledger(), 0
    for run, growth_bytes in enumerate(growths):
        if run in sampled_runs:
            total += ledger.add(growth_bytes)[1]
        else:
            ledger.unmeasured_runs += 1
            total += ledger.per_run_bytes
    return total


@pytest.mark.parametrize("growth_bytes", [1000, -1000])
@pytest.mark.parametrize("sampled_runs", [{0, 1, 2}, {5000, 6000}, range(3, 10_000, 7)], ids=str)
def test_a_steady_class_is_booked_exactly_whichever_runs_are_sampled(growth_bytes, sampled_runs):
    assert booked([growth_bytes] * 10_000, sampled_runs) == growth_bytes * 10_000


@pytest.mark.parametrize("run", [0, 500])
def test_a_growth_seen_once_counts_once(run):
    growths = [0] * 10_000
    growths[run] = 5_000_000

    assert booked(growths, range(0, 10_000, 500)) == 5_000_000


def test_a_leak_in_one_run_out_of_five_is_estimated():
    chance = random.Random(1)
    growths = [10_000 if chance.random() < 0.2 else 0 for _ in range(100_000)]

    assert booked(growths, range(0, 100_000, 50)) == pytest.approx(sum(growths), rel=0.1)


def test_a_cache_that_has_filled_stops_being_charged():
    growths = [1000] * 100 + [0] * 100_000

    assert booked(growths, {0, 1, 2, 3, 50, 99, *range(1000, 100_000, 1000)}) < 101_000


def test_lowering_a_sample_takes_back_what_was_booked_for_the_runs_it_stood_for():
    ledger = Ledger()
    ledger.unmeasured_runs = 100
    total = ledger.add(1000)[1]
    ledger.unmeasured_runs = 100
    entry, owed_bytes = ledger.add(1000)
    assert total + owed_bytes == 202_000

    assert total + owed_bytes + ledger.lower(entry, 1000) == 1000
    assert ledger.per_run_bytes == 0
