"""The application that the Celery benchmark runs. As a script, it queues one burst of tasks."""

import os
import sys

import redis
from celery import Celery

BROKER_URL, QUEUE = os.environ["BENCHMARK_BROKER_URL"], os.environ["BENCHMARK_QUEUE"]

app = Celery("benchmark", broker=BROKER_URL)
app.conf.task_default_queue = QUEUE
broker = redis.Redis.from_url(BROKER_URL)

if "HISTOSTORE_URL" in os.environ:
    from histostore.integrations.celery import instrument

    instrument(app)


@app.task(name="no_op")
def no_op():
    pass


@app.task(name="last")
def last():
    broker.rpush(f"{QUEUE}:done", 1)


if __name__ == "__main__":
    for _ in range(int(sys.argv[1]) - 1):
        no_op.delay()
    last.delay()
