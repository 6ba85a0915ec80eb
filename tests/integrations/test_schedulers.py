"""Each scheduler for real: its schedules are found, and only what it sends counts."""

import signal
import subprocess
import sys
import textwrap
from datetime import timezone
from zoneinfo import ZoneInfo

import pytest
import rq

import histostore
from tests.support.waiting import wait_until

CELERY = """
    import os
    from celery import Celery
    from celery.schedules import crontab
    from histostore.integrations.celery import instrument

    app = Celery("shop", broker=os.environ["BROKER_URL"])
    app.conf.timezone = "Asia/Tokyo"
    app.conf.beat_max_loop_interval = 0.2
    app.conf.beat_schedule = {
        "often": {"task": "sync", "schedule": 1},
        "first-monday": {"task": "sync", "schedule": crontab(0, 6, 1, "1-7")},
    }
    instrument(app)

    @app.task(name="sync")
    def sync(): ...
"""
DJANGO_SETTINGS = """
    SECRET_KEY, USE_TZ, INSTALLED_APPS = "test", True, ["django_celery_beat"]
    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "beat.sqlite"}}
"""
CELERY_WORKER = "-m celery -A shop worker -c 1 --without-mingle --without-gossip"


class Shop:
    def __init__(self, deployment, configure):
        configure(alerts="missed=1s")
        self.metrics, self.start, self.deployment = (
            histostore.Metrics(),
            deployment.worker,
            deployment,
        )
        deployment.env["PYTHONPATH"] += f":{deployment.folder}"

    def write(self, source, name="shop"):
        (self.deployment.folder / f"{name}.py").write_text(textwrap.dedent(source))

    def run(self, *arguments):
        subprocess.run(
            [sys.executable, *arguments],
            env=self.deployment.env,
            cwd=self.deployment.folder,
            check=True,
        )

    def schedules(self):
        return {each.name: each for each in self.metrics.schedules().schedules}

    def when(self, name, state):
        def schedule():
            found = self.schedules().get(name)
            return found if found and found.state == state else None

        return wait_until(schedule, f"{name} to be {state}", timeout=60)

    def missed(self):
        return [each.subject for each in self.metrics.problems().problems if each.kind == "missed"]

    def wait_for_missed(self, subject):
        wait_until(lambda: self.missed() == [subject], f"only {subject} to be missed", timeout=60)


@pytest.fixture
def shop(deployment, configure):
    return Shop(deployment, configure)


@pytest.mark.parametrize(
    ("source", "scheduler"),
    [
        ("celery", "celery.beat:PersistentScheduler"),
        ("redbeat", "redbeat:RedBeatScheduler"),
        ("django-celery-beat", "django_celery_beat.schedulers:DatabaseScheduler"),
    ],
)
def test_celery_beat(shop, source, scheduler):
    shop.write(CELERY)
    if source == "django-celery-beat":
        shop.write(DJANGO_SETTINGS, "project")
        shop.deployment.env["DJANGO_SETTINGS_MODULE"] = "project"
        shop.run("-m", "django", "migrate", "-v0")
    shop.start(CELERY_WORKER)
    shop.wait_for_missed("celery-beat")

    beat = shop.start(f"-m celery -A shop beat -S {scheduler}")
    often = shop.when("often", "ok")
    assert (often.job_class, often.queue, often.schedule) == ("sync", "celery", "every 1 s")
    wait_until(lambda: shop.schedules()["first-monday"].source == source, "beat's own word")
    monthly = shop.schedules()["first-monday"]
    due = monthly.next_due_at.astimezone(ZoneInfo("Asia/Tokyo"))
    assert (due.weekday(), due.hour, due.day <= 7) == (0, 6, True)
    assert (monthly.state, monthly.timezone, monthly.recent) == ("new", "Asia/Tokyo", ())

    if source == "django-celery-beat":
        disable = "PeriodicTask.objects.filter(name='first-monday').update(enabled=False)"
        shop.run(
            "-m", "django", "shell", "-c", f"from django_celery_beat.models import *; {disable}"
        )
        wait_until(lambda: "first-monday" not in shop.schedules(), "the disabled one to go")
    beat.stop(signal.SIGKILL)
    shop.wait_for_missed("celery-beat")
    runs = shop.metrics.job("sync").executions
    shop.run("-m", "celery", "-A", "shop", "call", "sync")
    wait_until(lambda: shop.metrics.job("sync").executions > runs, "the run by hand")
    assert shop.missed() == ["celery-beat"]


