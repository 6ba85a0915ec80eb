from dataclasses import replace

from histostore.alerting.tracking import CheckerState, update
from histostore.detect.problems.results import Problem
from histostore.query.results import instant

WORKER = Problem(kind="worker", subject="web-7", since=instant(0), text="it fails")
FAILING = Problem(kind="failing", subject="mail", since=instant(0), text="they fail")


def subjects_after(metrics, *checks):
    state, empty = CheckerState(), metrics.problems()
    for seed, problems in enumerate(checks):
        report = replace(empty, problems=problems)
        state = CheckerState(
            incidents=update(state, report, metrics.settings.alerts, 120, str(seed))
        )
    return [tracked.incident.subject for tracked in state.incidents.values()]


def test_a_class_gets_its_own_incident_once_the_bad_worker_no_longer_explains_it(metrics):
    explained = (replace(WORKER, _explains=(FAILING,)),)
    assert subjects_after(metrics, explained, (WORKER, FAILING)) == ["web-7", "mail"]
    # Its failure rate takes minutes to fall after the worker has been stopped.
    assert subjects_after(metrics, explained, (FAILING,)) == ["web-7"]


def test_any_effect_that_is_listed_beside_its_cause_gets_its_own_incident(metrics):
    beat = Problem(kind="missed", subject="celery-beat", since=instant(0), text="not running")
    digest = replace(beat, subject="digest")
    explained = (replace(beat, _explains=(digest,)),)
    assert subjects_after(metrics, explained, (beat, digest)) == ["celery-beat", "digest"]
