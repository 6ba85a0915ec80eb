import os
import threading

import pytest
from celery import Celery
from huey import MemoryHuey

import histostore
from histostore.integrations import celery, huey
from histostore.testing import capture


def facts(captured):
    return [(run.job_class, run.queue, run.outcome) for run in captured.runs]


@pytest.mark.parametrize("enabled", [True, False])
def test_runs_are_kept_and_not_sent_with_no_thread_or_file(enabled, metrics_with):
    metrics, threads = metrics_with(enabled=enabled), threading.active_count()
    with capture() as captured:
        histostore.record("recorded", 1.5, error=KeyError())
        with histostore.track("outer", queue="mail"), histostore.track("step"):
            pass
        histostore.begin("begun").finish("retry")
        assert histostore.flush()
        assert threading.active_count() <= threads and not os.listdir(os.environ["TMPDIR"])
    histostore.record("after", 1)

    assert facts(captured) == [
        ("recorded", "default", "failure"),
        ("step", "mail", "success"),
        ("outer", "mail", "success"),
        ("begun", "default", "retry"),
    ]
    assert captured.runs[0].seconds == 1.5
    assert histostore.flush(30)
    assert [job.job_class for job in metrics.jobs().jobs] == ["after"] * enabled


def polls():
    histostore.current().outcome = "retry"


def test_eager_tasks_have_a_current_run_and_only_capture_sees_them(metrics):
    app, instance = Celery(set_as_current=False), MemoryHuey("shop", immediate=True)
    app.conf.update(task_always_eager=True, task_eager_propagates=True)
    celery.instrument(app)
    huey.instrument(instance)
    celery_task, huey_task = app.task(polls, name="polls", queue="mail"), instance.task()(polls)

    celery_task.delay()
    huey_task().get()
    assert histostore.current() is None
    with capture() as captured:
        celery_task.delay()
        huey_task()

    assert facts(captured) == [("polls", "mail", "retry"), (f"{__name__}.polls", "shop", "retry")]
    assert histostore.flush(30) and metrics.jobs().jobs == ()