def test_a_scheduled_task_that_kills_its_child_has_failed(shop, configure):
    configure()  # with the default limit, since a late start is missed and the pool falls behind
    shop.metrics = histostore.Metrics()
    shop.write(CELERY.replace("...", "os.kill(os.getpid(), 9)"))
    shop.start(f"{CELERY_WORKER} --beat")
    assert shop.when("often", "failed").last_success_at is None
    assert ("failing", "sync") in [(p.kind, p.subject) for p in shop.metrics.problems().problems]


def test_rq_cron(shop):
    url = shop.deployment.broker.url
    shop.write("def sync(): ...\ndef report(): ...")
    shop.write(
        """
        import shop
        from rq import cron
        cron.register(shop.sync, "default", interval=1, name="often")
        cron.register(shop.report, "default", cron="0 3 1 1 *")
        """,
        "crontab",
    )
    cron = shop.start(f"-m rq.cli cron crontab.py -u {url}", TZ="Asia/Tokyo")
    shop.start(f"-m rq.cli worker -u {url} -w histostore.integrations.rq.Worker")
    assert shop.when("often", "ok").job_class == "shop.sync"
    due = shop.when("shop.report", "new").next_due_at
    assert (due.month, due.day, due.hour) == (12, 31, 18)
    cron.stop()
    shop.wait_for_missed("rq-cron")


def test_rq_reads_schedules_after_a_jobs_module_has_called_configure(shop):
    url = shop.deployment.broker.url
    shop.write("import histostore\nhistostore.configure()\ndef sync(): ...")
    queue = rq.Queue(connection=shop.deployment.broker.client)
    queue.enqueue("shop.sync")
    shop.start(f"-m rq.cli worker -u {url} -w histostore.integrations.rq.SimpleWorker")
    wait_until(lambda: queue.finished_job_registry.count, "the first job", timeout=60)
    job = queue.create_job("shop.sync", meta={"interval": 3600})
    job.save()
    queue.connection.zadd("rq:scheduler:scheduled_jobs", {job.id: 2**32})
    shop.when("shop.sync", "new")


def test_a_celery_worker_follows_a_configure_that_comes_after_its_start(shop, namespace):
    shop.deployment.env["HISTOSTORE_NAMESPACE"] = f"{namespace}:early"
    shop.write(f"""{CELERY}
    import histostore
    from celery.signals import worker_ready

    @worker_ready.connect
    def move(**_):
        histostore.configure(namespace={namespace!r}, insights=False)
    """)
    shop.start(CELERY_WORKER, HISTOSTORE_INSIGHTS="0")
    wait_until(lambda: shop.metrics.now().workers, "the worker", timeout=60)
    wait_until(lambda: shop.metrics.backlog().queues, "its queue", timeout=60)
    wait_until(shop.schedules, "its schedules", timeout=60)


def test_a_schedule_whose_jobs_are_ignored_under_their_new_name_is_left_out(shop):
    options = "ignore='health', name=lambda usual, args, _: args[0] if args else None"
    source = CELERY.replace("instrument(app)", f"instrument(app, {options})")
    shop.write(source.replace('"schedule": 1}', '"schedule": 1, "args": ["health"]}'))
    shop.start(CELERY_WORKER)
    assert list(wait_until(shop.schedules, "the schedules", timeout=60)) == ["first-monday"]


@pytest.mark.rq_scheduler
def test_rq_scheduler(shop):
    url = shop.deployment.broker.url
    shop.write(f"""
        import datetime, redis, rq_scheduler
        def sync(): ...
        def report(): ...
        if __name__ == "__main__":
            import shop
            scheduler = rq_scheduler.Scheduler(connection=redis.Redis.from_url({url!r}))
            now = datetime.datetime.now(datetime.timezone.utc)
            scheduler.schedule(now - datetime.timedelta(hours=1), shop.sync, interval=1)
            scheduler.cron("0 3 1 1 *", shop.report)
            scheduler.enqueue_at(now + datetime.timedelta(1), print)
            scheduler.connection.zadd(scheduler.scheduled_jobs_key, {{"orphan": 2**32}})
    """)
    shop.run("shop.py")
    shop.start(f"-m rq.cli worker -u {url} -w histostore.integrations.rq.SimpleWorker")
    shop.wait_for_missed("rq-scheduler")
    shop.start(f"-m rq_scheduler.scripts.rqscheduler --url {url} -i 0.2")
    assert shop.when("shop.sync", "ok").source == "rq-scheduler"
    assert {name: each.schedule for name, each in shop.schedules().items()} == {
        "shop.report": "0 3 1 1 *",
        "shop.sync": "every 1 s",
    }
    assert shop.deployment.broker.client.zscore("rq:scheduler:scheduled_jobs", "orphan")


