import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import histostore
from tests.cli.support import error_line
from tests.support.browser import serving
from tests.support.programs import run_program
from tests.support.waiting import wait_until
from webui import create_app


@pytest.fixture
def deploy(metrics):
    def mark_among_runs(label, minutes_ago, **seconds_before_and_after):
        at = time.time() - minutes_ago * 60
        histostore.mark_deploy(label, at=at)
        for job_class, sides in seconds_before_and_after.items():
            for direction, seconds in zip((-1, 1), sides, strict=True):
                for run in range(400 if seconds else 0):
                    ended_at = at + direction * 60 * (1 + run % 20)
                    histostore.record(job_class, seconds * (0.8 + run % 41 / 100), at=ended_at)
        assert histostore.flush(timeout=60)

    return mark_among_runs


def test_a_regression_exits_1_and_is_listed_first(cli, deploy):
    deploy("v2 [b]", 40, fixed=(3, 1), slowed=(1, 3), same=(1, 1), new=(0, 1), old=(1, 0))
    result = cli("compare")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 1
    assert lines[0].startswith("Deploy v2 [b] at ")
    assert lines.index("regressed slowed") < lines.index("improved fixed")
    assert "→" in lines[lines.index("regressed slowed") + 1]
    assert {"appeared new", "vanished old"} <= set(lines)
    assert lines[-1] == "1 regressed, 1 improved, 1 unchanged, 2 not enough data"


def test_a_prefix_chooses_the_deploy_and_no_regression_exits_0(cli, deploy, metrics):
    deploy("aaa111 Harmless", 140, job=(1, 1))
    deploy("bbb222 Harmful", 40, job=(1, 3))
    assert cli("compare", "aaa").returncode == 0
    result = cli("compare", "--deploy", "bbb", "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout) == metrics.compare("bbb").to_dict()


def test_it_exits_2_when_it_cannot_tell(cli, deploy):
    assert "mark-deploy" in error_line(cli("compare"))
    deploy("v1", 40, new=(0, 1))
    assert "enough runs" in error_line(cli("compare"))
    assert "v9" in error_line(cli("compare", "v9"))
    assert "deploy" in error_line(cli("compare", ""))


def test_a_mark_that_no_worker_runs_exits_2(cli, deploy, worker_env, metrics):
    source = "import histostore, time; histostore.begin('long'); time.sleep(600)"
    environment = {**worker_env, "HISTOSTORE_RELEASE": "v1"}
    with subprocess.Popen([sys.executable, "-c", source], env=environment) as worker:
        try:
            wait_until(lambda: metrics.now().workers and metrics.deploys().deploys, "the worker")
            # The worker's own mark is moved to when such a release would have gone out.
            store = metrics._store.snapshot()
            [own] = metrics._store.client.zrange(store.keys.deploys, 0, -1)
            metrics._store.client.zadd(store.keys.deploys, {own: store.now - 7200})
            deploy("v2", 40, job=(1, 1))
            assert "No worker runs v2" in error_line(cli("compare", "v2"))
        finally:
            worker.kill()


def test_the_recipe_for_a_hosted_runner_exits_as_the_command_does(
    cli, deploy, metrics_with, worker_env
):
    page = (Path(__file__).parents[2] / "docs/deploys.rst").read_text()
    script = re.search(r" +login=\$\(.*?esac", page, re.DOTALL)[0]
    worker = "import histostore; histostore.record('job', 1)"
    run_program(worker, worker_env | {"HISTOSTORE_RELEASE": "just out"})
    deploy("good", 240, job=(1, 1))
    deploy("bad & slow", 140, job=(1, 3))
    app = create_app(metrics=metrics_with(auth="ci:secret"))
    assert app.test_client().post("/api/compare", auth=("ci", "secret")).status_code == 405

    with serving(app) as origin:

        def gate(version, auth="ci:secret"):
            own = {"UI": origin, "VERSION": version, "HISTOSTORE_AUTH": auth}
            return subprocess.run(["sh", "-c", script], env=own | {"PATH": os.environ["PATH"]})

        for version, status in {"good": 0, "bad & slow": 1, "just out": 2, "absent": 2}.items():
            assert gate(version).returncode == cli("compare", version).returncode == status
        assert gate("good", "ci:wrong").returncode == 2
    assert histostore.Metrics().compare().deploy.label == "just out"
