"""The application that a throughput benchmark runs."""

import asyncio
import importlib
import os
import time

import redis

FRAMEWORK, BROKER_URL = os.environ["BENCHMARK_FRAMEWORK"], os.environ["BENCHMARK_BROKER_URL"]
IS_INSTRUMENTED = "HISTOSTORE_URL" in os.environ

client = redis.Redis.from_url(BROKER_URL)


def no_op():
    pass


def note_time():
    """The first and the last job of a burst. All processes share the monotonic clock."""
    client.rpush("times", time.monotonic())


async def async_no_op(*context):
    pass


async def async_note_time(*context):
    note_time()


if FRAMEWORK == "celery":
    from celery import Celery

    app = Celery("benchmark", broker=BROKER_URL)
    send = {job: app.task(job, name=job.__name__).delay for job in (no_op, note_time)}
elif FRAMEWORK == "rq":
    import rq

    app, queue = None, rq.Queue(connection=client)
    send = {
        job: lambda name=job.__name__: queue.enqueue(f"benchmarks.no_op_app.{name}")
        for job in (no_op, note_time)
    }
elif FRAMEWORK == "dramatiq":
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker

    app = RedisBroker(url=BROKER_URL)
    dramatiq.set_broker(app)
    send = {job: dramatiq.actor(job).send for job in (no_op, note_time)}
elif FRAMEWORK == "huey":
    from huey import RedisHuey

    app = RedisHuey(url=BROKER_URL)
    send = {job: app.task()(job) for job in (no_op, note_time)}
elif FRAMEWORK == "arq":
    from arq.connections import ArqRedis, RedisSettings

    LOGGING_OFF = {"version": 1}
    # One poll takes a whole burst, or the pause between polls would set the rate.
    app = {"functions": [async_no_op, async_note_time], "max_jobs": 1000, "poll_delay": 0.25}
    app["redis_settings"], pool = RedisSettings.from_dsn(BROKER_URL), ArqRedis.from_url(BROKER_URL)
    send = {no_op: lambda: pool.enqueue_job("async_no_op")}
    send[note_time] = lambda: pool.enqueue_job("async_note_time")
elif FRAMEWORK == "taskiq":
    from taskiq_redis import ListQueueBroker

    app = ListQueueBroker(BROKER_URL, socket_timeout=None)
    send = {no_op: app.task(async_no_op).kiq, note_time: app.task(async_note_time).kiq}
else:
    import django
    from django.core.management import call_command

    # This module is the project's settings too.
    SECRET_KEY, USE_TZ = "for the benchmark", True
    INSTALLED_APPS = ["django_tasks_db", *["histostore.integrations.django"] * IS_INSTRUMENTED]
    TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
    _options = {"transaction_mode": "EXCLUSIVE", "init_command": "PRAGMA synchronous=OFF"}
    _database = {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["BENCHMARK_DATABASE"]}
    DATABASES = {"default": _database | {"OPTIONS": _options}}
    tasks = importlib.import_module("django.tasks" if django.VERSION >= (6,) else "django_tasks")
    app, (no_op, note_time) = None, map(tasks.task, (no_op, note_time))
    send = {job: job.enqueue for job in (no_op, note_time)}

if IS_INSTRUMENTED and app is not None:
    importlib.import_module(f"histostore.integrations.{FRAMEWORK}").instrument(app)


def send_burst(size):
    if FRAMEWORK == "django":
        django.setup()
        call_command("migrate", verbosity=0)
    loop = asyncio.new_event_loop()
    for job in (note_time, *[no_op] * (size - 2), note_time):
        time.sleep(0.001)  # arq orders its queue by the millisecond
        if asyncio.iscoroutine(sending := send[job]()):
            loop.run_until_complete(sending)
