import os
import subprocess
import sys

import pytest

from tests.cli.support import error_line
from tests.support.servers import RedisServer, free_port

COMMANDS = [
    "demo",
    "web",
    "check",
    "now",
    "incidents",
    "schedules",
    "top",
    "job",
    "errors",
    "tenants",
    "profile",
    "runs",
    "report",
    "deploys",
    "compare",
    "mark-deploy",
    "mute",
    "unmute",
    "clear",
    "run",
    "watch",
    "probe",
    "doctor",
]


def test_with_no_arguments_it_lists_every_command(cli):
    result = cli()
    listed = result.stdout.partition("Commands:\n")[2].splitlines()
    assert (result.returncode, [line.split()[0] for line in listed]) == (0, COMMANDS)


def test_no_command_imports_numpy_or_flask_for_its_help():
    source = """if True:
        import sys
        from histostore.cli.main import commands
        for name in sys.argv[1:]:
            commands.main([name, "--help"], standalone_mode=False)
            assert not {"numpy", "flask"} & sys.modules.keys(), name
    """
    subprocess.run([sys.executable, "-c", source, *COMMANDS], check=True)


@pytest.mark.parametrize(
    "command", [["top"], ["job", "A"], ["mark-deploy", "v1"], ["compare"], ["clear", "--yes"]]
)
def test_an_unreachable_redis_is_one_line_with_the_address_and_no_password(cli, command):
    port = free_port()
    result = cli(*command, "--url", f"redis://app:hunter2@127.0.0.1:{port}/0")
    assert f"127.0.0.1:{port}" in error_line(result)
    assert "hunter2" not in result.stdout + result.stderr


def test_a_wrong_password_is_not_repeated(cli):
    with RedisServer("--requirepass", "right") as server:
        result = cli("top", "--url", f"redis://:hunter2@127.0.0.1:{server.port}")
    assert "hunter2" not in error_line(result)


@pytest.mark.parametrize("url", ["redis://:hunt@er2@localhost", "unix:///r.sock?password=hunter2"])
def test_a_url_typed_in_the_wrong_place_loses_its_password(cli, url):
    line = error_line(cli("top", url))
    assert "hunt" not in line and "er2" not in line
    assert "histostore top --help" in line


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["tpo"], {}, "No such command"),
        (["top", "--period", "soon"], {}, "period"),
        (["top", "--url", "localhost:6379"], {}, "redis://"),
        (["top"], {"HISTOSTORE_INSIGHTS": "maybe"}, "HISTOSTORE_INSIGHTS"),
        (["compare", ""], {}, "must not be empty"),
        (["top", "--limit", "x" * 100_000], {}, "--limit"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(cli, arguments, variables, cause):
    line = error_line(cli(*arguments, **variables))
    assert cause in line and len(line) < 600


def test_options_beat_the_environment(cli, shop, redis_url, namespace):
    elsewhere = {"HISTOSTORE_URL": f"redis://127.0.0.1:{free_port()}", "HISTOSTORE_NAMESPACE": "x"}
    result = cli("top", "--url", redis_url, "--namespace", namespace, **elsewhere)
    assert "shop.ping" in result.stdout


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_is_not_taken_for_a_finding(shop, worker_env, form):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        command = [sys.executable, "-m", "histostore", "top", *form]
        result = subprocess.run(command, env=worker_env, stdout=closed, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (2, b"")


def test_an_application_that_cannot_be_imported_is_not_called_our_fault(cli, tmp_path):
    (tmp_path / "shop.py").write_text("import os; os.environ['SHOP_BROKER']")
    line = error_line(cli("probe", "shop:app", cwd=tmp_path))
    assert "Cannot load shop:app: KeyError: 'SHOP_BROKER'" in line
