"""A year on a fake clock. What is due is worked out apart from the code under test."""

import random
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import celery
from celery.schedules import crontab

from histostore.integrations.celery.beat import _declared, _Entry
from histostore.recording.attempts import Attempts

YEAR = 365 * 86_400
# Cron text, and the same as a rule of the local day, hour and minute.
CRON_LINES = {
    ("30 2 * * *", "Europe/Berlin"): (lambda day: True, 2, 30),
    ("30 1 * * SAT-SUN", "America/New_York"): (lambda day: day.weekday() >= 5, 1, 30),
    ("0 9 * * MON-FRI", "America/New_York"): (lambda day: day.weekday() < 5, 9, 0),
    ("15 2 * * 7", "Australia/Sydney"): (lambda day: day.weekday() == 6, 2, 15),
    ("0 6 1-7 * 1", "Australia/Sydney"): (lambda day: day.day <= 7 or day.weekday() == 0, 6, 0),
    ("@monthly", "Europe/Berlin"): (lambda day: day.day == 1, 0, 0),
}
CELERY_ENTRIES = [
    ({"minute": 30, "hour": 2}, "Europe/Berlin"),
    ({"minute": "*/30", "hour": "1-3", "day_of_week": "sun"}, "America/New_York"),
    ({"minute": 0, "hour": 6, "day_of_month": "1-7", "day_of_week": 1}, "Australia/Sydney"),
    (timedelta(hours=36), "Europe/Berlin"),
]


def sent_by_cron(zone, is_day, hour, minute, start):
    for offset in range(-1, 367):
        day = datetime.fromtimestamp(start, zone).date() + timedelta(offset)
        local = datetime(day.year, day.month, day.day, hour, minute, tzinfo=zone)
        if local.astimezone(timezone.utc).astimezone(zone).hour != hour:
            local = local.replace(hour=hour + 1, minute=0)  # the clocks skipped it
        if is_day(day) and start < local.timestamp() < start + YEAR:
            yield local.timestamp()


def sent_by_beat(app, timing, start):
    """Tick as beat does."""
    now = last = start

    def clock():
        return datetime.fromtimestamp(now, app.timezone)

    schedule = crontab(**timing) if isinstance(timing, dict) else celery.schedules.schedule(timing)
    schedule.app, schedule.nowfun = app, clock
    while now < start + YEAR:
        is_due, wait_seconds = schedule.is_due(datetime.fromtimestamp(last, app.timezone))
        if is_due:
            yield (last := now)
        now += min(max(wait_seconds, 0.01), 6 * 3600)


def test_a_year_has_no_false_miss_and_every_run_that_is_left_out_is_found(world):
    start, sendings, declared = world.now, [], []
    for (cron, zone), rule in CRON_LINES.items():
        world.declare_cron(cron, cron, zone)
        sendings += [(at, cron) for at in sent_by_cron(ZoneInfo(zone), *rule, start)]
    world.now += 1
    for number, (timing, zone) in enumerate(CELERY_ENTRIES):
        app = celery.Celery(set_as_current=False)
        app.conf.timezone = zone
        schedule = crontab(**timing) if isinstance(timing, dict) else timing
        entry = _Entry(f"entry {number}", f"task{number}", schedule, (), {}, {})
        declared.append(_declared(entry, app, Attempts(), "celery"))
        sendings += [(at, entry.name) for at in sent_by_beat(app, timing, world.now)]
    declare, chance, down, left_out = world.declarer(declared), random.Random(5), {}, 0
    declare()

    steps = [(at, name, chance.random() < 0.04) for at, name in sendings]
    steps += [(at + 311, "", False) for at, _, is_left_out in steps if is_left_out]
    steps += [(start + day * 86_400 + 777, "", False) for day in range(365)]
    for world.now, name, is_left_out in sorted(steps):
        if is_left_out:
            down.setdefault(name, world.now)
            left_out += 1
        elif name:
            world.run(name)
            down.pop(name, None)
        else:
            declare()
            found = {
                subject: each.since.timestamp() for (_, subject), each in world.problems().items()
            }
            expected = {name: int(at) for name, at in down.items() if world.now > at + 310}
            assert found == expected, datetime.fromtimestamp(world.now, timezone.utc)
    assert len(sendings) > 1700 and left_out > 50
