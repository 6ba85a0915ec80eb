"""Follows docs/tutorial.rst in a project made by Django's own command."""

import os
import subprocess
import sys
from pathlib import Path

import histostore
from tests.alerting.conftest import receiver
from tests.integrations.figures import documented
from tests.integrations.harness import WorkerCommand
from tests.support.waiting import wait_until

CELERY = """
import os
from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
app = Celery("shop")
"""
HOME_PAGE = """
from django.contrib.auth.models import User
from django.test import Client
client = Client(SERVER_NAME="localhost")
client.force_login(User.objects.create_user("staff", is_staff=True))
print(client.get("/jobs/").content.decode())
"""


def test_from_a_new_project_to_a_chart_a_page_and_a_gate(server, configure, tmp_path):
    configure(url=server.url, namespace="histostore")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"CELERY_BROKER_URL": server.url, "PATH": path}

    def run(command, **more):
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(["sh", "-ec", command], env=env | more, **options)

    def step(name):
        text = documented("tutorial.rst", f"tutorial-{name}")
        return text.replace("redis://localhost:6379/2", server.url)

    def runs():
        return sum(job.executions for job in histostore.Metrics().jobs().jobs)

    assert run("django-admin startproject shop . && python manage.py migrate").returncode == 0
    (tmp_path / "shop/celery.py").write_text(CELERY)
    for name in ("settings", "urls", "celery"):
        with (tmp_path / f"shop/{name}.py").open("a") as file:
            print(step(name), file=file)

    worker = ["-m", "celery", "-A", "shop", "worker", "-c", "1", "--without-mingle"]
    with WorkerCommand(worker, env, cwd=tmp_path), receiver() as pager:
        run(step("job"))
        wait_until(runs, "the first run", timeout=60)
        home = run('python manage.py shell -c "$SOURCE"', SOURCE=HOME_PAGE).stdout
        assert "job_class=charge" in home

        run(step("break"))
        wait_until(lambda: runs() == 21, "the failures", timeout=60)
        for _ in range(2):
            assert run(step("check"), HISTOSTORE_NOTIFY=pager.url).returncode == 1
        [message] = pager.messages
        assert "ValueError" in message["message"] and "celery.py" in message["message"]

        gate = run(step("gate"))
        assert gate.returncode == 2 and "v2" in gate.stdout, gate
