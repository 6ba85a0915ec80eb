"""Django's tasks, run by the worker of django-tasks-db."""

import signal
import time

import django
import pytest

from tests.integrations.django.conftest import SHOP
from tests.integrations.figures import documented, errors_of
from tests.support.now import now_when, queue_in


def start(project, *options):
    always = ["--queue-name=*", "--interval=0.05", "--no-startup-delay"]
    return project.start("django", "db_worker", *always, *options)


def test_every_task_is_counted_once_under_its_name_and_queue(project, figures):
    project.configure(documented("django.rst", "django-options"))
    project.configure(f"HISTOSTORE_TASKS['name'] = '{SHOP}.tasks.name_calls'")
    project.configure("HISTOSTORE_FLUSH_INTERVAL = '1h'")
    failed_id, gone_id = project.shell("""
        for each in (ok, ok.using(queue_name="mail"), unstorable, ping, tracked, tracked_async):
            each.enqueue()
        call.enqueue(target="reports.export")
        gone = ok.enqueue().db_result
        gone.task_path = "shop.removed"
        gone.save()
        print(fail.enqueue().id, gone.id)
    """).split()
    worker = start(project, "--batch")
    assert worker.wait() == 0

    assert figures.counts(queue="mail") == {"ok": (1, 0, 0)}
    assert figures.counts(queue="default") == {
        **dict.fromkeys(["ok", "tracked", "step", "tracked_async", "reports.export"], (1, 0, 0)),
        **dict.fromkeys(["fail", "unstorable", "shop.removed"], (0, 1, 0)),
    }
    errors = errors_of(figures.metrics)
    assert errors["fail", "ValueError"] == (1, "fail", failed_id)
    assert errors["removed", "histostore.errors.NotRegistered"] == (1, None, gone_id)
    assert figures.jobs()["tracked"].mean_cpu_seconds is not None
    assert figures.jobs()["tracked_async"].mean_cpu_seconds is None
    assert figures.restarts() == []
    assert "histostore's" not in worker.log


def test_a_database_that_cannot_store_a_failure_does_not_hide_the_tasks_error(project, figures):
    project.shell("fail_with_database.enqueue()")
    assert start(project, "--batch").wait() != 0

    assert figures.counts() == {"fail_with_database": (0, 1, 0)}
    assert [*errors_of(figures.metrics)] == [("fail_with_database", "ValueError")]


def test_the_immediate_backend_counts_only_what_is_tracked(project, figures):
    project.configure("del TASKS")
    project.shell("ok.enqueue(); tracked.enqueue()")

    assert figures.counts() == {"an earlier name": (1, 0, 0), "step": (1, 0, 0)}


@pytest.mark.parametrize("use_tz", [True, False])
def test_the_worker_its_queues_and_waits_are_seen(project, figures, use_tz):
    project.configure(f"USE_TZ = {use_tz}; TIME_ZONE = 'Asia/Tokyo'")
    began_at = time.time()
    project.shell("""
        from datetime import timedelta
        from django.utils import timezone
        hold.using(priority=10).enqueue()
        for hours_ago, due_in_hours in [(1, None), (5, -2), (9, 2)]:
            row = ok.using(queue_name="mail").enqueue().db_result
            row.enqueued_at -= timedelta(hours=hours_ago)
            if due_in_hours:
                row.run_after = timezone.now() + timedelta(hours=due_in_hours)
            row.save()
    """)
    worker = start(project, "--worker-id=first")

    report = now_when(
        lambda now: now.running and queue_in(now, "mail").depth and queue_in(now, "mail").workers,
        "a running task and a measured queue",
    )
    mail, [listed] = queue_in(report, "mail"), report.workers
    assert (mail.depth, mail.scheduled) == (2, 1)
    assert 0 <= mail.oldest_age_seconds - 7200 <= time.time() - began_at
    assert (listed.name, listed.slots, listed.busy) == ("first", 1, 1)
    assert report.running[0].job_class == f"{SHOP}.tasks.hold"

    (project.folder / "gate").touch()
    figures.wait_for_executions(3)
    now_when(lambda now: queue_in(now, "mail").depth == 0, "the queue to empty")
    assert worker.stop() == 0
    assert 0 <= figures.jobs()["ok"].mean_wait_seconds - 5400 <= time.time() - began_at
    assert figures.metrics.now().workers == ()
    assert figures.restarts() == []


def test_a_kill_and_the_task_limit_are_restarts(project, figures):
    project.shell("hold.using(priority=10).enqueue(); ok.enqueue()")
    worker = start(project)
    now_when(lambda now: now.running, "the task to start")
    assert list(figures.wait_for_fleet()) == ["django:*"]
    worker.stop(signal.SIGKILL)
    assert start(project, "--max-tasks=1").wait() == 0

    assert figures.counts() == {"hold": (0, 1, 0), "ok": (1, 0, 0)}
    assert [each[:2] for each in figures.restarts()] == [("crashed", "hold"), ("max_jobs", None)]


def test_a_task_that_a_second_signal_cuts_off_is_a_failure_and_no_restart(project, figures):
    project.shell("hold.enqueue()")
    worker = start(project)
    now_when(lambda now: now.running, "the task to start")
    # A signal that arrives while the handler still logs the first is taken for the first again.
    for signals in range(1, 1000):
        worker.process.terminate()
        worker.wait_for_log("Received Terminated", count=signals)
        if "terminating current task" in worker.log:
            break
    worker.wait()

    assert figures.counts() == {"hold": (0, 1, 0)}
    assert figures.restarts() == []


def test_a_worker_that_quits_on_an_error_has_crashed(project, figures):
    (project.folder / "db.sqlite3").unlink()

    assert start(project).wait() == 1
    assert figures.restarts() == [("crashed", None, None)]


def test_the_probe_measures_queues_that_have_no_worker(project, figures):
    project.shell("ok.using(queue_name='mail').enqueue()")
    package = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
    project.start("django", "histostore", "probe", f"{package}:default_task_backend")

    now_when(lambda now: queue_in(now, "mail").depth == 1, "the queue's depth")
