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


def read(server):
    reader = schedules.RqSchedules(rq.Worker(["default"], connection=server.client), Attempts())
    reader.redis = server.client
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
