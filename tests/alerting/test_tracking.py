from dataclasses import replace

import pytest

from histostore.alerting.checker import Checker
from histostore.alerting.tracking import CheckerState, update
from histostore.alerts import Alerts, Rule
from histostore.detect.problems.results import MANY, Mute, Problem, ProblemsReport, problem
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


class Story:
    """Checks a minute apart. A problem that is not listed has recovered, unless one says else."""

    def __init__(self):
        self.now, self.state, self.alerts = 0, CheckerState(), Alerts()

    def check(self, minutes, *problems, _ending=lambda *_: "recovered", **more):
        for _ in range(minutes):
            self.now += 60
            report = ProblemsReport(
                at=instant(self.now), problems=problems, _ending=_ending, **more
            )
            incidents = update(self.state, report, self.alerts, 120, str(self.now))
            self.state = CheckerState(incidents=incidents)
        self.first, *_ = tracked = sorted(incidents.values(), key=lambda t: t.incident.began_at)
        return [(each.incident.kind, each.incident.ending) for each in tracked]


MISSED = problem("missed", "nightly", 0, "did not run")
NO_WORKERS = problem("no_workers", "mail", 0, "no worker", queues=("mail",))


def test_a_second_outage_is_told_although_an_effect_of_the_first_still_lasts():
    story, outage = Story(), replace(NO_WORKERS, _explains=(MISSED,))
    story.check(10, outage)
    assert story.check(60, MISSED) == [("no_workers", None)]
    assert story.first.incident.queues == ("mail",)
    again = replace(outage, since=instant(story.now))
    assert story.check(2, again) == [("no_workers", "replaced"), ("no_workers", None)]


def test_a_broker_whose_queues_pass_the_limit_in_turn_is_one_incident():
    story, first = Story(), problem("broker", "mail", 0, "down", queues=("mail",))
    story.check(1, first)
    assert story.check(9, replace(first, subject=MANY, queues=("bulk", "mail"))) == [
        ("broker", None)
    ]


def test_a_failing_class_that_never_runs_again_is_given_up_after_a_day():
    story, unsure = Story(), frozenset([FAILING.key])
    story.check(1, FAILING)
    assert story.check(1400, _unsure=unsure) == [("failing", None)]
    assert story.check(100, _unsure=unsure) == [("failing", "removed")]


def test_turning_off_what_is_left_of_an_incident_is_no_recovery():
    story, backlog = Story(), replace(NO_WORKERS, kind="backlog")
    story.check(5, NO_WORKERS)
    story.check(5, backlog)
    story.alerts = Alerts((Rule("backlog", None, float("inf")),))
    assert story.check(4) == [("no_workers", "removed")]


def test_turning_off_a_scheduler_closes_its_incident():
    story = Story()
    story.check(5, replace(MISSED, subject="celery-beat", _explains=(MISSED,)))
    story.alerts = Alerts((Rule("missed", "celery-beat", float("inf")),))
    assert story.check(4, _ending=lambda *_: None) == [("missed", "removed")]


def test_a_mute_begins_and_ends_for_an_incident_that_is_out_of_sight():
    story = Story()
    story.check(1, FAILING)
    mutes = (Mute(pattern="failing:m*", until=instant(600), reason=None),)
    for minutes, is_muted in ((1, True), (10, False)):
        story.check(minutes, _ending=None, mutes=mutes)
        assert story.first.is_muted == is_muted


def test_trouble_with_the_store_belongs_to_no_queue_whatever_it_explains():
    story = Story()
    story.check(1, problem("store", "shop", 0, "full", _explains=(NO_WORKERS,)))
    assert story.first.incident.queues == ()


@pytest.mark.parametrize(("at_once", "incidents"), [(20, 1), (4, 9)])
def test_a_storm_whose_quiet_classes_are_found_late_makes_no_more_pages(at_once, incidents):
    story, failing = Story(), [replace(FAILING, subject=f"job{n}") for n in range(80)]
    for count in range(at_once, 81, at_once):
        found = story.check(15, *failing[:count])
    assert found == [("failing", None)] * incidents


def test_a_storm_has_not_recovered_because_one_of_its_classes_has():
    story = Story()
    story.check(1, *(replace(FAILING, subject=f"job{n}") for n in range(20)))

    def ending(kind, subject, *_):
        return "recovered" if subject == "job0" else "removed"

    assert story.check(4, _ending=ending) == [("failing", "removed")]


def test_a_checker_that_can_store_nothing_for_days_gives_each_return_a_new_id(metrics):
    checker, ids = Checker(metrics, 0), []
    for hour in range(24 * 9):
        problems = (FAILING,) * (hour in (0, 3, 27, 60, 200))
        at = instant(3600 * (hour + 1))
        checker._judge(ProblemsReport(at=at, problems=problems, _ending=lambda *_: "recovered"))
        ids += [*checker.state.incidents][-1:] * len(problems)
    assert len(set(ids)) == len(ids) == 5


def test_an_open_incident_is_listed_as_what_it_has_become(metrics, monkeypatch):
    empty, checker = metrics.problems(), Checker(metrics, 0)
    backlog = problem("backlog", "mail", empty.at.timestamp(), "jobs wait", queues=("mail",))
    stuck = replace(backlog, kind="stuck", subject="sync", text="it hangs", _explains=(backlog,))
    listed = []
    for seconds, problems in enumerate([(backlog,), (stuck,), ()]):
        at = instant(empty.at.timestamp() + seconds)
        report = replace(empty, at=at, problems=problems, _ending=lambda *_: "recovered")
        monkeypatch.setattr(type(metrics), "problems", lambda _, report=report: report)
        checker.check()
        listed += [(each.text, each.ending) for each in metrics.incidents().incidents]
    assert listed == [
        (backlog.text, None),
        ("sync: stuck (it began with mail: backlog)", None),
        (backlog.text, "recovered"),
    ]


def test_a_problem_that_another_explains_on_and_off_pages_only_twice():
    story, explaining = Story(), replace(WORKER, _explains=(FAILING,))
    for _ in range(10):
        story.check(1, WORKER, FAILING)
        story.check(3, explaining)
    assert sorted(story.check(30, explaining), key=str) == [
        *[("failing", "replaced")] * 2,
        ("worker", None),
    ]


def test_a_storm_that_flickers_pages_only_twice():
    story = Story()
    for _ in range(6):
        story.check(5, *(problem("failing", f"job{n}", story.now, "fails") for n in range(20)))
        story.check(15)
    assert story.check(30) == [("failing", "recovered")] * 2


def test_a_problem_that_goes_on_in_another_incident_has_not_recovered():
    story = Story()
    story.check(1, FAILING)
    story.check(5)
    story.check(1, FAILING)
    story.check(1, replace(WORKER, _explains=(FAILING,)))
    assert story.check(40, FAILING)[1:] == [("failing", "replaced"), ("worker", None)]
