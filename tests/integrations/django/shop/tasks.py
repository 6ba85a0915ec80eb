import asyncio
import os
import time

import django
from django.db import connection

import histostore

if django.VERSION >= (6,):
    from django.tasks import task
else:
    from django_tasks import task


@task
def ok():
    pass


@task
def fail():
    raise ValueError("as planned")


@task
def unstorable():
    return object()


@task
def fail_with_database():
    connection.cursor().execute("DROP TABLE django_tasks_database_dbtaskresult")
    raise ValueError("as planned")


@task
def ping():
    pass


@task
def call(target):
    pass


def name_calls(job_class, args, kwargs):
    return kwargs.get("target")


@task
@histostore.track("an earlier name")
def tracked():
    with histostore.track("step"):
        pass


@task
@histostore.track
async def tracked_async():
    await asyncio.sleep(0)


@task
def hold():
    while not os.path.exists("gate"):
        time.sleep(0.02)


def announce():
    from django_tasks_db.compat import task_finished, task_started

    result = tracked.enqueue()
    task_started.send(type(tracked.get_backend()), task_result=result)
    tracked.call()
    task_finished.send(type(tracked.get_backend()), task_result=result)
