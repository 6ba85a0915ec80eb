"""What a worker makes of the records that RQ's schedulers leave in Redis."""

import time
from datetime import datetime, timedelta, timezone

import pytest
import rq

from histostore.integrations.rq import schedules
from histostore.recording.attempts import Attempts


def sync(*arguments): ...


class Renamed:
    def __reduce__(self):
        return getattr, (int, "no longer there")


class Watched:
    loads = 0

    def __reduce__(self):
        return Watched.load, ()

    @classmethod
    def load(cls):
        cls.loads += 1


def read(server, name=None):
    (attempts := Attempts()).set_options(None, None, name)
    reader = schedules.RqSchedules(rq.Worker(["default"], connection=server.client), attempts)
    reader._redis = server.client
    return reader._read()


@pytest.mark.skipif(not schedules._HAS_CRON, reason="new in RQ 3.1")
def test_a_cron_that_was_killed_promises_nothing_once_another_has_started(server):
    now = datetime.now(timezone.utc).replace(microsecond=0)
    for name, started_at in (("new", now), ("killed", now - timedelta(minutes=59))):
        cron = schedules.CronScheduler(server.client, name=name)
        cron.created_at, cron.config_file = started_at, "crontab.py"
        cron.register(sync, "default", interval=3600).set_enqueue_time(started_at)
        cron.register_birth()
    [hourly] = read(server)["rq-cron:crontab.py"]
    assert hourly.due_after(0) == [now.timestamp() + 3600]


def test_a_repeating_job_that_cannot_be_loaded_hides_no_schedule(server):
    queue = rq.Queue(connection=server.client)
    for function, arguments in ((sync, [Renamed()]), (read, [])):
        job = queue.create_job(function, arguments, meta={"interval": 60})
        job.save()
        server.client.zadd("rq:scheduler:scheduled_jobs", {job.id: time.time()})
    names = {each.definition.name for each in read(server)["rq-scheduler"]}
    assert names == {f"{__name__}.sync", f"{__name__}.read"}


@pytest.mark.parametrize(
    ("name", "description", "job_class", "loads"),
    [
        (None, None, f"{__name__}.sync", 0),
        (None, "Every minute", f"{__name__}.sync", 1),
        (lambda usual, args, kwargs: args[0], None, "eu", 1),
    ],
)
def test_a_repeating_job_is_unpickled_only_if_nothing_else_names_it(
    server, name, description, job_class, loads
):
    queue, Watched.loads = rq.Queue(connection=server.client), 0
    job = queue.create_job(sync, ["eu", Watched()], meta={"interval": 60}, description=description)
    job.save()
    server.client.zadd("rq:scheduler:scheduled_jobs", {job.id: time.time()})
    [found] = read(server, name)["rq-scheduler"]
    assert (found.definition[:2], Watched.loads) == ((f"{__name__}.sync", job_class), loads)
