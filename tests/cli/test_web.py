import base64
import signal
import socket

import psutil
import pytest

from tests.cli.support import announced_url, error_line, fetch, fetch_json
from tests.integrations.harness import WorkerCommand
from tests.support.servers import free_port


def web(env, *arguments, cwd=None):
    return WorkerCommand(["-m", "histostore", "web", "--workers", "1", *arguments], env, cwd)


def test_it_serves_the_namespace_it_is_given_whatever_other_apps_left_around(
    shop, worker_env, namespace, tmp_path
):
    (tmp_path / "gunicorn.conf.py").write_text("raise SystemExit('another app')")
    port = free_port()
    env = worker_env | {"HISTOSTORE_NAMESPACE": "other", "PORT": str(free_port())}
    with web(env, "--bind", f"localhost:{port}", "--namespace", namespace, cwd=tmp_path) as server:
        url = announced_url(server)
        assert len(fetch_json(f"{url}/api/jobs")["jobs"]) == 3
        assert fetch(f"{url}/api/job?job_class={'%F0%9F%8E%89' * 512}")[0] == 200
        assert fetch(url, {"Host": "example.com"})[0] in (400, 403)
        sockets = psutil.Process(server.pid).net_connections("all")
        assert [s.laddr for s in sockets if s.laddr] == [("127.0.0.1", port)]
        workers = server.children()
        assert server.stop(signal.SIGTERM) == 0
        assert workers and not any(worker.is_running() for worker in workers)


def test_the_default_address_is_loopback(cli):
    assert "127.0.0.1:8000" in cli("web", "--help").stdout


def test_another_address_is_refused_without_auth(cli):
    line = error_line(cli("web", "--bind", "0.0.0.0:0"))
    assert "HISTOSTORE_AUTH" in line and "--no-auth" in line


def test_with_auth_another_address_is_served_and_asks_for_the_password(worker_env):
    with web(worker_env | {"HISTOSTORE_AUTH": "ops:s3cret"}, "--bind", "0.0.0.0:0") as server:
        url = announced_url(server).replace("0.0.0.0", "127.0.0.1")
        credentials = {"Authorization": f"Basic {base64.b64encode(b'ops:s3cret').decode()}"}
        assert (fetch(url)[0], fetch(url, credentials)[0]) == (401, 200)
        assert fetch(f"{url}/healthz")[0] == 200
        assert "s3cret" not in server.log


def test_no_auth_allows_another_address_and_any_host_name(worker_env):
    with web(worker_env, "--bind", "0.0.0.0:0", "--no-auth") as server:
        url = announced_url(server).replace("0.0.0.0", "127.0.0.1")
        assert fetch(url, {"Host": "metrics.example.com"})[0] == 200


def test_it_starts_while_redis_is_down_with_a_warning_and_answers_503(worker_env):
    with web(worker_env, "--bind", "0", "--url", f"redis://127.0.0.1:{free_port()}") as server:
        assert fetch(announced_url(server))[0] == 503
        assert server.log.startswith("warning: ")


def test_a_busy_port_is_one_line(cli):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        line = error_line(cli("web", "--bind", f"127.0.0.1:{busy.getsockname()[1]}"))
    assert "in use" in line and "--bind" in line


@pytest.mark.parametrize("bind", ["localhost", "127.0.0.1:99999"])
def test_an_unreadable_address_shows_the_form(cli, bind):
    assert "HOST:PORT" in error_line(cli("web", "--bind", bind))
