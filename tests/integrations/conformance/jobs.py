"""The jobs and the options of every framework's application."""

import asyncio
import functools
import importlib
import logging
import os
import signal
import threading
import time
from pathlib import Path

import histostore
from tests.integrations import workloads

QUEUE = "shop"
BROKER_URL = os.environ.get("BROKER_URL")
IS_BARE = "IS_BARE" in os.environ
HOUR_SECONDS = 3600


def succeed():
    pass


def unstamped():
    logging.getLogger("shop").error("the mail server refused")


def ignored():
    pass


def wrapper(kind):
    pass


def tracked():
    pass


def dropped():
    pass


def fail():
    raise ValueError("no such order")


def flaky():
    raise KeyError("not yet")


def costly():
    workloads.burn(0.02)


def overlapping():
    workloads.burn(0.02)


def hold(name):
    Path(name).touch()
    while not Path("go").exists():
        time.sleep(0.02)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def unreadable(argument):
    pass


def unstorable():
    return threading.Lock()


class Renamed:
    """An argument whose class the worker no longer has."""

    def __reduce__(self):
        return importlib.import_module, ("renamed",)


def name_of(job_class, args, kwargs):
    return f"wrapped.{args[0]}" if job_class.endswith("wrapper") else None


def tenant_of(job_class, args, kwargs):
    return f"{args[0]} ltd" if job_class.endswith("wrapper") else None


OPTIONS = {"supervisor": "workers", "ignore": "*ignored", "name": name_of, "tenant": tenant_of}
_BODIES = succeed, unstamped, ignored, wrapper, dropped, fail, flaky, costly, overlapping, hold, die
_BODIES += unreadable, unstorable


def plain_jobs(tracked_as=None):
    jobs = {body.__name__: body for body in _BODIES}
    return jobs | {"tracked": histostore.track(tracked_as)(tracked)}


def async_jobs(leading_arguments=0):
    def as_coroutine(body):
        async def job(*args):
            return body(*args[leading_arguments:])

        return functools.wraps(body)(job)

    async def hold(*args):
        Path(args[-1]).touch()
        while not Path("go").exists():
            await asyncio.sleep(0.02)

    jobs = {body.__name__: as_coroutine(body) for body in _BODIES}
    return jobs | {"hold": hold, "tracked": histostore.track(as_coroutine(tracked))}
