"""The examples in docs/rq.rst, run as they are written."""

import shlex

import pytest

from tests.integrations.figures import documented
from tests.integrations.harness import WorkerCommand
from tests.integrations.rq import jobs


def test_the_command_records_a_job(queue, broker, worker_env, figures):
    program, *arguments = shlex.split(documented("rq.rst", "rq-command"))
    queue.enqueue(jobs.nap)

    with WorkerCommand(
        ["-m", f"{program}.cli", *arguments], worker_env | {"RQ_REDIS_URL": broker.url}
    ):
        figures.wait_for_executions(1)

    assert figures.counts() == {"nap": (1, 0, 0)}


def test_the_subclass_names_its_supervisor_and_ignores_jobs(queue, start, figures, tmp_path):
    (tmp_path / "workers.py").write_text(documented("rq.rst", "rq-subclass"))
    (tmp_path / "health.py").write_text("def ping(): pass")
    ping = queue.enqueue("health.ping")
    queue.enqueue(jobs.nap)

    start("workers.BillingWorker", "--path", tmp_path)
    figures.wait_for_executions(1)

    assert ping.is_finished
    assert figures.counts() == {"nap": (1, 0, 0)}
    assert list(figures.wait_for_fleet()) == ["billing"]


@pytest.mark.parametrize("command", ["rqworker", "rqworker-pool"])
def test_django_rq_uses_the_worker_class(command, queue, broker, worker_env, figures, tmp_path):
    (tmp_path / "settings.py").write_text(
        'SECRET_KEY = "test"\n'
        'INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "django_rq"]\n'
        f'RQ_QUEUES = {{"default": {{"URL": "{broker.url}"}}}}\n'
        + documented("rq.rst", "rq-django")
    )
    queue.enqueue(jobs.nap)
    queue.enqueue(jobs.fail)
    arguments = ["-m", "django", command, "default", "--burst", "--settings", "settings"]

    with WorkerCommand(arguments, worker_env, cwd=tmp_path) as worker:
        assert worker.wait() == 0

    assert figures.counts() == {"nap": (1, 0, 0), "fail": (0, 1, 0)}
