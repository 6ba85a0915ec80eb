"""What a Celery message tells of its task's name, its queue and the time it was due."""

import functools
import math
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from time import time
from typing import Any

from celery.utils.nodenames import WORKER_DIRECT_EXCHANGE
from celery.utils.time import maybe_iso8601, maybe_make_aware

from histostore.integrations.common import SCHEDULE, SENT_AT, guarded, sending_schedule
from histostore.recording.attempts import UNKNOWN, Attempts, Facts

# With quorum queues a delayed task goes through exchanges of Celery's own, with the delay in
# binary before its routing key.
_DELAY_PREFIX = re.compile(r"([01]\.){28}")
_DELAY_PREFIX_LENGTH = 56
_ANY_EXCHANGE = "*"


def connect(signal: Any, receiver: Any, undo: ExitStack) -> None:
    signal.connect(receiver, weak=False)
    undo.callback(signal.disconnect, receiver)


@guarded
def stamp(headers: dict[str, Any], **_: Any) -> None:
    """Celery's messages carry no time. A retry arrives here with its old stamp, to be replaced."""
    headers[SENT_AT] = time()
    if schedule := sending_schedule.get():
        headers[SCHEDULE] = schedule


def facts_of(name: str, request: Any, app: Any, attempts: Attempts, sent: Any = None) -> Facts:
    """`sent` is the request that the message came as, if that is another."""
    sent = sent or request
    schedule = _header(sent, SCHEDULE)
    return (
        usual_name(name, request.shadow, attempts) if request.shadow else name,
        queue_of(sent, app),
        request.id,
        due_at(sent, app),
        schedule if isinstance(schedule, str) else None,
        (request.args, request.kwargs),
    )


def _header(request: Any, name: str) -> object:
    # request.headers is only the nested header "headers" if there is one, as there is with Sentry.
    # With message protocol 1 it is the only place.
    return getattr(request, name, None) or (getattr(request, "headers", None) or {}).get(name)


def usual_name(task_name: str, shadow: object, attempts: Attempts) -> str:
    """The shadow stands in for the task's own name, unless that one is ignored."""
    if isinstance(shadow, str) and shadow.strip() and not attempts.is_ignored(task_name):
        return shadow
    return task_name


def due_at(request: Any, app: Any) -> float | None:
    """Return when a request was due: None with no stamp, and NaN with one that is out of date."""
    sent_at = _header(request, SENT_AT)
    if not isinstance(sent_at, float):
        return None
    if not request.eta or math.isnan(sent_at):
        return sent_at
    # A broken eta costs only the wait.
    with suppress(AttributeError, TypeError, ValueError, OverflowError):
        eta = maybe_make_aware(maybe_iso8601(request.eta), app.timezone)
        return max(sent_at, float(eta.timestamp()))
    return None


def served_queues(worker: Any) -> list[str]:
    """Name the queues that this worker consumes, but for the one that is its alone.

    Before Celery 5.7 the app's own list grows by each queue that a task sends to.
    """
    consumer = getattr(worker.consumer, "task_consumer", None)
    queues = consumer.queues if consumer else worker.app.amqp.queues.consume_from.values()
    return [_name(queue) for queue in list(queues) if queue.exchange != WORKER_DIRECT_EXCHANGE]


def queue_of(request: Any, app: Any) -> str:
    """Name the queue that a request came from. The message holds only its route."""
    route = request.delivery_info or {}
    exchange, routing_key = route.get("exchange"), route.get("routing_key") or ""
    if len(routing_key) > _DELAY_PREFIX_LENGTH and _DELAY_PREFIX.match(routing_key):
        exchange, routing_key = _ANY_EXCHANGE, routing_key[_DELAY_PREFIX_LENGTH:]
    return _queue_bound_to(app, exchange, routing_key)


def destination_of(signature: Mapping[str, Any], app: Any) -> str:
    """Name the queue that a task would have been sent to. Celery's own routing would create it."""
    name, task = signature["task"], app.tasks.get(signature["task"])
    given = {"queue": getattr(task, "queue", None), **signature["options"]}
    route = app.amqp.router.lookup_route(name, signature["args"], signature["kwargs"], given, task)
    route = {"queue": route} if isinstance(route, str) else route or {}
    queue = given["queue"] or route.get("queue") or app.conf.task_default_queue
    return queue if isinstance(queue, str) else _name(queue)


@functools.lru_cache(maxsize=1024)
def _queue_bound_to(app: Any, exchange: str | None, routing_key: str) -> str:
    for queue in app.amqp.queues.consume_from.values() if exchange else ():
        if any(_accepts(binding, exchange, routing_key) for binding in (queue, *queue.bindings)):
            return _name(queue)
    # The nameless exchange, which Celery uses by default, routes by the queue's name.
    return routing_key or exchange or UNKNOWN


def _accepts(binding: Any, exchange: str | None, routing_key: str) -> bool:
    if binding.exchange is None or exchange not in (binding.exchange.name, _ANY_EXCHANGE):
        return False
    if binding.exchange.type == "topic":
        wildcards = {"*": r"\.[^.]+", "#": r"(\.[^.]+)*"}
        words = binding.routing_key.split(".")
        pattern = "".join(wildcards.get(word) or re.escape(f".{word}") for word in words)
        return re.fullmatch(pattern, f".{routing_key}") is not None
    takes_all = binding.exchange.type == "fanout" and exchange != _ANY_EXCHANGE
    return bool(takes_all or binding.routing_key == routing_key)


def _name(queue: Any) -> str:
    # A broadcast queue has a random name in each worker, and the user's name as its alias.
    return str(queue.alias or queue.name)
