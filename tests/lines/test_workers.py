import re
import time

import pytest

import histostore
import webui
from benchmarks import odd_workers
from histostore import settings
from histostore.detect.problems.running import duplicate_runs
from histostore.journal.records import details_of
from histostore.process.live import WorkerInfo
from histostore.process.role import Role
from histostore.process.runtime import Runtime
from histostore.storage.schema.live import Waiting, WorkerStatus
from tests.schedules.conftest import World
from tests.support.waiting import wait_until


@pytest.fixture
def fleet(metrics):
    """Start workers that have run so many jobs of each class in each of these past minutes."""
    workers = []

    def start(name, *spells, **facts):
        info = WorkerInfo(name, lambda: ["default"], lambda: 1, **facts)
        workers.append(own := Runtime(settings.current(), Role(info, name)))
        own.live.worker_id = len(workers)
        for minutes, job_class, count, seconds, error in spells:
            outcome = "failure" if error else "success"
            for at in [time.time() - 60 * minute for minute in minutes] * count:
                failure = own.describe(job_class, outcome, error)
                details = details_of(error=failure)
                own.add_run(job_class, "default", outcome, 0, seconds, at, details)
        own.start()
        assert own.flush(30)
        return own

    yield start
    for own in workers:
        own.close()


EARLIER, LATELY, ALWAYS = range(60, 7, -1), range(7, -1, -1), range(60, -1, -1)


def doing(minutes, seconds=0.5, error=None, classes=("mail", "sync")):
    return [(minutes, job_class, 10, seconds, error) for job_class in classes]


def found(metrics):
    return [(each.kind, each.subject) for each in metrics.problems().problems]


def test_one_worker_of_four_that_fails_every_job_is_the_only_problem(metrics, fleet):
    for name in "abc":
        fleet(name, *doing(ALWAYS))
    fleet("d", *doing(EARLIER), *doing(LATELY, error=OSError()))

    [problem] = metrics.problems().problems
    assert (problem.kind, problem.subject, problem.evidence.worker) == ("worker", "d", "d")
    assert {each.key for each in problem._explains} == {"failing:mail", "failing:sync"}
    assert problem.queues == ("default",) and "100% of its last" in problem.text
    assert 6 * 60 < time.time() - problem.since.timestamp() < 9 * 60
    good, *_, bad = metrics.now().workers
    assert (good.failures, good.mean_seconds, bad.failures, bad.retries) == (0, 0.5, 160, 0)
    assert good.executions in (180, 200) and abs(good.last_run_at.timestamp() - time.time()) < 60
    assert b'="d"' not in metrics.prometheus() and b'kind="worker"' in metrics.prometheus()

    client = webui.create_app(authorize=lambda: True).test_client()

    def order(query):
        return "".join(re.findall(r'process \d+">(\w)<', client.get(f"/now{query}").text))

    assert (order(""), order("?workers=name"), order("?workers=-failed")) == (
        "dabc",
        "abcd",
        "dabc",
    )


def test_a_class_that_fails_everywhere_stays_a_problem_beside_a_bad_worker(metrics, fleet):
    broken = *doing(EARLIER, classes=["pay"]), *doing(LATELY, error=KeyError(), classes=["pay"])
    for name in "abc":
        fleet(name, *doing(ALWAYS), *broken)
    fleet("d", *doing(EARLIER), *doing(LATELY, error=OSError()), *broken)
    assert found(metrics) == [("worker", "d"), ("failing", "pay")]


@pytest.mark.parametrize("count", [2, 40], ids=["few classes", "more than are compared"])
def test_a_bad_worker_does_not_hide_a_class_that_failed_before_it(metrics, fleet, count):
    classes = [f"job{number}" for number in range(count)]
    nightly = [([1440 * days + 300], "nightly", 1, 1, None) for days in range(1, 5)]
    fleet("a", *doing(range(30), classes=classes), *nightly, ([300], "nightly", 1, 1, KeyError()))
    fleet("b", *doing(range(8, 30), classes=classes), *doing(LATELY, 1, OSError(), classes))
    assert found(metrics) == [("worker", "b"), ("failing", "nightly")]


