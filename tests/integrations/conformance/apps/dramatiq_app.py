import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import AgeLimit, Retries
from dramatiq.results import Results
from dramatiq.results.backends import StubBackend

from histostore.integrations.dramatiq import instrument
from tests.integrations.conformance import jobs

broker = RedisBroker(url=jobs.BROKER_URL, middleware=[AgeLimit(), Retries(min_backoff=1)])
broker.add_middleware(Results(backend=StubBackend()))
dramatiq.set_broker(broker)
for name, job in jobs.plain_jobs(tracked_as="tracked").items():
    dramatiq.actor(job, actor_name=name, queue_name=jobs.QUEUE, max_retries=int(name == "flaky"))


def instrument_app():
    instrument(broker, **jobs.OPTIONS)


def send(name, *args, delay=None, **options):
    message = dramatiq.Message(jobs.QUEUE, name, args, {}, options)
    return broker.enqueue(message, delay=delay).message_id


def send_unreadable():
    data = b'{"actor_name":"unreadable","args":[],"field_of_a_later_release":1}'
    broker.do_enqueue(jobs.QUEUE, "unreadable", data)
    return "TypeError"


def send_unstorable():
    send("unstorable", store_results=True)
    return "TypeError"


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
