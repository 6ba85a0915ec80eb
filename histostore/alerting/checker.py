"""The checker. Any number may run, and the one that holds the lock writes the incidents."""

import contextlib
import math
import time
from dataclasses import dataclass, replace

from histostore.alerting import tracking
from histostore.alerting.tracking import CheckerState, Tracked
from histostore.detect.problems.results import Mute, ProblemsReport, problem
from histostore.errors import StoreError
from histostore.metrics import Metrics
from histostore.query.formats import span
from histostore.query.incidents import Incident
from histostore.query.results import Document, from_dict, instant
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS

# A problem has ended, or Redis is down, once that has held for this many checks or this long.
_CHECKS_TO_BE_SURE, _SECONDS_TO_BE_SURE = 4, 120
_UNREACHABLE_SECONDS = 60
_VERDICT_SECONDS = 300
# Longer than a day, for a check that runs daily.
_ALERTS_SECONDS = 25 * 3600
# Checks from a crontab do not say how often they come.
_SINGLE_CHECK_COVERS_SECONDS = 660


@dataclass(frozen=True, kw_only=True)
class Progress(Document):
    """What a checker needs to go on from where another process left off, without Redis."""

    state: CheckerState
    unsaved: dict[str, Tracked]
    unreachable_since: float | None
    mutes: tuple[Mute, ...]


