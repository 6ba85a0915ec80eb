import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

import histostore
from histostore.cli.run import _machine_timezone
from tests.integrations.figures import documented
from tests.integrations.harness import WorkerCommand
from tests.support.programs import run_program
from tests.support.servers import free_port
from tests.support.waiting import wait_until

EVERY_MINUTE = ("--schedule", "* * * * *")


def test_input_output_and_status_pass_through_and_the_cost_is_the_childs(cli, metrics_with):
    source = (
        "import sys, time; held = bytes(range(250)) * 600_000\n"
        "while time.process_time() < 0.3: pass\n"
        "print(input().upper(), sys.argv[1:]); print('note', file=sys.stderr)"
    )
    result = cli(
        "run", "export", *EVERY_MINUTE, "--", sys.executable, "-c", source, "--help", input="a"
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "A ['--help']\n", "note\n")
    job = metrics_with(insights=True).job("export")
    assert job.successes == 1 and job.mean_cpu_seconds >= 0.29 and job.peak_memory_bytes > 150e6
    [schedule] = json.loads(cli("schedules", "--json").stdout)["schedules"]
    assert (schedule["state"], schedule["source"]) == ("ok", "run")
    assert "export  ok" in cli("schedules").stdout


def test_a_script_with_no_first_line_runs_as_it_does_in_a_crontab(cli, tmp_path):
    script = tmp_path / "backup"
    script.write_text('echo "$1"; exit 3')
    script.chmod(0o755)
    result = cli("run", "backup", "--", "backup", "a b", PATH=str(tmp_path))
    assert (result.returncode, result.stdout) == (3, "a b\n")


@pytest.mark.parametrize(
    ("target", "zone"),
    [("zoneinfo/Europe/Paris", "Europe/Paris"), ("zoneinfo/Etc/UTC", "UTC"), ("copy", "UTC")],
)
def test_a_schedule_is_in_the_machines_zone_as_its_crontab_is(tmp_path, target, zone):
    (link := tmp_path / "localtime").symlink_to(target)
    assert _machine_timezone(str(link)) == zone


def test_a_peak_that_was_only_inherited_is_absent(cli, metrics_with):
    assert cli("run", "tiny", "--", "true").returncode == 0
    assert metrics_with(insights=True).job("tiny").peak_memory_bytes is None


@pytest.mark.parametrize(
    ("command", "status", "error_type"),
    [
        (["sh", "-c", "exit 3"], 3, "exit status 3"),
        (["sh", "-c", "kill -9 $$"], -9, "killed by SIGKILL"),
        (["no-such-program"], 127, "FileNotFoundError"),
    ],
)
def test_a_failure_keeps_its_status_and_is_a_problem_at_once(
    cli, metrics, command, status, error_type
):
    assert cli("run", "export", *EVERY_MINUTE, "--", *command).returncode == status
    assert [each.error_type for each in metrics.errors().errors] == [error_type]
    assert [(each.kind, each.subject) for each in metrics.problems().problems] == [
        ("failing", "export")
    ]


def test_a_signal_reaches_the_command_and_it_takes_no_queues_jobs(worker_env, metrics):
    script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    with WorkerCommand(
        ["-m", "histostore", "run", "loop", *EVERY_MINUTE, "--", "sh", "-c", script], worker_env
    ) as run:
        run.wait_for_log("ready")
        wait_until(
            lambda: [each.state for each in metrics.schedules().schedules] == ["running"],
            "its start",
        )
        wait_until(lambda: metrics.now().running, "it to be listed")
        assert not any(queue.workers for queue in metrics.now().queues)
        assert run.stop(signal.SIGTERM) == 7


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["--schedule", "0 25 * * *"], {}, "bad hour field"),
        ([*EVERY_MINUTE, "--timezone", "CEST"], {}, "timezone must be"),
        (["--queue", " "], {}, "queue must not be empty"),
        (["--url", "localhost"], {}, "must start with"),
        ([], {"HISTOSTORE_NAMESPACE": "a b"}, "HISTOSTORE_NAMESPACE"),
    ],
)
def test_the_command_runs_whatever_is_wrong(cli, arguments, variables, cause):
    result = cli("run", "export", *arguments, "--", "echo", "done", **variables)
    assert (result.returncode, result.stdout) == (0, "done\n") and cause in result.stderr


def test_the_command_runs_while_redis_is_down(cli):
    url = f"redis://127.0.0.1:{free_port()}"
    result = cli("run", "export", *EVERY_MINUTE, "--", "echo", "done", HISTOSTORE_URL=url)
    assert (result.returncode, result.stdout) == (0, "done\n") and "unsent" in result.stderr


def test_its_start_does_not_wait_for_a_frozen_redis(server, worker_env, tmp_path):
    """The command itself thaws the server, whose client would otherwise wait for ever."""
    pid = server.client.info()["process_id"]
    os.kill(pid, signal.SIGSTOP)
    command = ["run", "thaw", *EVERY_MINUTE, "--", "kill", "-CONT", str(pid)]
    env = worker_env | {"HISTOSTORE_URL": f"{server.url}?socket_timeout=1000"}
    subprocess.run([sys.executable, "-m", "histostore", *command], env=env, check=True, timeout=60)
    assert (
        histostore.Metrics(server.url, namespace=env["HISTOSTORE_NAMESPACE"]).job("thaw").successes
        == 1
    )


def test_the_documented_examples_declare_their_schedules(cli, worker_env, metrics):
    line = shlex.split(documented("schedules.rst", "crontab-line"))
    assert cli(*line[6 : line.index("--")], "--", "true").returncode == 0
    run_program(documented("schedules.rst", "schedule-call"), worker_env)
    found = {each.name: (each.schedule, each.timezone) for each in metrics.schedules().schedules}
    assert found == {
        "db.backup": ("At 02:30 every day", "Europe/Paris"),
        "reports.nightly": ("At 03:00 on Monday through Friday", "America/New_York"),
    }
    assert cli("schedules", "--forget", "db.backup").returncode == 0
    assert [each.name for each in metrics.schedules().schedules] == ["reports.nightly"]


def test_a_schedule_follows_its_class_through_a_later_configure(worker_env, metrics, namespace):
    source = f"""
        import histostore
        histostore.schedule("ping", "* * * * *")
        histostore.configure(namespace={namespace!r})
        histostore.record("ping", 0.001, job_id="a1", outcome="failure")
    """
    early = {"HISTOSTORE_NAMESPACE": f"{namespace}-early", "HISTOSTORE_FLUSH_INTERVAL": "1h"}
    run_program(source, worker_env | early)
    [schedule] = metrics.schedules().schedules
    assert schedule.state == "failed" and "a1" in [due.job_id for due in schedule.recent]
    assert not histostore.Metrics(namespace=f"{namespace}-early").schedules().schedules
