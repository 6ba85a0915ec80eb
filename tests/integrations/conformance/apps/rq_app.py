import datetime
import pickle

import redis
import rq

from histostore.integrations import rq as integration
from tests.integrations.conformance import jobs

queue = rq.Queue(jobs.QUEUE, connection=redis.Redis.from_url(jobs.BROKER_URL))
globals().update(jobs.plain_jobs(tracked_as=f"{__name__}.tracked"))


class Options:
    supervisor, ignore = jobs.OPTIONS["supervisor"], jobs.OPTIONS["ignore"]
    name = staticmethod(jobs.name_of)

    def tenant(self, job_class, args, kwargs):
        return jobs.tenant_of(job_class, args, kwargs)


class Worker(Options, integration.Worker):
    pass


class SpawnWorker(Options, integration.SpawnWorker):
    pass


class SimpleWorker(Options, integration.SimpleWorker):
    pass


def store(job, connection, result):
    """RQ itself stores a note in place of such a result."""
    pickle.dumps(result)


def instrument_app():
    """RQ's producers have nothing to call."""


def send(name, *args, **options):
    return queue.enqueue(f"{__name__}.{name}", *args, **options).id


def send_unreadable():
    send("unreadable", jobs.Renamed())
    return "ModuleNotFoundError"


def send_unstorable():
    send("unstorable", on_success=rq.Callback(store))
    return "TypeError"


def send_unregistered():
    send("removed")


def send_later():
    queue.enqueue_in(datetime.timedelta(seconds=jobs.HOUR_SECONDS), f"{__name__}.succeed")


def send_retried():
    send("flaky", retry=rq.Retry(max=1))
