"""The broker of a framework's tests: Redis, or with TEST_BROKER=rabbitmq a private RabbitMQ."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import httpx
import pytest

from tests.support.servers import free_port
from tests.support.waiting import wait_until

IS_RABBITMQ = os.environ.get("TEST_BROKER") == "rabbitmq"
only_on_redis = pytest.mark.skipif(IS_RABBITMQ, reason="about Redis as the broker")
only_on_rabbitmq = pytest.mark.skipif(not IS_RABBITMQ, reason="in the matrix's rabbitmq row")


def contents_of(client):
    """Return all that a Redis holds. Reading a hash or a set can change the order of its dump."""
    readers = {b"hash": client.hgetall, b"set": client.smembers}
    return {key: readers.get(client.type(key), client.dump)(key) for key in client.scan_iter()}


class RabbitMQ:
    """A node on loopback, with a port mapper of its own. Each test gets a virtual host."""

    def __enter__(self):
        program = shutil.which("rabbitmq-server")
        assert program, "no rabbitmq-server on PATH; scripts/test-matrix rabbitmq installs one"
        self._stack = contextlib.ExitStack()
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._port, api_port, node_port, mapper_port = (free_port() for _ in range(4))
        (folder / "plugins").write_text("[rabbitmq_management].")
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.default = 127.0.0.1:{self._port}\n"
            f"management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {api_port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
        )
        env = {
            **os.environ,
            "HOME": str(folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(mapper_port),
            "RABBITMQ_NODENAME": f"test{self._port}@localhost",
            "RABBITMQ_DIST_PORT": str(node_port),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
        }
        for command in (["epmd"], [program]):
            process = subprocess.Popen(
                command, env=env, stdout=subprocess.DEVNULL, start_new_session=True
            )
            self._stack.callback(process.wait)
            self._stack.callback(os.killpg, process.pid, signal.SIGKILL)
        api = f"http://127.0.0.1:{api_port}/api"
        self._api = httpx.Client(base_url=api, auth=("guest", "guest"), trust_env=False, timeout=60)

        def is_ready():
            assert process.poll() is None, "RabbitMQ did not start"
            with contextlib.suppress(httpx.TransportError):
                return self._api.get(f"/health/checks/port-listener/{self._port}").is_success

        try:
            wait_until(is_ready, "RabbitMQ to start", timeout=200)
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *error):
        self._stack.close()

    @contextlib.contextmanager
    def virtual_host(self):
        name = uuid.uuid4().hex
        self._api.put(f"/vhosts/{name}").raise_for_status()
        everything = json.dumps(dict.fromkeys(("configure", "write", "read"), ".*"))
        self._api.put(f"/permissions/{name}/guest", content=everything).raise_for_status()
        yield f"amqp://guest:guest@127.0.0.1:{self._port}/{name}"
        self._api.delete(f"/vhosts/{name}")

    def queue_names(self, url):
        return {
            queue["name"] for queue in self._api.get(f"/queues/{url.rpartition('/')[2]}").json()
        }
