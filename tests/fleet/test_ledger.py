from histostore.fleet.ledger import BookedTime, UsageMean
from histostore.storage.fleet_tables import Usage


def test_spans_meet_although_the_clocks_drift():
    booked = BookedTime()
    assert booked.book(110, 10) == (100, 110)
    assert booked.book(120.1, 10) == (110, 120.1)
    assert booked.book(130, 10) == (120.1, 130)


def test_time_that_a_clock_set_back_repeats_is_not_booked_again():
    booked = BookedTime()
    for end in range(110, 1010, 10):
        booked.book(end, 10)
    assert booked.book(105, 10) == (95, 100)
    assert booked.book(115, 10) is None
    assert booked.book(1005, 10) == (1000, 1005)


def test_booking_resumes_at_once_when_a_jump_ahead_is_undone():
    booked = BookedTime()
    booked.book(110, 10)
    assert booked.book(90_000, 10) == (89_990, 90_000)
    assert booked.book(130, 10) == (120, 130)


def test_a_reading_weighs_as_much_as_the_time_that_it_stands_for():
    mean = UsageMean()
    mean.add(3, Usage(memory_bytes=100))
    mean.add(1, Usage(memory_bytes=500, cpu_cores=1))
    assert mean.usage() == Usage(memory_bytes=200, cpu_cores=0.25)
