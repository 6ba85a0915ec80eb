import os

from taskiq import BrokerMessage, SimpleRetryMiddleware
from taskiq.kicker import AsyncKicker
from taskiq_redis import ListQueueBroker, RedisAsyncResultBackend

from histostore.integrations.taskiq import instrument
from tests.integrations.conformance import jobs
from tests.integrations.taskiq.awake import keep_awake

broker = ListQueueBroker(jobs.BROKER_URL, queue_name=jobs.QUEUE, socket_timeout=None)
broker.add_middlewares(SimpleRetryMiddleware(default_retry_count=2))
broker.with_result_backend(RedisAsyncResultBackend(jobs.BROKER_URL))
keep_awake(broker)
for name, job in (jobs.async_jobs() if "IS_ASYNC" in os.environ else jobs.plain_jobs()).items():
    broker.register_task(job, name)


def instrument_app():
    instrument(broker, **jobs.OPTIONS)


async def send(name, *args, **labels):
    return (await AsyncKicker(name, broker, labels).kiq(*args)).task_id


async def send_unreadable():
    data = b'{"task_id": "1", "task_name": "unreadable", "args": 7}'
    await broker.kick(BrokerMessage(task_id="1", task_name="unreadable", message=data, labels={}))
    return "ValidationError"


async def send_unstorable():
    await send("unstorable")
    return "PydanticSerializationError"


async def send_unregistered():
    await send("removed")


async def send_retried():
    await send("flaky", retry_on_error=True)


if not jobs.IS_BARE:
    instrument_app()
