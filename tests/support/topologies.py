"""The ways to run Redis. Each is a context manager that yields something with a `url`."""

import contextlib
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import redis

from tests.support.servers import RedisServer, free_port
from tests.support.waiting import wait_until

SLOT_COUNT = 16384


def cluster_command(node, *arguments):
    return node.client.execute_command("CLUSTER", *arguments)


@contextlib.contextmanager
def cluster():
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(RedisServer(config="cluster-enabled yes\n")) for _ in range(3)]
        for number, node in enumerate(nodes):
            slots = range(number * SLOT_COUNT // 3, (number + 1) * SLOT_COUNT // 3)
            cluster_command(node, "ADDSLOTS", *slots)
            cluster_command(node, "SET-CONFIG-EPOCH", number + 1)
        for node in nodes[1:]:
            cluster_command(nodes[0], "MEET", "127.0.0.1", node.port)
        wait_until(
            lambda: all("cluster_state:ok" in str(cluster_command(n, "INFO")) for n in nodes),
            "the cluster to form",
        )
        yield SimpleNamespace(url=f"redis+cluster://127.0.0.1:{nodes[0].port}", nodes=nodes)


@contextlib.contextmanager
def sentinel():
    with contextlib.ExitStack() as stack:
        quick_sync = "repl-diskless-sync no\n"
        primary = stack.enter_context(RedisServer(config=quick_sync))
        replica = stack.enter_context(
            RedisServer(config=f"{quick_sync}replicaof 127.0.0.1 {primary.port}\n")
        )
        wait_until(lambda: replica.client.info()["master_link_status"] == "up", "the replica")
        config = (
            f"sentinel monitor jobs 127.0.0.1 {primary.port} 1\n"
            "sentinel down-after-milliseconds jobs 2000\n"
            "sentinel failover-timeout jobs 5000\n"
        )
        watcher = stack.enter_context(RedisServer("--sentinel", config=config))
        wait_until(
            lambda: any(
                known.get("master-link-status") == "ok"
                for known in watcher.client.sentinel_slaves("jobs")
            ),
            "the sentinel to meet the replica",
        )
        # Nothing listens at the first address: the client must go on to the next.
        url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{watcher.port}/jobs/0"
        yield SimpleNamespace(url=url, primary=primary, replica=replica)


@contextlib.contextmanager
def tls():
    with tempfile.TemporaryDirectory() as folder:
        key, certificate, port = f"{folder}/key.pem", f"{folder}/certificate.pem", free_port()
        request = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-days",
            "2",
            "-subj",
            "/CN=127.0.0.1",
        ]
        files = ["-keyout", key, "-out", certificate]
        subprocess.run(
            [*request, "-addext", "subjectAltName=IP:127.0.0.1", *files],
            check=True,
            capture_output=True,
        )
        config = (
            f"tls-port {port}\ntls-auth-clients no\n"
            f"tls-key-file {key}\ntls-cert-file {certificate}\n"
        )
        with RedisServer(config=config):
            yield SimpleNamespace(url=f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}")


def documented_acl_rule():
    page = (Path(__file__).parents[2] / "docs" / "redis.rst").read_text()
    return page[page.index("ACL SETUSER") :].partition("\n\n")[0].split()


@contextlib.contextmanager
def acl():
    with RedisServer() as server:
        # The tests' namespaces start with "test:".
        rule = [word.replace("~histostore:", "~test:") for word in documented_acl_rule()]
        server.client.execute_command(*rule)
        url = f"redis://histostore:PASSWORD@127.0.0.1:{server.port}/1"
        yield SimpleNamespace(url=url, admin=redis.Redis("127.0.0.1", server.port, db=1))


TOPOLOGIES = {
    "single": RedisServer,
    "cluster": cluster,
    "sentinel": sentinel,
    "tls": tls,
    "acl": acl,
}
