import base64
import contextlib
import html
import re
import signal
import socket
import subprocess

import psutil
import pytest

from tests.cli.support import announced_url, error_line, fetch, fetch_json
from tests.integrations.harness import WorkerCommand
from tests.support.browser import chromium, watched_page
from tests.support.servers import free_port
from tests.support.waiting import wait_until


def web(env, *arguments, cwd=None):
    return guarded_web(env, "--no-auth", *arguments, cwd=cwd)


def guarded_web(env, *arguments, cwd=None):
    return WorkerCommand(["-m", "histostore", "web", "--workers", "1", *arguments], env, cwd)


def token_of(server):
    server.wait_for_log("?token=")
    return re.search(r"token=(\w+)", server.log)[1]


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
        sockets = psutil.Process(server.pid).net_connections("all")
        assert [s.laddr for s in sockets if s.laddr] == [("127.0.0.1", port)]
        workers = server.children()
        assert server.stop(signal.SIGTERM) == 0
        assert workers and not any(worker.is_running() for worker in workers)


def test_the_default_address_is_loopback(cli):
    assert "127.0.0.1:8000" in cli("web", "--help").stdout


def test_a_password_takes_the_place_of_the_token(worker_env):
    with guarded_web(worker_env | {"HISTOSTORE_AUTH": "ops:s3cret"}, "--bind", "0") as server:
        url = announced_url(server)
        credentials = {"Authorization": f"Basic {base64.b64encode(b'ops:s3cret').decode()}"}
        assert (fetch(url)[0], fetch(url, credentials)[0]) == (401, 200)
        assert fetch(f"{url}/healthz")[0] == 200
        assert "s3cret" not in server.log and "token" not in server.log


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


@contextlib.contextmanager
def nginx(folder, location):
    port = free_port()
    temporary = "".join(
        f"{kind}_temp_path {folder};"
        for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off;"
        f"{temporary} server {{ listen 127.0.0.1:{port}; {location} }} }}"
    )
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_until(lambda: (folder / "pid").exists(), "nginx to listen")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.mark.parametrize("stripping", ["", "/"])
def test_behind_nginx_every_link_keeps_the_prefix(shop, worker_env, tmp_path, stripping):
    with web(worker_env, "--bind", "0", "--prefix", "jobs/") as server:
        direct = announced_url(server).removesuffix("/jobs")
        with nginx(tmp_path, f"location /jobs/ {{ proxy_pass {direct}{stripping}; }}") as proxy:
            status, page = fetch(f"{proxy}/jobs/")
            links = set(re.findall(r'(?:src|href)="(/[^"]*)"', page))
            assert status == 200 and len(links) > 5
            assert {fetch(proxy + html.unescape(link))[0] for link in links} == {200}


def test_script_name_is_a_prefix_too_and_a_probe_needs_none(worker_env):
    with web(worker_env | {"SCRIPT_NAME": "/jobs"}, "--bind", "0") as server:
        direct = announced_url(server).removesuffix("/jobs")
        assert fetch(f"{direct}/healthz")[0] == fetch(f"{direct}/jobs/healthz")[0] == 200
        assert 'href="/jobs/' in fetch(f"{direct}/jobs")[1]


def test_a_prefix_that_is_no_path_is_refused(cli):
    assert "such as /jobs" in error_line(cli("web", "--prefix", "https://example.org/jobs"))


def test_gunicorns_variable_is_read_but_cannot_open_another_address(worker_env):
    env = worker_env | {"GUNICORN_CMD_ARGS": "--access-logfile - --bind 127.0.0.1:1"}
    with web(env, "--bind", "0") as server:
        assert fetch(f"{announced_url(server)}/healthz")[0] == 200
        server.wait_for_log("GET /healthz")
        assert "--bind in GUNICORN_CMD_ARGS is ignored" in server.log


def test_it_needs_no_temporary_folder(worker_env, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import tempfile; tempfile.tempdir = '/missing'")
    env = worker_env | {"PYTHONPATH": f"{tmp_path}:{worker_env.get('PYTHONPATH', '')}"}
    with web(env, "--bind", "0") as server:
        assert fetch(announced_url(server))[0] == 200


def test_behind_plain_nginx_only_the_token_lets_anyone_in(shop, worker_env, tmp_path):
    with guarded_web(worker_env, "--bind", "0", "--prefix", "/jobs") as server:
        direct, token = announced_url(server).removesuffix("/jobs"), token_of(server)
        with nginx(tmp_path, f"location /jobs/ {{ proxy_pass {direct}; }}") as proxy:
            for path in ("", "api/jobs", "metrics", "now?token=wrong", "?token=", "?token=%FF"):
                status, text = fetch(f"{proxy}/jobs/{path}", {"Authorization": "Bearer wrong"})
                assert status == 401 and "link that histostore web printed" in text
            assert fetch(f"{proxy}/jobs/healthz")[0] == 200
            status, text = fetch(f"{proxy}/jobs/api/jobs", {"Authorization": f"Bearer {token}"})
            assert status == 200 and "shop.ping" in text


def test_a_browser_signs_in_and_no_log_or_referer_gets_the_token(shop, worker_env, tmp_path):
    env = worker_env | {"GUNICORN_CMD_ARGS": "--access-logfile -"}
    with guarded_web(env, "--bind", "0", "--prefix", "/jobs") as server, chromium() as browser:
        url, token = announced_url(server), token_of(server)
        direct, referers = url.removesuffix("/jobs"), []
        with watched_page(browser, direct) as page:
            page.on("request", lambda request: referers.append(request.headers.get("referer")))
            page.goto(f"{url}/?period=5m&token={token}")
            assert page.url == f"{url}/?period=5m" and "shop.ping" in page.content()
            [cookie] = page.context.cookies()
            assert (cookie["httpOnly"], cookie["sameSite"], cookie["path"]) == (
                True,
                "Lax",
                "/jobs",
            )
            assert cookie["name"].endswith(direct.rpartition(":")[2])
        assert any(referers) and token not in str(referers)

        location = f"access_log {tmp_path}/access; location /jobs/ {{ proxy_pass {direct}; }}"
        with (
            nginx(tmp_path, location) as proxy,
            watched_page(browser, proxy, tolerate="40") as page,
        ):
            page.goto("/jobs/now")
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            page.get_by_role("link", name="Jobs", exact=True).click()
            page.get_by_role("link", name="shop.ping").first.wait_for()
        server.wait_for_log("POST /jobs/now")
        assert "POST /jobs/now" in (proxy_log := (tmp_path / "access").read_text())
        assert token not in proxy_log and server.log.count(token) == 1
