"""With a framework that is too old, or that has moved an internal name, the application starts."""

import pytest

from tests.support.programs import run_program

APPS = "tests.integrations.conformance.apps"
TOO_OLD = "from importlib import metadata; metadata.version = lambda package: '0.1'"
DJANGO = f"import os, django; os.environ['DJANGO_SETTINGS_MODULE'] = '{APPS}.django_settings'"
STARTS = {
    "celery": f"import {APPS}.celery_app",
    "dramatiq": f"import {APPS}.dramatiq_app",
    "huey": f"import {APPS}.huey_app",
    "taskiq": f"import {APPS}.taskiq_app",
    "django-tasks-db": f"{DJANGO}; django.setup()",
    "rq": "import os, redis; from histostore.integrations.rq import Worker\n"
    "client = redis.Redis.from_url(os.environ['BROKER_URL'])\n"
    "Worker(['shop'], connection=client, ignore='ping', tenant=print)",
}
MOVED = {
    "celery": "import billiard.compat; del billiard.compat.mem_rss",
    "rq": "import rq.utils; del rq.utils.utcparse",
}


@pytest.mark.parametrize(
    ("package", "difference"), [*((package, TOO_OLD) for package in STARTS), *MOVED.items()]
)
def test_there_is_one_warning_and_no_error(package, difference, deployment, monkeypatch):
    monkeypatch.chdir(deployment.folder)
    log = run_program(f"{difference}\n{STARTS[package]}", deployment.env).stderr
    assert log.count(f"histostore does not support {package} ") == 1
