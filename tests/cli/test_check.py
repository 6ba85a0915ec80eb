"""`histostore check`, with a real HTTP server and a real SMTP server to notify."""

import contextlib
import email
import email.policy
import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller

import histostore
from histostore.cli.notify import Announced
from histostore.detect.problems.results import Checked, ProblemsReport, problem
from histostore.query.results import instant
from tests.cli.support import error_line
from tests.support.servers import free_port
from tests.support.waiting import wait_until

SECRET = "s3cr3t"


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.status
            server.messages += [message] * (status == 200)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.messages = 200, []
        server.url = f"json://user:{SECRET}@127.0.0.1:{server.server_port}/{SECRET}?key={SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def checking(env, *arguments):
    command = [sys.executable, "-m", "histostore", "check", "--every", "0.1s", *arguments]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()
    assert process.returncode == 0


def record(name="nightly", outcome="success", hours_ago=0):
    histostore.record(name, 1, outcome=outcome, at=time.time() - hours_ago * 3600)
    assert histostore.flush(timeout=60)


def fail_a_nightly_job(name="nightly"):
    record(name, hours_ago=24)
    record(name, "failure", hours_ago=0.01)


def test_the_exit_status_tells_none_from_some_from_cannot_tell(cli, metrics):
    assert "No recent data" in error_line(cli("check"))
    record("other")
    calm = cli("check")
    assert (calm.returncode, calm.stdout.startswith("No problems in 1 class")) == (0, True)
    fail_a_nightly_job()
    result = cli("check", "--json")
    (found,) = json.loads(result.stdout)["problems"]
    assert (result.returncode, found["kind"], found["subject"]) == (1, "failing", "nightly")


def test_two_checks_and_a_restart_announce_a_problem_once(
    cli, metrics, hook, worker_env, namespace
):
    fail_a_nightly_job()
    env = {**worker_env, "HISTOSTORE_PUBLIC_URL": "https://jobs.example.org/ui/"}
    with checking(env, "--notify", hook.url), checking({**env, "HISTOSTORE_NOTIFY": hook.url}):
        wait_until(lambda: hook.messages, "the first message", timeout=120)
        assert cli("check", "--notify", hook.url).returncode == 1
        record()
        wait_until(lambda: len(hook.messages) > 1, "the second message", timeout=120)
    began, ended = hook.messages
    assert began["title"] == f"histostore ({namespace}): Problem, nightly"
    assert began["message"].splitlines()[1] == "https://jobs.example.org/ui/job?job_class=nightly"
    assert ended["message"].startswith("Ended: nightly: failing")


def test_a_failed_delivery_is_logged_without_secrets_and_sent_later(cli, metrics, hook):
    fail_a_nightly_job("<!channel> @everyone [a](https://b)\n")
    hook.status = 500
    refused = cli("check", "--notify", hook.url)
    assert "URL number 1 (json) was not delivered" in refused.stderr
    assert SECRET not in refused.stdout + refused.stderr
    hook.status = 200
    cli("check", "--notify", hook.url)
    (message,) = hook.messages
    assert "channel" in message["message"]
    assert not set("<>@[\n") & set(message["title"] + message["message"])


@pytest.mark.parametrize("arguments", [["--notify", f"nothing://{SECRET}"], [f"json://h/{SECRET}"]])
def test_a_wrong_url_is_not_repeated(cli, arguments):
    assert SECRET not in error_line(cli("check", *arguments))


def test_without_apprise_the_error_names_the_package(cli, tmp_path):
    (tmp_path / "apprise.py").write_text("raise ImportError")
    assert "pip install apprise" in error_line(cli("check", "--notify", "json://h", cwd=tmp_path))


def test_a_trial_message_goes_by_mail(cli):
    mails = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    smtp = Controller(
        Handler(), "127.0.0.1", free_port(), server_hostname="localhost", ready_timeout=60
    )
    smtp.start()
    try:
        url = f"mailto://127.0.0.1:{smtp.port}?from=jobs@example.org&to=ops@example.org"
        assert cli("check", "--test", "--notify", url).returncode == 0
    finally:
        smtp.stop()
    assert [mail["Subject"].rpartition(": ")[2] for mail in mails] == ["Test"]


def test_redis_staying_away_is_announced_and_so_is_its_return(server, hook, worker_env):
    server.stop()
    with checking({**worker_env, "HISTOSTORE_URL": server.url}, "--notify", hook.url):
        wait_until(lambda: hook.messages, "the outage's message", timeout=120)
        server.start()
        wait_until(lambda: len(hook.messages) > 1, "the return's message", timeout=120)
    assert [each["title"].rpartition(": ")[2] for each in hook.messages] == [
        "Problem, Redis", "Ended, Redis",
    ]  # fmt: skip


def test_a_problem_that_flickers_all_day_makes_four_messages():
    announced = Announced()
    for minute in range(1500):
        is_present = minute < 1440 and minute % 20 < 5
        report = ProblemsReport(
            at=instant(minute * 60),
            problems=(problem("slow", "job", 0, "slow"),) * is_present,
            checked=Checked(classes=1, queues=1, workers=1),
            has_recent_data=True,
            last_run_at=None,
        )
        announced.update(report, quiet_seconds=120)
    assert [word for word, _, _ in announced.unsent] == ["Problem", "Ended"] * 2
