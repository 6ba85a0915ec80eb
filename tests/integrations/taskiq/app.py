import asyncio
import os
import sys
import threading
import time
from pathlib import Path

from taskiq import Context, ScheduleSource, SmartRetryMiddleware, TaskiqDepends, TaskiqMiddleware
from taskiq.exceptions import NoResultError
from taskiq.kicker import AsyncKicker
from taskiq_redis import ListQueueBroker, RedisStreamBroker

import histostore
from histostore.integrations.taskiq import instrument
from tests.integrations import other_tools
from tests.integrations.conformance import jobs
from tests.integrations.taskiq.awake import keep_awake


class Nowhere(ScheduleSource):
    async def get_schedules(self):
        return []

    async def add_schedule(self, schedule):
        pass


class Gate(TaskiqMiddleware):
    def pre_send(self, message):
        if "stamp" in message.labels:
            message.labels["histostore_sent_at"] = message.labels["stamp"]
        return message

    def pre_execute(self, message):
        if "gate" in message.labels:
            raise {"drop": NoResultError, "break": OSError}[message.labels["gate"]]
        return message


def notice_frame_reading(event, arguments):
    is_frame = event == "object.__getattr__" and arguments[1] == "ag_frame"
    if is_frame and arguments[0].__name__ == "listen":
        print("listen() was looked into from", threading.current_thread().name)


if "ON_STREAM" in os.environ:
    sys.addaudithook(notice_frame_reading)
kind = RedisStreamBroker if "ON_STREAM" in os.environ else ListQueueBroker
broker = kind(jobs.BROKER_URL, queue_name="shop", socket_timeout=None)
other_tools.around(lambda: instrument(broker), broker)
broker.add_middlewares(Gate(), SmartRetryMiddleware(schedule_source=Nowhere()))
keep_awake(broker)

for name in ("succeed", "hold", "die", "fail"):
    broker.register_task(jobs.async_jobs()[name], name)
for name in ("dropped", "refused", "absurd", "garbled"):
    broker.register_task(jobs.async_jobs()["succeed"], name)
CONTEXT = TaskiqDepends()


@broker.task("hold_thread")
def hold_thread(name):
    jobs.hold(name)


@broker.task("plain")
def plain():
    pass


@broker.task("tracked")
@histostore.track("tracked")
def tracked():
    pass


@broker.task("scheduled", retry_on_error=True)
async def scheduled():
    raise KeyError


@broker.task("requeued")
async def requeued(context: Context = CONTEXT):
    if "X-Taskiq-requeue" not in context.message.labels:
        await context.requeue()


@broker.task("rejected")
async def rejected(context: Context = CONTEXT):
    context.reject()


@broker.task("silent")
async def silent():
    raise NoResultError


@broker.task("slow", timeout=0.05)
async def slow():
    await asyncio.Event().wait()


@broker.task("slow_thread", timeout=0.05)
def slow_thread():
    jobs.hold("slow")


def no_database():
    raise OSError


DATABASE = TaskiqDepends(no_database)


@broker.task("dependent")
def dependent(database=DATABASE):
    Path("never").touch()


async def send(*names, args=(), sent_ago=None, **labels):
    await broker.startup()
    labels |= {} if sent_ago is None else {"stamp": str(time.time() - sent_ago)}
    for name in names:
        task = await AsyncKicker(name, broker, broker.find_task(name).labels | labels).kiq(*args)
    return task.task_id