def test_a_worker_that_fails_at_one_small_class_is_named_with_it(metrics, fleet):
    for name in "abc":
        fleet(name, (range(9), "mail", 100, 1, None), (range(9), "scan", 5, 1, None))
    fleet("d", (range(9), "mail", 100, 1, None), (range(9), "scan", 5, 1, OSError()))
    [problem] = metrics.problems().problems
    assert problem.text.endswith("runs of scan failed, against 0% on its peers")


def test_one_worker_of_two_that_lives_and_takes_nothing_is_a_problem(metrics, fleet):
    fleet("a", *doing(ALWAYS))
    fleet("b", *doing(range(60, 4, -1)))
    fleet("standby")
    [problem] = metrics.problems().problems
    assert problem.text.startswith("b: it is alive and has taken no job for 5 min")


def test_a_worker_that_polls_may_lose_every_job_to_a_peer(metrics, fleet):
    fleet("a", *doing(ALWAYS), polls=True)
    fleet("b", *doing(range(60, 4, -1)), polls=True)
    assert found(metrics) == []


@pytest.mark.parametrize(("left", "problems"), [(0, []), (500, [("worker", "b")])])
def test_the_delayed_jobs_that_a_peer_held_are_nobody_else_s_share(metrics, fleet, left, problems):
    held = {"default": Waiting(0, scheduled=500)}
    holder = fleet("a", *doing(ALWAYS), held=held.copy)
    fleet("b", *doing(range(60, 4, -1)))
    held["default"] = Waiting(0, scheduled=left)
    assert holder.flush(30)
    assert found(metrics) == problems


def test_a_slow_worker_is_a_problem_and_slower_hardware_is_not(metrics, fleet):
    for name, seconds in zip("abcde", (0.5, 0.5, 0.5, 1, 6), strict=True):
        fleet(name, *doing(range(20), seconds))
    assert found(metrics) == [("worker", "e")]


def test_a_worker_that_gets_the_heavy_or_failing_jobs_is_not_blamed(metrics, fleet):
    for name in "ab":
        fleet(name, *doing(ALWAYS), (ALWAYS, "video", 1, 30, None))
    fleet("heavy", *doing(ALWAYS), (ALWAYS, "video", 30, 30, None))
    fleet("alone", *doing(ALWAYS), (LATELY, "import", 30, 1, KeyError()))
    fleet("batch", *doing(ALWAYS), ([1, 2], "mail", 100, 1, KeyError()))
    assert "worker" not in dict(found(metrics))


def test_a_simulated_fleet_is_quiet_and_its_bad_workers_are_found():
    assert odd_workers.false_problems(7, 200) == []
    assert all(odd_workers.is_found_in_five_minutes(7, fault) for fault in odd_workers.FAULTS)


def test_one_id_that_runs_twice_at_once_is_a_notice(metrics_with):
    metrics = metrics_with(flush_interval="1m")
    runs = [histostore.begin("export", job_id=each) for each in ("8f3a", "8f3a", "other")]
    wait_until(lambda: time.perf_counter() > runs[-1].started + 1.5, "the runs to overlap")
    assert histostore.flush(30)
    report = metrics.problems()
    page = webui.create_app(authorize=lambda: True).test_client().get("/now").text
    for run in runs:
        run.finish()

    [notice] = report.notices
    assert (notice.kind, notice.subject, report.problems) == ("duplicate", "export", ())
    assert "8f3a runs twice at once" in notice.text and page.count(">duplicate</span>") == 2


def test_runs_with_a_blank_id_are_no_duplicates():
    running = [("export", "default", "", 1, 60, None)] * 2
    status = WorkerStatus("a", "host", 1, [], None, 99, 2, 2, {}, running, 0, {})
    assert not [*duplicate_runs([status])]


def test_a_schedule_that_fires_twice_for_each_due_time_is_a_notice(configure):
    configure()
    world = World()
    world.now += 1
    world.declare_cron("digest", "0 * * * *")
    for copies, is_noticed in (2, False), (2, True), (1, False):
        world.now = world.now // 3600 * 3600 + 3600
        for _ in range(copies):
            world.run("digest")
        world.now += 300
        assert not world.problems()
        notices = [each.key for each in world.metrics.problems().notices]
        assert notices == ["duplicate:digest"] * is_noticed