class Checker:
    """`every_seconds` is 0 for a single check. `state` is as of the latest check."""

    def __init__(self, metrics: Metrics, every_seconds: float) -> None:
        self.state = CheckerState()
        self.store = metrics._store.checks
        self._metrics, self._every_seconds = metrics, every_seconds
        self._sure_seconds = min(_CHECKS_TO_BE_SURE * every_seconds, _SECONDS_TO_BE_SURE)
        # What was found while Redis took no writes.
        self._unsaved: dict[str, Tracked] = {}
        self._unreachable_since: float | None = None
        self._clock_offset = 0.0
        self._mutes: tuple[Mute, ...] = ()  # They hold while Redis is away.
        self._verdicts_due = -math.inf

    def check(self) -> ProblemsReport:
        """Raise StoreError if Redis cannot be read, which in time is an incident too."""
        try:
            report = self._check()
        except StoreError as error:
            self._note_unreachable(error)
            raise
        self._unreachable_since, self._clock_offset = None, report.at.timestamp() - time.time()
        self._mutes = report.mutes
        return report

    def progress(self) -> Progress:
        return Progress(
            state=self.state,
            unsaved=self._unsaved,
            unreachable_since=self._unreachable_since,
            mutes=self._mutes,
        )

    def resume(self, earlier: Progress) -> None:
        self.state, self._unsaved, self._mutes = earlier.state, earlier.unsaved, earlier.mutes
        # A lasting checker that is stopped after Redis and started before it has seen no outage.
        self._unreachable_since = None if self._every_seconds else earlier.unreachable_since

    def now(self) -> float:
        """Redis's time, even while Redis is away."""
        return time.time() + self._clock_offset

    def is_due(self) -> bool:
        """Say whether nobody has checked lately."""
        checked_at = self.store.load("state").get("checked_at", 0)
        return not 0 <= self._metrics._store.now() - checked_at < 0.8 * self._every_seconds

    def _check(self) -> ProblemsReport:
        with contextlib.ExitStack() as stack:
            token, may_write = None, True
            try:
                self._share_alerts()
                token = stack.enter_context(self.store.lock("state"))
            except StoreError:
                may_write = False
            metrics = self._metrics._for_checker() if token else self._metrics
            stored, report = self._load(), metrics.problems()
            self.state = replace(stored, incidents=self._with_unsaved(stored))
            if token is not None or not may_write:
                self._judge(report)
            if token is not None:
                with contextlib.suppress(StoreError):
                    self._save(token, stored, report.at.timestamp())
                    self._save_verdicts(metrics)
            return report

    def _share_alerts(self) -> None:
        own = self._metrics._store.own_settings
        if "alerts" in own.explicit:
            self.store.save("alerts", {"rules": own.alerts.rules}, _ALERTS_SECONDS)

    def _load(self) -> CheckerState:
        """If the state is lost or damaged, the history still says which incidents are open."""
        with contextlib.suppress(ValueError):
            if stored := self.store.load("state"):
                return from_dict(CheckerState, stored)
        incidents, alerts = {}, self._metrics.settings.alerts
        for document in self.store.incidents(self.store.incident_ids(ended_from=math.inf)):
            with contextlib.suppress(ValueError):
                incident = from_dict(Incident, document)
                incidents[incident.id] = tracking.resumed(incident, alerts, self.now())
        return CheckerState(incidents=incidents)

    def _with_unsaved(self, stored: CheckerState) -> dict[str, Tracked]:
        """What another checker has stored since outranks what only this one knows."""
        if stored.checked_at == self.state.checked_at:
            return stored.incidents | self._unsaved
        return self._unsaved | stored.incidents

    def _judge(self, report: ProblemsReport, seed: str | None = None) -> None:
        settings, earlier = self._metrics.settings, self.state
        # `checked_at` stands still in an outage, so this gives a problem that returns a new id.
        ends = [at.timestamp() for each in self._unsaved.values() if (at := each.incident.ended_at)]
        days = max(report.at.timestamp() - earlier.checked_at, 0) // DAY_SECONDS  # as ends expire
        seed = seed or f"{settings.namespace} {earlier.checked_at} {days} {ends}"
        incidents = tracking.update(earlier, report, settings.alerts, self._sure_seconds, seed)
        self._unsaved = {
            key: each
            for key, each in incidents.items()
            if key in self._unsaved or each != earlier.incidents.get(key)
        }
        self.state = replace(earlier, incidents=incidents)

    def _save(self, token: str, stored: CheckerState, now: float) -> None:
        every = self._every_seconds
        covered = max(3 * every, 90) if every else _SINGLE_CHECK_COVERS_SECONDS
        state = replace(self.state, checked_at=now, next_check_by=now + covered)
        changed = [
            (new.id, new.ended_at.timestamp() if new.ended_at else None, new.to_dict())
            for new in (each.as_it_stands() for each in state.incidents.values())
            if new.id not in stored.incidents or stored.incidents[new.id].as_it_stands() != new
        ]
        unchecked = (stored.checked_at, now) if now > stored.next_check_by else None
        is_saved = self.store.save_check(token, state.to_dict(), changed, unchecked, now)
        # Otherwise the lock was lost, and its next holder has judged in our place.
        self.state, self._unsaved = state if is_saved else self._load(), {}

    def _save_verdicts(self, metrics: Metrics) -> None:
        """Save the verdicts of deploys before their minute rows expire."""
        if time.monotonic() >= self._verdicts_due:
            is_behind = metrics.verdicts().not_judged
            self._verdicts_due = time.monotonic() + _VERDICT_SECONDS * (not is_behind)

    def _note_unreachable(self, error: StoreError) -> None:
        now, settings = self.now(), self._metrics.settings
        self._unreachable_since = since = self._unreachable_since or now
        usual = min(self._sure_seconds, _UNREACHABLE_SECONDS) or _UNREACHABLE_SECONDS
        if now - since >= settings.alerts.limit("store", settings.namespace, usual).value:
            text = f"nothing has been checked for {span(max(now - since, 1))}. {error}"
            found = problem("store", settings.namespace, since, text)
            report = ProblemsReport(at=instant(now), problems=(found,), mutes=self._mutes)
            # Each checker last saw a different check, but as a rule the same incidents.
            known = sorted(self.state.incidents)
            self._judge(report, seed=f"{settings.namespace} {known} {since // HOUR_SECONDS}")
