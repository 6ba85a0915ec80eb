"""What is declared for Celery beat's entries, as people write them."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import celery
import pytest
from celery.beat import ScheduleEntry
from celery.schedules import crontab

from histostore.integrations.celery.beat import _declared, _plain
from histostore.recording.attempts import Attempts

MIDNIGHT = datetime(2026, 1, 5, tzinfo=ZoneInfo("UTC"))


@pytest.fixture
def app():
    return celery.Celery(set_as_current=False)


def declared(app, name="nightly", **entry):
    entry = ScheduleEntry(name, **{"task": "shop.sync", **entry}, app=app)
    return _declared(_plain(entry), app, Attempts(), "celery")


def first_due(schedule):
    return next(iter(schedule.due_after(MIDNIGHT.timestamp())))


def test_an_entry_that_celery_names_after_its_call_keeps_its_arguments_to_itself(app):
    for arguments in [("token-1",), ("token-2",), ()]:
        key, entry = app._sig_to_periodic_task_entry(60, app.signature("shop.sync", arguments))
        app.conf.beat_schedule[key] = entry
    found = [declared(app, key, **entry) for key, entry in app.conf.beat_schedule.items()]
    assert len({each.definition.name for each in found}) == 3 and "token" not in repr(found)
    assert all(each.definition.name.startswith("shop.sync") for each in found)


def test_a_crontab_with_a_clock_of_its_own_is_due_when_beat_sends_it(app):
    """Whether the clock's zone counts, or the app's, depends on Celery's version."""
    now = MIDNIGHT
    schedule = crontab(0, 20, nowfun=lambda: now.astimezone(ZoneInfo("Asia/Tokyo")))
    entry, ours = ScheduleEntry(schedule=schedule, app=app), declared(app, schedule=schedule)
    due_at = first_due(ours)
    while not entry.is_due()[0]:
        now += timedelta(hours=1)
    assert due_at == now.timestamp()
    assert now.astimezone(ZoneInfo(ours.definition.timezone)).hour == 20


def test_an_entry_with_a_countdown_is_due_after_it(app):
    delayed = declared(app, schedule=crontab(55, 23), options={"countdown": 600})
    assert first_due(delayed) == MIDNIGHT.timestamp() + 300


def test_an_entry_with_a_shadow_has_that_class(app):
    shadowed = declared(app, schedule=60, options={"shadow": "shop.sync_eu"})
    assert shadowed.definition.job_class == "shop.sync_eu"
