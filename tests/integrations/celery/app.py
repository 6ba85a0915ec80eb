"""The app that the tests' workers run. The environment chooses how it is instrumented."""

import asyncio
import ctypes
import json
import mmap
import os
import re
import resource
import signal
import sys
import threading
import time

import redis
from celery import Celery, signals
from celery.exceptions import Ignore, Reject
from kombu import Exchange, Queue
from kombu.common import Broadcast

import histostore
from histostore.integrations.celery import instrument

MEGABYTE = 1 << 20


def create_app(broker_url):
    app = Celery("shop", broker=broker_url, set_as_current=False)
    app.conf.update(
        task_queues=[
            Queue("celery"),
            Queue("mail"),
            Queue("feeds", Exchange("news", type="topic"), routing_key="feed.#"),
            Queue("video", Exchange("media"), routing_key="media.video"),
            Broadcast("everyone"),
        ],
        broker_transport_options={"polling_interval": 0.05},
        worker_pool_restarts=True,
        worker_proc_alive_timeout=60,
    )
    return app


app = create_app(os.environ.get("BROKER_URL"))
app.conf.update(json.loads(os.environ.get("APP_SETTINGS", "{}")))
events = redis.Redis.from_url(os.environ.get("EVENTS_URL", "redis://unused"))
kept = []

for options in json.loads(os.environ.get("INSTRUMENT_CALLS", "[]")):
    instrument(app, **options)
if "EXTRA_CODE" in os.environ:
    exec(os.environ["EXTRA_CODE"])


def announce_start(*_):
    events.rpush("started", os.getpid())


@signals.task_postrun.connect
def announce_end(task, **_):
    events.rpush("ended", task.name)


def task(**options):
    options["before_start"] = announce_start
    return lambda function: app.task(name=function.__name__, bind=True, **options)(function)


def is_first_time(request):
    return events.set(f"seen:{request.id}", 1, nx=True)


@app.task(name="report_failure")
def report_failure(request, error, traceback):
    gated()
    time.sleep(0.1)
    raise ConnectionError("nobody to tell")


def hold_memory(megabytes):
    with mmap.mmap(-1, megabytes * MEGABYTE, flags=mmap.MAP_PRIVATE) as pages:
        pages[:: mmap.PAGESIZE] = b"x" * (len(pages) // mmap.PAGESIZE)


@task()
def ok(self, *_):
    pass


@task()
def nap(self, seconds):
    time.sleep(seconds)


@task()
def gated(self):
    while not events.blpop("gate", 1):  # shorter than redis-py's own timeout
        pass


@task(acks_late=True)
def late_nap(self, seconds):
    time.sleep(seconds)


@task()
def fail(self):
    raise ValueError("as planned")


@task(max_retries=2)
def flaky(self, failures, countdown=0):
    if self.request.retries < failures:
        raise self.retry(countdown=countdown)


@task(max_retries=1)
def retry_quietly(self):
    try:
        raise ConnectionRefusedError
    except OSError as error:
        self.retry(exc=error, countdown=0, throw=False)


@task(autoretry_for=[KeyError], max_retries=1, default_retry_delay=0)
def retry_loudly(self):
    raise KeyError


@task()
def skip(self):
    raise Ignore


@task()
def give_up(self, how):
    try:
        raise KeyError
    except KeyError as error:
        if how == "backend":
            self.backend.mark_as_failure(self.request.id, error)
        else:
            self.update_state(state=how, meta={"exc_type": "KeyError", "exc_message": []})
        raise Ignore from None


@task(acks_late=True)
def reject(self, requeue):
    if is_first_time(self.request):
        raise Reject(requeue=requeue)


@task()
def cancelled(self):
    raise asyncio.CancelledError


@task(ignore_result=False)
def unstorable(self):
    return object()


@task()
@histostore.track("an earlier name")
def tracked(self):
    pass


@task()
def outer(self):
    hold_memory(100)
    ok.apply()
    with histostore.track("part"):
        pass


@task()
def burn(self, seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


@task()
def meet(self, barriers={}):  # noqa: B006
    barriers.setdefault("one", threading.Barrier(2)).wait()
    burn(0.05)


@task()
def spike(self, megabytes):
    hold_memory(megabytes)


@task()
def leak(self, size):
    kept.append(bytearray(size))


@task()
def big_result(self, size):
    return ["x" * 1000 + str(number) for number in range(size // 1000)]


@task()
def runaway(self):
    re.match(r"(a+)+b", "a" * 60)


@task()
def stuck(self):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


@task()
def segfault(self):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@task()
def vanish(self):
    os._exit(0)


@task()
def leave(self):
    sys.exit(3)


@task(acks_late=True, reject_on_worker_lost=True)
def die_once(self):
    if is_first_time(self.request):
        os.kill(os.getpid(), signal.SIGKILL)


@task(throws=(KeyError,))
def declined(self):
    raise KeyError


@task()
def sets_outcome(self):
    histostore.current().outcome = "retry"
