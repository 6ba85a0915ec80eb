"""Workers and readers of the first release work beside today's, on one namespace."""

import json
import subprocess
import sys

import pytest

import histostore
from tests.conftest import PROJECT_ROOT
from tests.support.now import now_when
from tests.support.programs import run_program
from tests.support.waiting import wait_until

RELEASED_COMMIT = "885347a"
RUNS = 600

WORKER = f"""
import sys, histostore
print(histostore.__file__, flush=True)
sys.stdin.read()
for number in range({RUNS}):
    seconds = (0.002, 0.25, 400)[number % 3]
    histostore.record(f"job{{number % 2}}", seconds, wait_seconds=2, cpu_seconds=0.001)
    with histostore.track("job0") as run:
        run.outcome = ("failure", "retry")[number % 2]
    if number % 30 == 0:
        assert histostore.flush(30)
"""
READER = """
import json, histostore
from histostore.storage.schema.tables import JOBS
metrics = histostore.Metrics()
report, totals = metrics.jobs(), metrics._store.totals(JOBS)
figures = "successes failures retries total_seconds max_seconds mean_cpu_seconds".split()
print(json.dumps({
    "jobs": {job.job_class: [getattr(job, name) for name in figures] for job in report.jobs},
    "histogram": [count for count in metrics.job("job1").histogram if count],
    "totals": sorted([sums["failures"], sums["wait_count"]] for _, sums in totals),
    "deploys": [deploy.label for deploy in metrics.deploys().deploys],
    "warnings": report.warnings,
}))
"""


@pytest.fixture
def versions(worker_env, tmp_path, monkeypatch):
    """The environments of the released code and of today's."""
    command = ["git", "-C", PROJECT_ROOT, "archive", RELEASED_COMMIT, "histostore"]
    subprocess.run(
        ["tar", "-x", "-C", tmp_path], input=subprocess.check_output(command), check=True
    )
    monkeypatch.chdir(worker_env["TMPDIR"])  # python -c imports from its working directory first
    env = {**worker_env, "HISTOSTORE_INSIGHTS": "true", "HISTOSTORE_RELEASE": "v1"}
    return {**env, "PYTHONPATH": str(tmp_path)}, env


def test_both_write_at_once_and_both_read_exact_totals(versions):
    workers = []
    for env in versions * 2:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        workers.append(subprocess.Popen([sys.executable, "-c", WORKER], env=env, **pipes))
        assert workers[-1].stdout.readline().decode().startswith(env["PYTHONPATH"])
    for worker in workers:
        worker.stdin.close()
    for worker in workers:
        assert (worker.stderr.read(), worker.wait()) == (b"", 0)

    half = len(workers) * RUNS // 2
    seconds = pytest.approx(half / 3 * 400.252, abs=1e-6)
    for env in versions:
        assert json.loads(run_program(READER, env).stdout) == {
            "jobs": {
                "job0": [half, half, half, seconds, 400, 0.001],
                "job1": [half, 0, 0, seconds, 400, 0.001],
            },
            "histogram": [half // 3] * 3,
            "totals": [[0, half], [half, half]],
            "deploys": ["v1"],
            "warnings": [],
        }


def test_the_acl_of_the_first_release_is_enough(server, configure, caplog):
    command = ["git", "-C", PROJECT_ROOT, "show", f"{RELEASED_COMMIT}:docs/redis.rst"]
    page = subprocess.check_output(command, text=True)
    server.client.execute_command(*page[page.index("ACL SETUSER") :].partition("\n\n")[0].split())
    url = server.url.replace("//", "//histostore:PASSWORD@")
    configure(url=url, namespace="histostore", flush_interval=0.05, release="v1")
    with histostore.track("long"):
        histostore.record("job", 1, outcome="failure", wait_seconds=2)
        now_when(lambda now: now.running, "the worker's status")
        wait_until(lambda: histostore.Metrics().errors().errors, "a flush in the background")
    assert histostore.flush(30)
    histostore.report_exit("shutdown")

    metrics = histostore.Metrics()
    report = metrics.jobs(period="8h")
    assert {job.job_class: job.executions for job in report.jobs} == {"long": 1, "job": 1}
    assert [deploy.label for deploy in metrics.deploys().deploys] == ["v1"]
    now_when(lambda now: not now.workers, "the worker to leave")
    assert report.warnings == () and "cannot write" not in caplog.text
