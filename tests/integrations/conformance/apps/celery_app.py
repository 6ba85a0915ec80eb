from celery import Celery

from histostore.integrations.celery import instrument
from tests.integrations.conformance import jobs

app = Celery("shop", broker=jobs.BROKER_URL, backend="cache+memory://")
app.conf.accept_content = ["json", "pickle"]
app.conf.task_default_queue = jobs.QUEUE
for name, job in jobs.plain_jobs(tracked_as="tracked").items():
    app.task(job, name=name, autoretry_for=[KeyError], max_retries=1, default_retry_delay=0)


def instrument_app():
    instrument(app, **jobs.OPTIONS)


def send(name, *args, **options):
    return app.send_task(name, args, **options).id


def send_unreadable():
    send("unreadable", jobs.Renamed(), serializer="pickle")
    return "ModuleNotFoundError"


def send_unstorable():
    send("unstorable")
    return "EncodeError"


def send_unregistered():
    send("removed")


def send_later():
    send("succeed", countdown=jobs.HOUR_SECONDS)


def send_retried():
    send("flaky")


def send_dropped():
    send("dropped", expires=0.001)


if not jobs.IS_BARE:
    instrument_app()
