"""``histostore probe``: measures the queues without being a worker."""

import importlib
import os
import sys
from functools import reduce
from typing import Any

import click

from histostore.cli.options import DESTINATION, configure_writer
from histostore.cli.stopping import StopRequest
from histostore.cli.terminal import format_destination, warn_if_unreachable
from histostore.process.live import Broker
from histostore.process.queue_sampler import QueueSampler
from histostore.process.runtime import runtime


@click.command(params=[*DESTINATION])
@click.argument("target", metavar="MODULE:OBJECT")
def probe(target: str, url: str | None, namespace: str | None) -> None:
    """Measure the queues, for a fleet that scales to zero.

    OBJECT is what `instrument` is given: a Celery app, a Dramatiq or taskiq broker, a Huey
    instance or arq's WorkerSettings. For RQ it is the Redis connection or a queue, and for
    Django's tasks django-tasks-db's backend. A configure() in MODULE outranks the environment.
    Runs until Ctrl-C or SIGTERM.
    """
    stop = StopRequest()
    broker = _broker_of(_load(target), target)
    # After the import, since the application may call configure().
    configure_writer(url, namespace)
    own = runtime()
    if not (own.settings.enabled and own.settings.live):
        raise click.ClickException("HISTOSTORE_ENABLED or HISTOSTORE_LIVE is off; turn it on.")
    warn_if_unreachable(own.settings)
    sampler = QueueSampler(own.settings, broker, own.add_row)
    sampler.start()
    click.echo(f"Measuring the queues of {target}, for {format_destination(own.settings)}.")
    while not stop.wait():
        pass
    sampler.stop()


def _load(target: str) -> object:
    module_name, _, path = target.strip().partition(":")
    if not module_name or not path:
        raise click.BadParameter(f"{target!r} is not of the form MODULE:OBJECT, as shop.tasks:app.")
    sys.path.insert(0, os.getcwd())  # as the frameworks' own commands do
    try:
        return reduce(getattr, path.split("."), importlib.import_module(module_name))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise click.ClickException(f"Cannot load {target}: {cause}.") from error


def _broker_of(thing: object, target: str) -> Broker:
    # By package, so that only the framework in use is imported.
    packages = {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
    if "celery" in packages and hasattr(thing, "amqp"):
        from histostore.integrations.celery.broker import CeleryBroker

        thing.loader.import_default_modules()  # type: ignore[attr-defined]  # tasks name queues too
        return CeleryBroker(thing)
    if "dramatiq" in packages and hasattr(thing, "get_declared_queues"):
        from histostore.integrations.dramatiq.broker import DramatiqBroker

        return DramatiqBroker(thing)
    if hasattr(thing, "id_function"):  # django-tasks-db's backend, or Django's proxy for it
        from histostore.integrations.django.database import DatabaseQueues

        return DatabaseQueues(thing.alias)  # type: ignore[attr-defined]
    if "huey" in packages and hasattr(thing, "storage"):
        from histostore.integrations.huey.broker import HueyBroker

        return HueyBroker(thing)
    if "taskiq" in packages and hasattr(thing, "get_all_tasks"):
        from histostore.integrations.taskiq.broker import TaskiqBroker

        return TaskiqBroker(thing)
    options = thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})
    if "arq" in sys.modules and ("functions" in options or "cron_jobs" in options):
        from histostore.integrations.arq.broker import ArqBroker

        return ArqBroker(options)
    if "rq" in packages and hasattr(thing, "scheduled_job_registry"):
        from histostore.integrations.rq.broker import RqBroker

        queue: Any = thing
        return RqBroker(queue.connection, lambda: [queue.name], type(queue), queue.job_class)
    if "redis" in packages and hasattr(thing, "pipeline"):
        from histostore.integrations.rq.broker import RqBroker

        return RqBroker(thing)
    raise click.ClickException(
        f"{target} is a {type(thing).__name__}; name a Celery app, a Dramatiq or taskiq broker, a "
        "Huey instance, arq's WorkerSettings, django-tasks-db's backend, or the Redis connection "
        "that RQ uses."
    )
