import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import AgeLimit, Retries

from histostore.integrations.dramatiq import instrument
from tests.integrations.conformance import jobs

broker = RedisBroker(url=jobs.BROKER_URL, middleware=[AgeLimit(), Retries(min_backoff=1)])
dramatiq.set_broker(broker)
for name, job in jobs.plain_jobs(tracked_as="tracked").items():
    dramatiq.actor(job, actor_name=name, queue_name=jobs.QUEUE, max_retries=int(name == "flaky"))


def instrument_app():
    instrument(broker, **jobs.OPTIONS)


def send(name, *args, delay=None, **options):
    message = dramatiq.Message(jobs.QUEUE, name, args, {}, options)
    return broker.enqueue(message, delay=delay).message_id


def send_unregistered():
    send("removed")


def send_later():
    send("succeed", delay=jobs.HOUR_SECONDS * 1000)


def send_retried():
    send("flaky")


def send_dropped():
    send("dropped", max_age=1)


if not jobs.IS_BARE:
    instrument_app()
