from huey import RedisHuey

from histostore.integrations.huey import instrument
from tests.integrations.conformance import jobs

huey = RedisHuey(jobs.QUEUE, url=jobs.BROKER_URL)
tasks = {name: huey.task(name=name)(job) for name, job in jobs.plain_jobs().items()}


def instrument_app():
    instrument(huey, **jobs.OPTIONS)


def send(name, *args, **options):
    return tasks[name](*args, **options).id


def send_unreadable():
    send("unreadable", jobs.Renamed())
    return "ModuleNotFoundError"


def send_unstorable():
    send("unstorable")
    return "TypeError"


def send_unregistered():
    huey.task(name="removed")(jobs.succeed)()


def send_later():
    tasks["succeed"].schedule(delay=jobs.HOUR_SECONDS)


def send_retried():
    send("flaky", retries=1)


def send_dropped():
    send("dropped", expires=0.001)


if not jobs.IS_BARE:
    instrument_app()
