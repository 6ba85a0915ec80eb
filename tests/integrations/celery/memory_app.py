"""Tasks that use memory in the ways that get a child recycled."""

import os

from celery import Celery

from histostore.integrations.celery import instrument
from tests.integrations.heap_readings import note_readings

MB = 1 << 20
app = Celery(broker=os.environ["BROKER_URL"])
instrument(app)
app.task(name="note_readings")(note_readings)
kept = []


@app.task(name="innocent")
def innocent():
    return len(b"x" * (2 * MB))


@app.task(name="spikes")
def spikes():
    return len(b"x" * (200 * MB))


@app.task(name="leaks")
def leaks(megabytes, then_raise=False):
    kept.append(b"x" * int(megabytes * MB))
    if then_raise:
        raise ValueError("after the leak")


@app.task(name="takes")
def takes(megabytes):
    return len(b"x" * (megabytes * MB))
