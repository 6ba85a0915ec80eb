"""Turns each check's problems into incidents: one for each cause, ended only on evidence."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field, replace

from histostore.alerts import Alerts, matches_pattern
from histostore.detect.problems.results import CLASS_KINDS, MANY, Problem, ProblemsReport
from histostore.query import formats
from histostore.query.incidents import Ending, Evidence, Incident
from histostore.query.results import Document, instant
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS

# One of these leads to another within minutes, on the same queue.
_CAPACITY_KINDS = ("broker", "no_workers", "crashing", "backlog", "stuck", "stopped")
# A worker may be stopped and a scheduler is not seen, so the recovery of their effects counts.
_KNOWN_BY_EFFECTS = ("worker", "missed")
_SAME_ONSET_SECONDS, _SAME_STOP_SECONDS = 600, 120
# More incidents than this of one kind, with one onset, become one.
_STORM = 10
# A problem that returns within an hour of its end must then stay away this long to end again.
_QUIET_AFTER_RETURN_SECONDS = 1800
# A problem that is not found, and of which nothing else is known either, is given up after this.
_UNKNOWN_SECONDS = DAY_SECONDS
_ENDED_KEPT, _NAMES_KEPT, _SYMPTOMS_KEPT = 200, 50, 10


@dataclass(frozen=True, kw_only=True)
class Member(Document):
    """One problem of an incident, as it was last found.

    `limit` is what `alerts` said of it, and `cause` the key of the problem that explained it.
    """

    kind: str
    subject: str
    queues: tuple[str, ...]
    since: float
    seen_at: float
    limit: str
    cause: str | None = None


@dataclass(frozen=True, kw_only=True)
class Tracked(Document):
    """An incident with its problems. `clear_since` is when all were first seen to be over."""

    incident: Incident
    members: dict[str, Member]
    is_muted: bool = False
    has_returned: bool = False
    clear_since: float | None = None

    @property
    def seen_at(self) -> float:
        return max((each.seen_at for each in self.members.values()), default=0)

    def last_listed(self) -> list[Member]:
        """The problems that the last check to find any of them listed."""
        seen_at = self.seen_at
        return [m for m in self.members.values() if m.seen_at == seen_at and not m.cause]

    def as_it_stands(self) -> Incident:
        """Once the first problem is gone, its sentence is history, and must not be told as news."""
        incident, left = self.incident, self.last_listed()
        alike = {each.subject for each in left if each.kind == incident.kind}
        is_listed = alike and (incident.subject == MANY or alike & {incident.subject, MANY})
        if is_listed or incident.ending:
            return incident
        names = [(each.subject, each.kind) for each in left] + [(incident.subject, incident.kind)]
        *now, first = (f"{subject}: {kind.replace('_', ' ')}" for subject, kind in names)
        return replace(incident, text=f"{formats.listed(now)} (it began with {first})")


@dataclass(frozen=True, kw_only=True)
class CheckerState(Document):
    """`incidents` has the open incidents, and those that ended in the last day."""

    checked_at: float = 0
    next_check_by: float = 0
    incidents: dict[str, Tracked] = field(default_factory=dict)


def update(
    state: CheckerState, report: ProblemsReport, alerts: Alerts, quiet_seconds: float, seed: str
) -> dict[str, Tracked]:
    """Return the incidents after a check. Checkers with one `seed` give an incident the same id."""
    now = report.at.timestamp()
    # Their problems are kept for as long as a return counts.
    ended = [
        each if _ended_within(each, now, HOUR_SECONDS) else replace(each, members={})
        for each in state.incidents.values()
        if _ended_within(each, now, DAY_SECONDS)
    ]
    listed = {problem.key for problem in report.problems}
    incidents = {}
    for name, tracked in state.incidents.items():
        if not tracked.incident.ending:
            incidents[name] = replace(tracked, members=_still_members(tracked, report, listed))
    returning = {key for each in ended for key in each.members}
    owners = {key: tracked for tracked in incidents.values() for key in tracked.members}
    found: dict[str, list[Problem]] = defaultdict(list)
    unowned: dict[str, list[Problem]] = defaultdict(list)
    for problem in report.problems:
        owner = owners.get(problem.key) or _with_same_cause(incidents, problem)
        (found[owner.incident.id] if owner else unowned[problem.kind]).append(problem)
    for kind, problems in unowned.items():
        storm = _storm_of(problems)
        alike = sum(
            each.incident.kind == kind and _seconds_apart(each, storm) <= _SAME_ONSET_SECONDS
            for each in incidents.values()
        )
        if len(problems) + alike > _STORM and len(problems) > 1:
            has_returned = any(each.key in returning for each in problems)
            tracked = replace(_begin(storm, seed), has_returned=has_returned)
            incidents[tracked.incident.id] = tracked
            found[tracked.incident.id] = problems
            continue
        for problem in problems:
            tracked = _with_same_cause(incidents, problem) or replace(
                _begin(problem, seed), has_returned=problem.key in returning
            )
            incidents[tracked.incident.id] = tracked
            found[tracked.incident.id].append(problem)

    lasting = listed | {each.key for problem in report.problems for each in problem._explains}
    for name, tracked in incidents.items():
        if found[name]:
            tracked = _continue(tracked, found[name], alerts, now)
        else:
            tracked = _end_if_clear(tracked, report, lasting, alerts, quiet_seconds)
        # One that was muted until it was over is never told.
        is_over = tracked.clear_since or tracked.incident.ending
        is_muted = tracked.is_muted if is_over else _is_muted(tracked, report)
        incidents[name] = replace(tracked, is_muted=is_muted)
    return {each.incident.id: each for each in ended[-_ENDED_KEPT:]} | incidents


def resumed(incident: Incident, alerts: Alerts, now: float) -> Tracked:
    """Track an open incident of which only the history is left. Its next check finds its mutes."""
    members = {f"{incident.kind}:{incident.subject}": _member(incident, alerts, now)}
    return Tracked(incident=incident, members=members, is_muted=True)


def _still_members(tracked: Tracked, report: ProblemsReport, listed: set[str]) -> dict[str, Member]:
    """Let go of a problem that is listed beside its cause, and of one that ended long before the
    others, whose return must be told."""
    seen_at = tracked.seen_at
    return {
        key: each
        for key, each in tracked.members.items()
        if not {key, each.cause} <= listed
        and not (seen_at - each.seen_at > _QUIET_AFTER_RETURN_SECONDS and _ending_of(each, report))
    }


def _is_muted(tracked: Tracked, report: ProblemsReport) -> bool:
    patterns = [each.pattern for each in report.mutes if each.until > report.at]
    return all(
        any(matches_pattern(pattern, each.kind, each.subject) for pattern in patterns)
        for each in tracked.last_listed()
    )


def _ended_within(tracked: Tracked, now: float, seconds: float) -> bool:
    ended_at = tracked.incident.ended_at
    return ended_at is not None and now - ended_at.timestamp() < seconds


def _storm_of(problems: list[Problem]) -> Problem:
    first = next((each for each in problems if each.evidence.error), problems[0])
    names = ", ".join(each.subject for each in problems[:3])
    text = f"{len(problems):,} are {first.kind.replace('_', ' ')} at once, among them {names}"
    since = sorted(each.since for each in problems)[len(problems) // 2]
    return replace(first, subject=MANY, since=since, text=text)


def _begin(problem: Problem, seed: str) -> Tracked:
    incident = Incident(
        id=hashlib.blake2b(f"{seed} {problem.key}".encode(), digest_size=8).hexdigest(),
        kind=problem.kind,
        subject=problem.subject,
        queues=problem.queues,
        job_classes=(),
        text=problem.text,
        evidence=problem.evidence,
        began_at=problem.since,
    )
    return Tracked(incident=incident, members={})


def _seconds_apart(tracked: Tracked, problem: Problem) -> float:
    return abs((problem.since - tracked.incident.began_at).total_seconds())


def _with_same_cause(incidents: dict[str, Tracked], problem: Problem) -> Tracked | None:
    return next((each for each in incidents.values() if _has_same_cause(each, problem)), None)


def _has_same_cause(tracked: Tracked, problem: Problem) -> bool:
    incident, apart_seconds = tracked.incident, _seconds_apart(tracked, problem)
    if apart_seconds > _SAME_ONSET_SECONDS:
        return False
    if incident.kind == problem.kind:
        # Workers that serve several queues take them all along.
        is_same_stop = problem.kind == "no_workers" and apart_seconds <= _SAME_STOP_SECONDS
        return incident.subject == MANY or problem.kind == "broker" or is_same_stop
    are_of_capacity = all(_is_of_capacity(each.kind, each.evidence) for each in (incident, problem))
    return are_of_capacity and not set(incident.queues).isdisjoint(problem.queues)


def _is_of_capacity(kind: str, evidence: Evidence) -> bool:
    error_type = evidence.error and evidence.error.error_type
    return kind in _CAPACITY_KINDS or error_type == "histostore.errors.WorkerLost"


def _continue(tracked: Tracked, problems: list[Problem], alerts: Alerts, now: float) -> Tracked:
    incident, members = tracked.incident, dict(tracked.members)
    symptoms, text, evidence = list(incident.symptoms), incident.text, incident.evidence
    for problem in problems:
        if (problem.kind, problem.subject) == (incident.kind, incident.subject):
            text = problem.text
        elif problem.key not in members and len(symptoms) < _SYMPTOMS_KEPT:
            symptoms.append(problem.text)
        for each in (problem, *problem._explains):
            members[each.key] = _member(each, alerts, now, None if each is problem else problem.key)
    known = {name: value for name, value in vars(evidence).items() if value is not None}
    classes = {each.subject for each in members.values() if each.kind in CLASS_KINDS} - {MANY}
    queues = {queue for each in members.values() for queue in each.queues}
    incident = replace(
        incident,
        queues=() if incident.kind == "store" else tuple(sorted({*incident.queues, *queues})),
        job_classes=tuple(sorted({*incident.job_classes, *classes})[:_NAMES_KEPT]),
        text=text,
        symptoms=tuple(symptoms),
        evidence=replace(problems[0].evidence, **known),
    )
    return replace(tracked, incident=incident, members=members, clear_since=None)


def _member(of: Problem | Incident, alerts: Alerts, now: float, cause: str | None = None) -> Member:
    return Member(
        kind=of.kind,
        subject=of.subject,
        queues=of.queues,
        since=(of.since if isinstance(of, Problem) else of.began_at).timestamp(),
        seen_at=now,
        limit=_limit(alerts, of.kind, of.subject),
        cause=cause,
    )


def _limit(alerts: Alerts, kind: str, subject: str) -> str:
    return repr(tuple(alerts.limit(kind, subject)))  # type: ignore[arg-type]


def _end_if_clear(
    tracked: Tracked,
    report: ProblemsReport,
    lasting: set[str],
    alerts: Alerts,
    quiet_seconds: float,
) -> Tracked:
    """End an incident that has no listed problem of its own, once there is evidence of its end."""
    now = report.at.timestamp()
    if report._ending is None:
        return replace(tracked, clear_since=None)
    is_taken_over = not lasting.isdisjoint(tracked.members)
    if is_taken_over and not tracked.has_returned:
        return _end(tracked, "replaced", now)
    of_members = [(each.kind, _ending_of(each, report)) for each in tracked.members.values()]
    endings = {ending for _, ending in of_members}
    if (kind := tracked.incident.kind, "removed") in of_members and kind not in _KNOWN_BY_EFFECTS:
        endings.discard("recovered")
    if any(each.limit != _limit(alerts, each.kind, each.subject) for each in tracked.last_listed()):
        endings = {"removed"}
    if is_taken_over:
        endings = {"replaced"}
    if None in endings:
        return replace(tracked, clear_since=None)
    clear_since = tracked.clear_since or now
    if now - clear_since < (_QUIET_AFTER_RETURN_SECONDS if tracked.has_returned else quiet_seconds):
        return replace(tracked, clear_since=clear_since)
    order: tuple[Ending, ...] = ("replaced", "recovered", "removed")
    return _end(tracked, next(each for each in order if each in endings), clear_since)


def _ending_of(member: Member, report: ProblemsReport) -> Ending | None:
    kind, subject, ending = member.kind, member.subject, None
    if report._ending and f"{kind}:{subject}" not in report._unsure:
        ending = report._ending(kind, subject, member.queues, member.since, member.seen_at)
    is_given_up = report.at.timestamp() - member.seen_at > _UNKNOWN_SECONDS
    return ending or ("removed" if is_given_up else None)


def _end(tracked: Tracked, ending: Ending, at: float) -> Tracked:
    return replace(
        tracked, incident=replace(tracked.incident, ended_at=instant(int(at)), ending=ending)
    )
