"""What is known about a problem beside its sentence: queues, error, deploy and mute."""

from collections.abc import Sequence
from dataclasses import replace

from histostore.alerts import matches_pattern
from histostore.detect.deploys.marks import as_deploy
from histostore.detect.problems.classes import Sweep
from histostore.detect.problems.results import CLASS_KINDS, Problem
from histostore.detect.problems.tenants import tenant_sentence
from histostore.detect.signals import LOGGED, SKIPPED
from histostore.detect.sums import Source
from histostore.query.errors import read_errors
from histostore.query.incidents import ErrorEvidence, Evidence
from histostore.query.profile import grown_place
from histostore.query.results import instant
from histostore.query.window import window_between
from histostore.storage.checks import StoredMute
from histostore.storage.read.snapshot import Snapshot

# In a storm the others get no error, place or tenant, which take several reads for each.
_CAUSES_READ = 20
# A mark may be made just after the roll-out that it stands for.
_MARK_BEFORE_SECONDS, _MARK_AFTER_SECONDS = 1800, 120


def with_evidence(
    problems: Sequence[Problem], source: Source, sweep: Sweep, mutes: Sequence[StoredMute]
) -> tuple[Problem, ...]:
    if not problems:
        return ()
    store, completed = source.store, []
    oldest = min(each.since for each in problems).timestamp()
    marks = store.deploys(oldest - _MARK_BEFORE_SECONDS, store.now)
    of_runs = (each for each in problems if each.kind in ("failing", "slow"))
    for each in sorted(of_runs, key=lambda each: each.since)[-_CAUSES_READ:]:
        if (each.key, each.since) not in sweep.causes:
            sweep.causes[each.key, each.since] = _cause(store, each)
    for each in problems:
        since = each.since.timestamp()
        evidence, tenant = sweep.causes.get((each.key, each.since), (each.evidence, None))
        near = [m for m in marks if -_MARK_AFTER_SECONDS <= since - m[0] <= _MARK_BEFORE_SECONDS]
        if near and each.kind not in ("store", "broker"):
            evidence = replace(evidence, deploy=as_deploy(near[-1]))
        ends = [m.until for m in mutes if matches_pattern(m.pattern, each.kind, each.subject)]
        own_queues = source.queues_of[each.subject] if each.kind in CLASS_KINDS else ()
        completed.append(
            replace(
                each,
                text=f"{each.text}; {tenant}" if tenant else each.text,
                queues=each.queues or tuple(own_queues),
                evidence=evidence,
                muted_until=instant(int(max(ends))) if ends else None,
            )
        )
    return tuple(completed)


def _cause(store: Snapshot, problem: Problem) -> tuple[Evidence, str | None]:
    name, since = problem.subject, problem.since.timestamp()
    is_logged, is_skipped = (each.change.format("") in problem.text for each in (LOGGED, SKIPPED))
    if problem.kind == "slow":
        evidence = Evidence(place=grown_place(store, name, since))
    else:
        evidence = _commonest_error(store, name, since, is_logged)
    is_tallied = not (is_logged or is_skipped)  # neither is counted by tenant
    return evidence, tenant_sentence(store, problem.kind, name, since) if is_tallied else None


def _commonest_error(store: Snapshot, job_class: str, since: float, is_logged: bool) -> Evidence:
    window = window_between(store, min(since, store.now) - 60)
    for error in read_errors(store, window, job_class, None).errors:
        if not error.expected and error.error_type and error.logged == is_logged:
            facts = ErrorEvidence(error_type=error.error_type, location=error.location)
            if (example := error.example) is None:
                return Evidence(error=facts)
            facts = replace(facts, job_id=example.job_id, message=example.message)
            return Evidence(error=facts, stack=example.stack, worker=example.worker)
    return Evidence()
