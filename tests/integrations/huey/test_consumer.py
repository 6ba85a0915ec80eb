import signal

import pytest

from tests.integrations.examples import check_example
from tests.integrations.figures import Figures, errors_of
from tests.integrations.huey.test_tasks import only_in_huey_3
from tests.support.now import now_when, queue_in
from tests.support.waiting import wait_until

APP = "tests.integrations.huey.app"
CONSUMER = f"-m huey.bin.huey_consumer {APP}.huey -c 1 --max-delay 0.2"


@pytest.fixture
def figures(deployment):
    return Figures("tests.integrations.conformance.jobs.")


def test_the_example(deployment):
    check_example(
        deployment,
        "huey",
        module="huey.bin.huey_consumer",
        send="send_receipt(7).id",
        probe="huey",
        job="shop.send_receipt",
        queue="shop",
    )


@pytest.mark.parametrize("order", ["before", "after"])
def test_sentry_changes_nothing(deployment, figures, order):
    deployment.env["OTHER_TOOLS"] = order
    deployment.producer(APP)("succeed().id, flaky().id")
    deployment.worker(CONSUMER)
    figures.wait_for_executions(3)
    assert figures.counts() == {"succeed": (1, 0, 0), "flaky": (0, 1, 1)}
    assert all(job.mean_wait_seconds for job in figures.jobs().values())


@only_in_huey_3
def test_a_process_that_has_done_its_tasks_is_a_restart(deployment, figures):
    deployment.producer(APP)("[succeed().id for _ in range(3)]")
    consumer = deployment.worker(f"{CONSUMER} -k process --max-tasks 2")
    figures.wait_for_executions(3)
    assert consumer.stop(signal.SIGINT) == 0
    assert figures.restarts() == [("max_jobs", None, None)]


def test_processes_on_sqlite_without_insights_give_depth_and_lost_tasks(deployment, figures):
    deployment.env |= {"ON_SQLITE": "true", "HISTOSTORE_INSIGHTS": "false"}
    task_id, *_ = deployment.producer(APP)("die().id, hold('held').id, succeed().id, succeed().id")
    deployment.worker(f"{CONSUMER} -k process")
    figures.wait_for_executions(1)
    now = now_when(lambda now: now.running and queue_in(now, "shop").depth == 2, "the backlog")
    assert queue_in(now, "shop").oldest_age_seconds > 0
    assert errors_of(figures.metrics) == {
        ("die", "histostore.errors.WorkerLost"): (1, None, task_id)
    }


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_a_cold_shutdown_fails_the_running_task_and_is_no_restart(deployment, figures, kind):
    deployment.env["HISTOSTORE_FLUSH_INTERVAL"] = "1h"
    deployment.producer(APP)("hold('held').id")
    consumer = deployment.worker(f"{CONSUMER} -k {kind}")
    wait_until((deployment.folder / "held").exists, "the task to start", 90)
    consumer.wait_for_signal_handlers()
    assert consumer.stop(signal.SIGTERM) == 0
    figures.wait_for_executions(1)
    assert figures.counts() == {"hold": (0, 1, 0)}
    assert figures.restarts() == []


SETTINGS = """
import os

SECRET_KEY = "for the tests"
INSTALLED_APPS = ["huey.contrib.djhuey", "histostore.integrations.django"]
HUEY = {"name": "shop", "url": os.environ["BROKER_URL"], "immediate": False}
TASKS = {"default": {"BACKEND": "huey.contrib.djhuey.tasks_backend.HueyBackend"}}
"""
TASKS = """
import django, histostore, importlib
from histostore.integrations.huey import instrument
from huey.contrib.djhuey import HUEY

instrument(HUEY)
task = importlib.import_module("django.tasks" if django.VERSION >= (6,) else "django_tasks").task

@task
@histostore.track
def send_receipt(order_id):
    pass
"""


@only_in_huey_3
def test_a_django_task_counts_once_under_its_own_name(deployment, figures):
    (deployment.folder / "settings.py").write_text(SETTINGS)
    (deployment.folder / "shop.py").write_text(TASKS)
    (deployment.folder / "manage.py").write_text(
        "import shop, django.core.management as m; m.execute_from_command_line()"
    )
    deployment.env["DJANGO_SETTINGS_MODULE"] = "settings"
    deployment.producer("shop")("send_receipt.enqueue(7).id")
    consumer = deployment.worker("manage.py run_huey")
    figures.wait_for_executions(1)
    consumer.wait_for_signal_handlers()
    assert consumer.stop(signal.SIGINT) == 0
    assert figures.counts() == figures.counts(queue="shop") == {"shop.send_receipt": (1, 0, 0)}