@pytest.mark.parametrize("storage", ["RedisStorage", "MovingStorage"])
def test_huey(shop, storage):
    shop.deployment.env["STORAGE"] = storage
    shop.write("""
        import os
        from huey import Huey, crontab
        from huey.storage import RedisStorage
        from histostore.integrations.huey import instrument

        class MovingStorage(RedisStorage):
            schedule_enqueues = True  # so Huey never reads the schedule

            def add_to_schedule(self, data, ts, priority=None):
                super().add_to_schedule(data, ts)

            def enqueue_scheduled(self, ts):
                for data in (due := self.read_schedule(ts)):
                    self.enqueue(data)
                return due

        storage = globals()[os.environ["STORAGE"]]
        huey = Huey("shop", storage_class=storage, url=os.environ["BROKER_URL"])
        instrument(huey)

        @huey.periodic_task(crontab(), retries=1, retry_delay=0.1)
        def broken(): 1 / 0

        @huey.periodic_task(lambda at: (at.hour, at.minute) == (LATER, 7))
        def nightly(): ...

        LATER = (int(os.environ["HOUR"]) + 12) % 24
    """)
    hour = shop.metrics.now().at.astimezone(timezone.utc).hour
    shop.deployment.env["HOUR"] = str(hour)
    shop.run("-c", "import shop; shop.nightly()")
    shop.start("-m huey.bin.huey_consumer shop.huey")
    assert shop.when("shop.broken", "failed").schedule is None
    assert shop.metrics.job("shop.nightly").successes == 1
    nightly = shop.when("shop.nightly", "new")
    assert (nightly.next_due_at.hour, nightly.next_due_at.minute) == ((hour + 12) % 24, 7)
    shop.run("-c", "import shop; shop.broken.revoke()")
    wait_until(lambda: list(shop.schedules()) == ["shop.nightly"], "the revoked one to go")


@pytest.mark.arq
def test_arq(shop):
    shop.write("""
        import datetime, os
        from arq import cron
        from arq.connections import RedisSettings
        from histostore.integrations.arq import instrument

        async def sync(ctx): ...
        async def report(ctx): ...

        @instrument
        class Settings:
            redis_settings = RedisSettings.from_dsn(os.environ["BROKER_URL"])
            timezone = datetime.timezone(datetime.timedelta(hours=9))
            cron_jobs = [
                cron(sync, second=set(range(0, 60, 2))),
                cron(report, month=1, day=1, hour=3, minute=0),
            ]
    """)
    worker = shop.start("-m arq shop.Settings")
    assert shop.when("cron:sync", "ok").job_class == "cron:sync"
    due = shop.when("cron:report", "new").next_due_at
    assert (due.month, due.day, due.hour) == (12, 31, 18)
    worker.stop()
    shop.wait_for_missed("arq-cron")


@pytest.mark.parametrize("command", ["-m taskiq scheduler shop:scheduler", "-m shop"])
def test_taskiq(shop, command):
    shop.write("""
        import os
        from taskiq import TaskiqScheduler
        from taskiq.schedule_sources import LabelScheduleSource
        from taskiq_redis import ListQueueBroker
        from histostore.integrations.taskiq import instrument

        broker = ListQueueBroker(os.environ["BROKER_URL"], socket_timeout=None)
        instrument(broker)
        scheduler = TaskiqScheduler(broker, [LabelScheduleSource(broker)])

        nightly = {"cron": "7 3 * * *", "cron_offset": "Asia/Tokyo"}

        @broker.task("sync", schedule=[{"interval": 1}, nightly])
        async def sync(): ...

        if __name__ == "__main__":
            import asyncio, taskiq.api
            asyncio.run(taskiq.api.run_scheduler_task(scheduler))
    """)
    shop.start("-m taskiq worker shop:broker --workers 1")
    scheduler = shop.start(command)
    assert shop.when("sync (every 1 s)", "ok").job_class == "sync"
    due = shop.schedules()["sync (7 3 * * *)"].next_due_at
    assert (due.hour, due.minute) == (18, 7)
    scheduler.stop(signal.SIGKILL)
    shop.wait_for_missed("taskiq-scheduler")
