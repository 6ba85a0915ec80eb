"""What a Celery message tells of its queue and of the time it was due."""

from __future__ import annotations

import functools
import re
from time import time
from typing import Any

from celery.utils.nodenames import WORKER_DIRECT_EXCHANGE
from celery.utils.time import maybe_iso8601, maybe_make_aware

from histostore.integrations.common import guarded

SENT_AT_HEADER = "histostore_sent_at"

# With quorum queues a delayed task goes through exchanges of Celery's own, with the delay in
# binary before its routing key.
_DELAY_PREFIX = re.compile(r"([01]\.){28}")
_DELAY_PREFIX_LENGTH = 56
_ANY_EXCHANGE = "*"


@guarded
def stamp(headers: dict[str, Any], **_: Any) -> None:
    """Celery's messages carry no time. A retry arrives here with its old stamp, to be replaced."""
    headers[SENT_AT_HEADER] = time()


@guarded
def due_at(request: Any, app: Any) -> float | None:
    """Return when a request was due, or None if that is unknown."""
    # Not in request.headers: that is only the nested header "headers" if there is one, as there
    # is with Sentry.
    sent_at = getattr(request, SENT_AT_HEADER, None)
    # A message that the broker took back still has the stamp from before its earlier attempt.
    if not isinstance(sent_at, float) or (request.delivery_info or {}).get("redelivered"):
        return None
    if not request.eta:
        return sent_at
    eta = maybe_make_aware(maybe_iso8601(request.eta), app.timezone)
    return max(sent_at, float(eta.timestamp()))


def served_queues(app: Any) -> list[str]:
    """Name the queues that this worker consumes, but for the one that is its alone."""
    return [
        _name(queue)
        for queue in app.amqp.queues.consume_from.values()
        if queue.exchange != WORKER_DIRECT_EXCHANGE
    ]


def queue_of(request: Any, app: Any) -> str:
    """Name the queue that a request came from. The message holds only its route."""
    route = request.delivery_info or {}
    exchange, routing_key = route.get("exchange"), route.get("routing_key") or ""
    if len(routing_key) > _DELAY_PREFIX_LENGTH and _DELAY_PREFIX.match(routing_key):
        exchange, routing_key = _ANY_EXCHANGE, routing_key[_DELAY_PREFIX_LENGTH:]
    return _queue_bound_to(app, exchange, routing_key)


@functools.lru_cache(maxsize=1024)
def _queue_bound_to(app: Any, exchange: str | None, routing_key: str) -> str:
    for queue in app.amqp.queues.consume_from.values() if exchange else ():
        if any(_accepts(binding, exchange, routing_key) for binding in (queue, *queue.bindings)):
            return _name(queue)
    # The nameless exchange, which Celery uses by default, routes by the queue's name.
    return routing_key or exchange or "default"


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
