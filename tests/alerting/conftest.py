import contextlib
import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import histostore
from tests.cli.conftest import cli  # noqa: F401
from tests.support.waiting import wait_until

SECRET = "s3cr3t"


@contextlib.contextmanager
def receiver():
    """A server that keeps each request's path and JSON. It answers `status`, once `gate` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
            if len(body) < length:
                return  # The sender was killed after its headers.
            status = server.status
            server.requests.append(self.path)
            server.gate.wait(120)
            server.messages += [json.loads(body or "{}")] * (status == 200)
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(b'{"requestId": "1"}')

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.requests, server.messages = 200, [], []
        server.gate, server.address = threading.Event(), f"127.0.0.1:{server.server_port}"
        server.gate.set()
        server.url = f"json://user:{SECRET}@{server.address}/{SECRET}?key={SECRET}"
        server.webhook = f"http://{server.address}/{SECRET}"
        server.wait_for = lambda count: wait_until(
            lambda: len(server.messages) >= count, f"{count} messages", 90
        )
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.gate.set()
            server.shutdown()


@pytest.fixture
def hook():
    with receiver() as server:
        yield server


def start_checking(env, *arguments):
    command = [sys.executable, "-m", "histostore", "check", "--every", "0.1s", *arguments]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE)


@contextlib.contextmanager
def checking(env, *arguments):
    with start_checking(env, *arguments) as process:
        try:
            yield
            process.stdout.readline()  # Before its first check, it may not handle SIGTERM yet.
        finally:
            process.terminate()
    assert process.returncode == 0


def record(*names, outcome="success", hours_ago=0, **more):
    for name in names or ["nightly"]:
        histostore.record(name, 1, outcome=outcome, at=time.time() - hours_ago * 3600, **more)
    assert histostore.flush(timeout=60)


def fail_nightly_jobs(*names, **more):
    record(*names, hours_ago=24, **more)
    try:
        {}["customer"]
    except KeyError as error:
        record(*names, outcome="failure", hours_ago=0.01, error=error, job_id="j-1", **more)
