"""Tells one target what it has not heard yet, from a thread of its own."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

from histostore.alerting.ledger import Ledger
from histostore.alerting.messages import News
from histostore.alerting.targets import Target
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


@dataclass(frozen=True, kw_only=True)
class Told(Document):
    """How far a target has got with one incident. `at` is when it was last told, or tried."""

    incident: Incident
    event: str | None = None
    at: float = 0
    failures: int = 0


@dataclass(frozen=True, kw_only=True)
class Heard(Document):
    """Incidents that had ended by `since` are not told."""

    since: float = 0
    incidents: dict[str, Told] = field(default_factory=dict)


def _merged(stored: Heard, own: Heard) -> Heard:
    """A process knows more than Redis if it has sent messages during an outage."""
    incidents = dict(stored.incidents)
    for key, told in own.incidents.items():
        if key not in incidents or told.at > incidents[key].at:
            incidents[key] = told
    return Heard(since=stored.since or own.since, incidents=incidents)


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
        self._name = f"told:{identify(f'{target.url} {scope}').digest}"
        self._heard = Heard()
        self._thread: threading.Thread | None = None

    def offer(self, ledger: Ledger, now: float) -> None:
        """Start a delivery, unless the last is still under way."""
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._deliver, args=(ledger, now), daemon=True)
            self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(seconds)

    def _deliver(self, ledger: Ledger, now: float) -> None:
        with contextlib.ExitStack() as stack:
            # While Redis takes no writes, this process's own memory has to do.
            with contextlib.suppress(StoreError):
                if stack.enter_context(self._store.lock(self._name)) is None:
                    return
            with contextlib.suppress(StoreError, ValueError):
                stored = from_dict(Heard, self._store.load(self._name))
                self._heard = _merged(stored, self._heard)
            if not self._heard.since:
                self._remember(Heard(since=now, incidents=self._told_in_format_1(ledger, now)))
            news = list(self._news(ledger, now))
            is_single = self._target.takes_one_at_a_time
            for some in [[each] for each in news] if is_single else [news] * bool(news):
                if not self._send(some, ledger, now):
                    break  # or an ending could overtake its beginning

    def _told_in_format_1(self, ledger: Ledger, now: float) -> dict[str, Told]:
        """It named problems, not incidents, and had no key by which to close a page."""
        with contextlib.suppress(StoreError):
            stored = self._store.load(identify(self._target.url).digest)
            if stored and not (stored.get("unsent") or self._target.is_idempotent):
                return {
                    key: Told(incident=story.incident, event="began", at=now)
                    for key, story in ledger.stories.items()
                    if any(
                        each.replace(":", " ", 1) in stored.get("open", ())
                        for each in story.members
                    )
                }
        return {}

    def _news(self, ledger: Ledger, now: float) -> Iterator[News]:
        heard = self._heard.incidents
        for key, story in ledger.stories.items():
            incident, told = story.incident, heard.get(key) or Told(incident=story.incident)
            if told.event == "ended" or now < told.at + self._wait_seconds(told):
                continue
            is_wanted = not story.is_muted and self._is_wanted(incident.queues)
            if incident.ended_at is None:
                is_due = (
                    told.event is None or told.failures or now - told.at >= self._remind_seconds
                )
                if is_wanted and is_due and story.clear_since is None:
                    yield News("began", incident, is_reminder=told.event is not None)
            elif told.event == "began":
                yield News("ended", incident)  # muted or not, since that closes its page
            elif is_wanted and (key in heard or incident.ended_at.timestamp() > self._heard.since):
                yield from (News("began", incident), News("ended", incident))
        for key, told in heard.items():
            is_forgotten = key not in ledger.stories and told.at < ledger.checked_at - 600
            if is_forgotten and told.event == "began" and now >= told.at + self._wait_seconds(told):
                yield News(
                    "ended", replace(told.incident, ending="removed", ended_at=instant(int(now)))
                )

    def _wait_seconds(self, told: Told) -> float:
        if not told.failures:
            return 0
        seconds = 0.9 * self._every_seconds * float(_BACKOFF) ** min(told.failures - 1, _TRIES)
        return min(seconds, _LONGEST_WAIT_SECONDS) if self._target.is_idempotent else seconds

    def _send(self, news: list[News], ledger: Ledger, now: float) -> bool:
        try:
            is_sent = self._target.send(news)
        except Exception as error:  # its text may quote the URL
            log.error("%s raised %s.", self._target.name, type(error).__name__)
            is_sent = False
        incidents = {
            key: told
            for key, told in self._heard.incidents.items()
            if key in ledger.stories or told.event == "began" or told.at > ledger.checked_at - 600
        }
        is_given_up = False
        for event, incident, _ in news:
            told = self._heard.incidents.get(incident.id) or Told(incident=incident)
            is_last_try = told.failures + 1 >= _TRIES and not self._target.is_idempotent
            is_given_up |= is_last_try
            brief = replace(incident, evidence=Evidence(), symptoms=(), job_classes=(), queues=())
            if is_sent or is_last_try:
                incidents[incident.id] = Told(incident=brief, event=event, at=now)
            else:
                incidents[incident.id] = Told(
                    incident=brief, event=told.event, at=now, failures=told.failures + 1
                )
        self._remember(replace(self._heard, incidents=incidents))
        self.has_failed = not is_sent
        if not is_sent:
            after = "It is given up." if is_given_up else "It will be tried again."
            log.warning("A message to %s was not delivered. %s", self._target.name, after)
        return is_sent

    def _remember(self, heard: Heard) -> None:
        self._heard = heard
        with contextlib.suppress(StoreError):
            self._store.save(self._name, self._heard.to_dict())
