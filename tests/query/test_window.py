from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

from histostore.query import window
from histostore.settings import Settings
from histostore.storage.schema.state import State

NOON = datetime(2026, 3, 1, 12, tzinfo=timezone.utc)
NOW = NOON.timestamp() + 7 * 60 + 30


def resolve(settings, period=None, end=None, default=3600):
    return window.resolve(settings, period, end, default, State(NOW, {}, {}))


@pytest.mark.parametrize(
    "period", [None, "", "1h", "1H", " 60m ", "3600", 3600, np.int64(3600), timedelta(hours=1)]
)
def test_an_hour_reaches_from_the_minute_an_hour_ago_to_the_current_one(period):
    steps = resolve(Settings(), period).steps

    assert (steps[0], steps[-1], steps.step) == (NOW - 3630, NOW - 30, 60)


@pytest.mark.parametrize(
    ("period", "end", "step_seconds"),
    [
        ("8h", None, 60),
        ("8h", NOW - 5, 60),
        ("8h 1m", None, 600),
        ("72h", None, 600),
        ("73h", None, 3600),
        ("15d", None, 3600),
        ("1h", NOW - 7 * 86_400, 3600),
        ("1h", NOW - 7 * 3600, 60),
        ("1h", NOW - 7 * 3600 - 60, 600),
    ],
)
def test_the_step_is_a_minute_only_inside_retention(period, end, step_seconds):
    resolved = resolve(Settings(), period, end)

    assert resolved.step_seconds == resolved.tier.step_seconds == step_seconds
    assert resolved.start % step_seconds == 0


@pytest.mark.parametrize("hours_ago", [1, 24])
def test_neighbouring_windows_meet_and_share_no_step(hours_ago):
    end = NOON.timestamp() - hours_ago * 3600
    earlier, later = (resolve(Settings(), "1h", at) for at in (end - 3600, end))

    assert len(later.steps) * later.step_seconds == 3600
    assert earlier.steps[-1] + earlier.step_seconds == later.start
    assert earlier.header()["end"] == later.header()["start"]


@pytest.mark.parametrize("hours_ago", [1, 24, 100])
@pytest.mark.parametrize(("seconds", "offset_seconds"), [(1, 0), (720, 900), (3600, 1), (61, 599)])
def test_a_window_covers_all_that_was_asked_for(hours_ago, seconds, offset_seconds):
    end = NOON.timestamp() - hours_ago * 3600 + offset_seconds
    resolved = resolve(Settings(), seconds, end)

    assert 0 <= end - seconds - resolved.start < resolved.step_seconds
    assert 0 <= resolved.stop - end < resolved.step_seconds


def test_the_default_period_shrinks_to_a_short_retention():
    resolved = resolve(
        Settings(retention=600, trend_retention=600, history_retention=600), default=86_400
    )

    assert (resolved.start, resolved.step_seconds) == (NOW - 630, 60)


@pytest.mark.parametrize(
    "end",
    [
        "2026-03-01T12:00:00Z",
        "2026-03-01t12:00:00.000z",
        " 2026-03-01 12:00 ",
        "2026-03-01 12:00 UTC",
        "2026-03-01T14:00:00+02:00",
        "2026-03-01T14:00:00 02:00",
        "2026-03-01T07:00-05:00",
        str(int(NOON.timestamp())),
        NOON.timestamp(),
        NOON.astimezone(timezone(timedelta(hours=9))),
    ],
)
def test_an_end_is_read_as_people_write_it(end):
    assert resolve(Settings(), end=end).header()["end"] == NOON


@pytest.mark.parametrize(
    "period",
    [
        "soon",
        "0",
        "-1h",
        "nan",
        "inf",
        "1e9",
        "16d",
        "9" * 100_000,
        0,
        float("nan"),
        True,
        np.timedelta64(5, "ns"),
    ],
    ids=lambda period: str(period)[:10],
)
def test_an_unreadable_or_oversized_period_is_refused(period):
    with pytest.raises(ValueError, match=r"^period "):
        resolve(Settings(), period)


@pytest.mark.parametrize(
    "end",
    [
        "yesterday",
        "2026-13-01",
        "0001-01-01T00:00+23:00",
        "9999-12-31T23:59:59Z",
        "9" * 100_000,
        NOW * 1000,
        float("nan"),
        -1,
        NOON.replace(tzinfo=None),
    ],
    ids=lambda end: str(end)[:20],
)
def test_an_unreadable_or_impossible_end_is_refused(end):
    with pytest.raises(ValueError, match=r"^end "):
        resolve(Settings(), end=end)
