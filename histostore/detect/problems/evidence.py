"""What is known about a problem beside its sentence: queues, error, deploy and mute."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from histostore.alerts import matches_pattern
from histostore.detect.problems.results import CLASS_KINDS, Problem
from histostore.detect.problems.tenants import tenant_sentence
from histostore.detect.series import Source
from histostore.detect.signals import LOGGED
from histostore.query.errors import read_errors
from histostore.query.incidents import ErrorEvidence, Evidence
from histostore.query.profile import grown_place
from histostore.query.results import Deploy, instant
from histostore.query.window import HOUR_SECONDS, resolve
from histostore.storage.checks import StoredMute
from histostore.storage.read.snapshot import Snapshot

# In a storm the others get no error or place, which takes a read for each.
_ERRORS_READ = 20
# A mark may be made just after the roll-out that it stands for.
_MARK_BEFORE_SECONDS, _MARK_AFTER_SECONDS = 1800, 120


def with_evidence(
    problems: Sequence[Problem], source: Source, mutes: Sequence[StoredMute]
) -> tuple[Problem, ...]:
    if not problems:
        return ()
    store, queues, completed = source.store, defaultdict(list), []
    for (job_class, queue), _ in sorted(source.last_by_series.items()):
        queues[job_class].append(queue)
    marks = store.deploys(
        min(each.since for each in problems).timestamp() - _MARK_BEFORE_SECONDS, store.now
    )
    newest = sorted(
        (each for each in problems if each.kind in ("failing", "slow")), key=lambda each: each.since
    )
    with_error = {each.subject for each in newest[-_ERRORS_READ:]}
    with_tenant = [each for each in problems if each.kind in ("failing", "slow")][:_ERRORS_READ]
    for each in problems:
        since, evidence = each.since.timestamp(), each.evidence
        if each.kind == "failing" and each.subject in with_error:
            is_logged = LOGGED.change.format("") in each.text
            evidence = _commonest_error(store, each.subject, since, is_logged)
        elif each.kind == "slow" and each.subject in with_error:
            evidence = Evidence(place=grown_place(store, each.subject, since))
        near = [
            mark
            for mark in marks
            if -_MARK_AFTER_SECONDS <= since - mark[0] <= _MARK_BEFORE_SECONDS
        ]
        if near and each.kind not in ("store", "broker"):
            evidence = replace(evidence, deploy=Deploy(at=instant(near[-1][0]), label=near[-1][1]))
        ends = [
            mute.until for mute in mutes if matches_pattern(mute.pattern, each.kind, each.subject)
        ]
        own_queues = queues[each.subject] if each.kind in CLASS_KINDS else ()
        tenant = each in with_tenant and tenant_sentence(store, each.kind, each.subject, since)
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


def _commonest_error(store: Snapshot, job_class: str, since: float, is_logged: bool) -> Evidence:
    seconds = min(store.now - since + 60, store.settings.history_retention)
    window = resolve(store.settings, max(seconds, 60), None, HOUR_SECONDS, store.state)
    for error in read_errors(store, window, job_class, None).errors:
        if not error.expected and error.error_type and error.logged == is_logged:
            facts = ErrorEvidence(error_type=error.error_type, location=error.location)
            if (example := error.example) is None:
                return Evidence(error=facts)
            facts = replace(facts, job_id=example.job_id, message=example.message)
            return Evidence(error=facts, stack=example.stack, worker=example.worker)
    return Evidence()
