import pytest
import redis

import histostore
from tests.support.servers import RedisServer, free_port
from tests.support.topologies import (
    SLOT_COUNT,
    TOPOLOGIES,
    cluster,
    cluster_command,
    documented_acl_rule,
)
from tests.support.waiting import wait_until


def assert_round_trip():
    for _ in range(70_000):
        histostore.record("job", 0.1)
    assert histostore.flush(30)
    histostore.mark_deploy("v1")
    metrics = histostore.Metrics()
    report = metrics.job("job")
    assert (report.executions, report.warnings) == (70_000, ())
    assert [deploy.label for deploy in metrics.deploys().deploys] == ["v1"]
    assert metrics._store.clear() > 0
    assert metrics.jobs().jobs == ()


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_recording_reading_and_clearing_work(name, configure):
    with TOPOLOGIES[name]() as servers:
        configure(url=servers.url)
        assert_round_trip()
        configure()


def test_the_documented_user_can_work_on_a_cluster(configure):
    with cluster() as servers:
        for node in servers.nodes:
            node.client.execute_command(
                *documented_acl_rule(), "+cluster|slots", "+command", "+asking"
            )
        url = servers.url.replace("://", "://histostore:PASSWORD@")
        configure(url=url, namespace="histostore")
        assert_round_trip()
        configure()


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_ready_client_works_in_either_protocol(protocol, server, configure):
    configure(client=redis.Redis("127.0.0.1", server.port, protocol=protocol))
    assert_round_trip()


def test_a_socket_url_works_although_it_asks_for_text(configure, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "redis.sock"
    with RedisServer("--unixsocket", path):
        configure(url=f"unix://{path}?db=2&decode_responses=True")
        assert_round_trip()
        configure()


@pytest.mark.parametrize(
    ("password", "cause"), [("hunter2", "user and password"), ("hunter2/x", "percent-encode")]
)
def test_a_bad_password_is_explained_and_not_shown(password, cause):
    with RedisServer("--requirepass", "other") as server:
        with pytest.raises(histostore.StoreError, match=cause) as raised:
            histostore.Metrics(f"redis://:{password}@127.0.0.1:{server.port}").jobs()
        assert "hunter2" not in str(raised.value)


def test_a_trusted_certificate_for_another_host_is_refused():
    with TOPOLOGIES["tls"]() as servers:
        url = servers.url.replace("//127.0.0.1", "//localhost")
        with pytest.raises(
            histostore.StoreError, match="name that the server's certificate is for"
        ):
            histostore.Metrics(url).ping()
        histostore.Metrics(f"{url}&ssl_check_hostname=false").ping()


def test_a_cluster_is_held_to_the_name_in_its_certificate_too():
    with TOPOLOGIES["tls"]() as other:
        certificate, port = other.url.partition("=")[2], free_port()
        config = (
            f"cluster-enabled yes\ntls-cluster yes\ntls-port {port}\ntls-auth-clients no\n"
            f"tls-key-file {certificate.replace('certificate.pem', 'key.pem')}\n"
            f"tls-cert-file {certificate}\ntls-ca-cert-file {certificate}\n"
        )
        with RedisServer(config=config) as node:
            cluster_command(node, "ADDSLOTS", *range(SLOT_COUNT))
            wait_until(lambda: "state:ok" in str(cluster_command(node, "INFO")), "the cluster")
            url = f"rediss+cluster://127.0.0.1:{port}?ssl_ca_certs={certificate}"
            for options in ("", "&protocol=3&ssl_cert_reqs=CERT_REQUIRED&max_connections=9"):
                assert histostore.Metrics(url + options).jobs().jobs == ()
            # The same address. A cluster client would turn "localhost" into the certificate's.
            misnamed = url.replace("127.0.0.1", "127.1")
            with pytest.raises(histostore.StoreError, match="name that the server's certificate"):
                histostore.Metrics(misnamed).ping()
            histostore.Metrics(f"{misnamed}&ssl_check_hostname=false").ping()


def test_a_search_for_the_primary_survives_another_that_ends_meanwhile(monkeypatch):
    """The first sentinel is down. Another thread finds the second while this one still waits."""
    ask = redis.Redis.sentinel_masters

    def ask_after_another_search(sentinel):
        monkeypatch.setattr(redis.Redis, "sentinel_masters", ask)
        metrics.ping()
        return ask(sentinel)

    with TOPOLOGIES["sentinel"]() as servers:
        metrics = histostore.Metrics(servers.url)
        monkeypatch.setattr(redis.Redis, "sentinel_masters", ask_after_another_search)
        assert metrics.jobs().jobs == ()
