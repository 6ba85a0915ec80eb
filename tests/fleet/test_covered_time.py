from histostore.fleet.usage import CoveredTime, UsageMean
from histostore.storage.schema.fleet_tables import Usage


def test_spans_meet_although_the_clocks_drift():
    covered = CoveredTime()
    assert covered.claim(110, 10) == (100, 110)
    assert covered.claim(120.1, 10) == (110, 120.1)
    assert covered.claim(130, 10) == (120.1, 130)


def test_time_that_a_clock_set_back_repeats_is_not_covered_again():
    covered = CoveredTime()
    for end in range(110, 1010, 10):
        covered.claim(end, 10)
    assert covered.claim(105, 10) == (95, 100)
    assert covered.claim(115, 10) is None
    assert covered.claim(1005, 10) == (1000, 1005)


def test_booking_resumes_at_once_when_a_jump_ahead_is_undone():
    covered = CoveredTime()
    covered.claim(110, 10)
    assert covered.claim(90_000, 10) == (89_990, 90_000)
    assert covered.claim(130, 10) == (120, 130)


def test_a_reading_weighs_as_much_as_the_time_that_it_stands_for():
    mean = UsageMean()
    mean.add(3, Usage(memory_bytes=100))
    mean.add(1, Usage(memory_bytes=500, cpu_cores=1))
    assert mean.usage() == Usage(memory_bytes=200, cpu_cores=0.25)
