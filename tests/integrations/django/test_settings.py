"""settings.py reaches every process of a project."""

import shlex

import pytest
import rq

from tests.integrations.django.conftest import SHOP
from tests.integrations.figures import documented
from tests.support.servers import RedisServer


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_celery_records_where_the_settings_say(project, figures, pool):
    with RedisServer() as broker:
        project.configure(f"CELERY_BROKER_URL = {broker.url!r}")
        project.shell(f"from {SHOP}.celery import count_users; count_users.delay()")
        options = ["--pool", pool, "--concurrency=1", "--without-mingle", "--without-gossip"]
        project.start("celery", "-A", f"{SHOP}.celery", "worker", *options)
        figures.wait_for_executions(1)

        assert figures.counts() == {"count_users": (1, 0, 0)}
        assert figures.jobs()["count_users"].mean_wait_seconds > 0
        assert list(figures.wait_for_fleet()) == ["celery:celery"]


def test_django_rq_records_where_the_settings_say(project, figures):
    with RedisServer() as broker:
        project.configure(documented("rq.rst", "rq-django"))
        project.configure(f"""
            INSTALLED_APPS += ["django_rq"]
            RQ_QUEUES = {{"default": {{"URL": {broker.url!r}}}}}
        """)
        # It sends Django's task signals inside the job, as a task backend on RQ does.
        rq.Queue(connection=broker.client).enqueue(f"{SHOP}.tasks.announce")
        assert project.start("django", "rqworker", "default", "--burst").wait() == 0

    assert figures.counts() == {"announce": (1, 0, 0), "step": (1, 0, 0)}
    assert figures.jobs()["announce"].mean_cpu_seconds is not None


def test_arguments_beat_the_settings_which_beat_the_environment(project, namespace):
    project.configure("""
        import datetime, histostore
        histostore.configure(max_series=77)
        HISTOSTORE_MAX_SERIES = 88
        HISTOSTORE_RETENTION = datetime.timedelta(hours=2)
        HISTOSTORE_RELEASE = ""
    """)
    script = """
        from django.test import override_settings
        from histostore.process.runtime import runtime
        own = runtime().settings
        print(own.max_series, own.namespace, own.retention, own.release)
        with override_settings(HISTOSTORE_ENABLED=False):
            print(runtime().settings.enabled)
        print(runtime().settings.enabled)
    """
    printed = project.shell(script, HISTOSTORE_NAMESPACE="other", HISTOSTORE_RELEASE="v1")

    assert printed.split() == ["77", namespace, "7200.0", "v1", "False", "True"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("HISTOSTORE_URL = 'localhost'", "HISTOSTORE_URL must start with one of redis://"),
        ("HISTOSTORE_TASKS = {'ingore': 1}", "no key 'ingore'; the keys are supervisor, ignore"),
        (
            "HISTOSTORE_TASKS = {'NAME': 'os.nothing'}",
            "HISTOSTORE_TASKS['name'] cannot be imported",
        ),
        ("HISTOSTORE_REDIS_URL = 'redis://'", "Did you mean HISTOSTORE_URL?"),
    ],
)
def test_a_mistake_is_named(project, line, complaint):
    project.configure(line)
    result = project.manage("check", "--fail-level", "WARNING")

    assert result.returncode != 0
    assert complaint in result.stderr


def test_the_command_line_has_the_projects_settings(project, namespace):
    result = project.manage(*shlex.split(documented("django.rst", "django-doctor"))[2:])

    assert result.returncode == 0, result.stderr
    assert f"Namespace    {namespace}\n" in result.stdout
    assert project.manage("histostore", "job", "none", "--period", "5m").returncode == 2
