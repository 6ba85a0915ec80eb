"""Sends one target the messages that it has not had yet, from a thread of its own."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

from histostore.alerting.messages import Message
from histostore.alerting.targets import Target
from histostore.alerting.tracking import CheckerState
from histostore.errors import StoreError
from histostore.query.incidents import Evidence, Incident
from histostore.query.results import Document, from_dict, instant
from histostore.storage.checks import CheckStore
from histostore.storage.schema.keys import identify

log = logging.getLogger("histostore")

# A failure may have been a delivery to all recipients but one, so a message gets few tries.
_TRIES = 5
_BACKOFF = 4
_LONGEST_WAIT_SECONDS = 300
# An incident that was told, and that the checker's state has lacked for this long, is gone.
_UNKNOWN_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Delivery(Document):
    """The last `event` of an incident that a target received. `at` is when it was last tried."""

    incident: Incident
    event: str | None = None
    at: float = 0
    failures: int = 0


@dataclass(frozen=True, kw_only=True)
class Deliveries(Document):
    """Incidents that ended before `since` are not told."""

    since: float = 0
    incidents: dict[str, Delivery] = field(default_factory=dict)


def _merged(stored: Deliveries, own: Deliveries) -> Deliveries:
    """A process knows more than Redis if it has sent messages during an outage."""
    incidents = dict(stored.incidents)
    for key, delivery in own.incidents.items():
        if key not in incidents or delivery.at > incidents[key].at:
            incidents[key] = delivery
    return Deliveries(since=stored.since or own.since, incidents=incidents)


class Notifier:
    def __init__(
        self,
        target: Target,
        store: CheckStore,
        *,
        is_wanted: Callable[[Collection[str]], bool],
        scope: str,
        every_seconds: float,
        remind_seconds: float,
    ) -> None:
        """`is_wanted` is asked about an incident's queues, and `scope` stands for its answers."""
        self.has_failed = False
        self._target, self._store, self._is_wanted = target, store, is_wanted
        self._every_seconds, self._remind_seconds = every_seconds, remind_seconds
        self.name = f"told:{identify(f'{target.url} {scope}').digest}"
        self.deliveries = Deliveries()
        self._thread: threading.Thread | None = None

    def offer(self, state: CheckerState, now: float) -> None:
        """Start a delivery, unless the last is still under way."""
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._deliver, args=(state, now), daemon=True)
            self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(seconds)

    def _deliver(self, state: CheckerState, now: float) -> None:
        if not self.deliveries.since:
            self._begin(state, int(now))
        with contextlib.ExitStack() as stack:
            # While Redis takes no writes, this process's own memory has to do.
            with contextlib.suppress(StoreError):
                if stack.enter_context(self._store.lock(self.name)) is None:
                    return
            with contextlib.suppress(StoreError, ValueError):
                stored = from_dict(Deliveries, self._store.load(self.name))
                self.deliveries = _merged(stored, self.deliveries)
            messages = list(self._due_messages(state, now))
            # One that is refused for good must not hold up the others.
            failures = {key: each.failures for key, each in self.deliveries.incidents.items()}
            messages.sort(key=lambda each: failures.get(each.incident.id, 0))
            is_single = self._target.takes_one_at_a_time
            for some in [[each] for each in messages] if is_single else [messages] * bool(messages):
                if not self._send(some, state, now):
                    break  # or an ending could overtake its beginning

    def _begin(self, state: CheckerState, now: float) -> None:
        """Store since when a new target is told, even if a killed checker still has its lock."""
        self.deliveries = Deliveries(since=now)
        with contextlib.suppress(StoreError):
            if not self._store.load(self.name):
                first = Deliveries(since=now, incidents=self._delivered_in_format_1(state, now))
                self._store.save(self.name, first.to_dict(), if_new=True)

    def _delivered_in_format_1(self, state: CheckerState, now: float) -> dict[str, Delivery]:
        """Release 1.0.0 stored the problems that it had announced, so they are not sent again."""
        stored = self._store.load(identify(self._target.url).digest)
        told = () if stored.get("unsent") or self._target.is_idempotent else stored.get("open", ())
        return {
            key: Delivery(incident=tracked.incident, event="began", at=now)
            for key, tracked in state.incidents.items()
            if any(each.replace(":", " ", 1) in told for each in tracked.members)
        }

    def _due_messages(self, state: CheckerState, now: float) -> Iterator[Message]:
        deliveries = self.deliveries.incidents
        for key in state.incidents | deliveries:
            tracked = state.incidents.get(key)
            delivery = deliveries.get(key) or Delivery(incident=state.incidents[key].incident)
            if delivery.event == "ended" or now < delivery.at + self._wait_seconds(delivery):
                continue
            if tracked is None:
                if delivery.event and delivery.at < state.checked_at - _UNKNOWN_SECONDS:
                    ended = replace(delivery.incident, ending="removed", ended_at=instant(int(now)))
                    yield Message("ended", ended)
                continue
            incident, is_new = tracked.incident, delivery.event is None
            is_wanted = not tracked.is_muted and self._is_wanted(incident.queues)
            if incident.ended_at is None:
                is_due = is_new or delivery.failures or now - delivery.at >= self._remind_seconds
                if is_wanted and is_due and tracked.clear_since is None:
                    yield Message("began", tracked.as_it_stands(), is_reminder=not is_new)
            elif not is_new:
                yield Message("ended", incident)  # muted or not, since that closes its page
            elif is_wanted and (
                key in deliveries or incident.ended_at.timestamp() >= self.deliveries.since
            ):
                yield from (Message("began", incident), Message("ended", incident))

    def _wait_seconds(self, delivery: Delivery) -> float:
        if not delivery.failures:
            return 0
        seconds = 0.9 * self._every_seconds * float(_BACKOFF) ** min(delivery.failures - 1, _TRIES)
        return min(seconds, _LONGEST_WAIT_SECONDS) if self._target.is_idempotent else seconds

    def _send(self, messages: list[Message], state: CheckerState, now: float) -> bool:
        try:
            is_sent = self._target.send(messages)
        except Exception as error:  # its text may quote the URL
            log.error("%s raised %s.", self._target.name, type(error).__name__)
            is_sent = False
        incidents = {
            key: delivery
            for key, delivery in self.deliveries.incidents.items()
            if key in state.incidents
            or delivery.event == "began"
            or delivery.at > state.checked_at - _UNKNOWN_SECONDS
        }
        is_given_up = False
        for event, incident, _ in messages:
            delivery = self.deliveries.incidents.get(incident.id) or Delivery(incident=incident)
            is_last_try = delivery.failures + 1 >= _TRIES and not self._target.is_idempotent
            is_given_up |= is_last_try
            brief = replace(incident, evidence=Evidence(), symptoms=(), job_classes=(), queues=())
            told = Delivery(incident=brief, event=event, at=now)
            failed = replace(told, event=delivery.event, failures=delivery.failures + 1)
            incidents[incident.id] = told if is_sent or is_last_try else failed
        self.deliveries = replace(self.deliveries, incidents=incidents)
        with contextlib.suppress(StoreError):
            self._store.save(self.name, self.deliveries.to_dict())
        self.has_failed = not is_sent
        if not is_sent:
            after = "It is given up." if is_given_up else "It will be tried again."
            log.warning("A message to %s was not delivered. %s", self._target.name, after)
        return is_sent
