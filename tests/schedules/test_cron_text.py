from zoneinfo import ZoneInfo

import pytest

import histostore
from histostore.cron import parse_cron, parse_timezone


@pytest.mark.parametrize(
    ("typed", "clean"),
    [(" @Daily ", "0 0 * * *"), ("0\t9  * * mon-sun", "0 9 * * MON-7"), ("0 9 ? * 7", "0 9 * * 7")],
)
def test_cron_text_is_read_as_people_type_it(typed, clean):
    assert parse_cron(typed) == clean


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("60 * * * *", "bad minute"),
        ("0 24 * * *", "bad hour"),
        ("0 0 30 2 *", "bad day-of-month"),
        ("0 0 * * MONDAY", "bad day-of-week"),
        ("0 0 0 * * *", "five fields"),
        ("@reboot", "five fields"),
    ],
)
def test_bad_cron_text_is_refused_with_its_field(typed, cause):
    with pytest.raises(histostore.QueryError, match=cause):
        histostore.schedule("job", typed)


def test_a_time_zone_is_a_name_in_any_case():
    assert parse_timezone("europe/berlin ") == parse_timezone(ZoneInfo("Europe/Berlin"))
    for typed in ("CEST", "+01:00", "../passwd", "Europe"):
        with pytest.raises(histostore.QueryError, match="such as UTC or Europe/Berlin"):
            parse_timezone(typed)
