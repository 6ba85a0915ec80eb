"""The application that the Dramatiq tests run. TEST_OPTIONS holds its variations, as JSON."""

import asyncio
import json
import logging
import os
import signal
import threading
import time

import dramatiq
from dramatiq import middleware

import histostore
from histostore.integrations.dramatiq import instrument
from histostore.recording import attempts
from tests.integrations import workloads
from tests.integrations.dramatiq.brokers import make_broker

options = json.loads(os.environ["TEST_OPTIONS"])

if "configure" in options:
    histostore.configure(**options["configure"])
if options.get("faulty"):
    attempts.Run = lambda *_, **__: 1 / 0

broker = make_broker(options["broker"])
if not options.get("without_asyncio"):
    broker.add_middleware(middleware.AsyncIO())
if options.get("without_retries"):
    broker.middleware[:] = [m for m in broker.middleware if not isinstance(m, middleware.Retries)]
dramatiq.set_broker(broker)
for keywords in options.get("instrument", [{}]):
    instrument(broker, **keywords)
if options.get("by_argument"):
    instrument(broker, name=lambda usual, args, _: f"{usual} {args[0]}" if args else None)


@dramatiq.actor
def nap(seconds=0.0):
    time.sleep(seconds)


@dramatiq.actor(actor_name="mail.send", queue_name="mail")
def send_mail():
    pass


@dramatiq.actor(max_retries=0)
def fail():
    raise RuntimeError("as the test asked")


@dramatiq.actor(max_retries=2, min_backoff=10, max_backoff=20)
def fail_every_time():
    raise RuntimeError("as the test asked")


@dramatiq.actor(max_retries=1)
def ask_for_retry(delay_ms):
    raise dramatiq.Retry(delay=delay_ms)


@dramatiq.actor(max_retries=2, min_backoff=10, max_backoff=20)
def locked_out():
    raise dramatiq.RateLimitExceeded("as a limiter does")


@dramatiq.actor(throws=KeyError)
def give_up():
    raise KeyError


@dramatiq.actor
def skip():
    raise middleware.SkipMessage


@dramatiq.actor(max_age=1)
def stale():
    pass


@dramatiq.actor(time_limit=100, max_retries=0)
def overrun():
    while True:
        time.sleep(0.01)


@dramatiq.actor
async def burn_async(cpu_seconds):
    await asyncio.sleep(0)
    workloads.burn(cpu_seconds)


class ReadyWatch(logging.Handler):
    ready = threading.Event()

    def emit(self, record):
        if "Worker process is ready" in record.getMessage():
            self.ready.set()


logging.getLogger("dramatiq").addHandler(ReadyWatch())


@dramatiq.actor
def die():
    # Any sooner, and it could die holding a lock that Dramatiq's main process is waiting for.
    ReadyWatch.ready.wait()
    os.kill(os.getpid(), signal.SIGKILL)


@dramatiq.actor
@histostore.track("an earlier name")
def tracked():
    pass


@dramatiq.actor
def touch(path):
    open(path, "w").close()


for body in (workloads.burn, workloads.spike, workloads.leak, workloads.hold):
    dramatiq.actor(body)
