import math
import re
import socket
import time

import pytest
import redis
from click.testing import CliRunner

import histostore
from histostore.cli.doctor import doctor
from histostore.recording.attempts import Attempts
from tests.cli.support import error_line
from tests.support.servers import RedisServer, free_port
from tests.support.topologies import TOPOLOGIES


@pytest.fixture
def server(configure):
    with RedisServer() as private:
        fill(configure, private.url)
        yield private


def fill(configure, url):
    configure(url=url)
    for number in range(40):
        for hours_ago in (0, 3, 30):
            histostore.record(f"job {number}", 1, at=time.time() - hours_ago * 3600)
    histostore.mark_deploy("v1")
    assert histostore.flush(timeout=60)
    configure()


def findings(output):
    """Map each subject to its status and text."""
    return {line[9:22].strip(): f"{line[:9].strip()}: {line[22:]}" for line in output.splitlines()}


def as_user(server, rules):
    server.client.execute_command(f"ACL SETUSER limited on >hunter2 ~* +@all {rules}")
    return server.url.replace("//", "//limited:hunter2@")


def held_kilobytes(*servers):
    sizes = [
        each.client.memory_usage(key, samples=0)
        for each in servers
        for key in each.client.scan_iter()
    ]
    return f"ok: {sum(sizes) / 1000:.3g} kB in {len(sizes)} keys"


def test_a_healthy_server_is_proved_without_a_scan_and_left_as_it_was(cli, server, namespace):
    keys = set(server.client.keys())
    result = cli("doctor", "--url", as_user(server, "-scan -keys"), HISTOSTORE_INSIGHTS="on")
    found = findings(result.stdout)
    assert result.returncode == 0, result
    assert set(server.client.keys()) == keys
    assert all(text.startswith("ok: ") for text in found.values()), found
    assert re.fullmatch(rf"ok: (Redis|Valkey) [\d.]+ at {server.url}", found["Server"])
    assert found["Namespace"] == f"ok: {namespace}"
    assert found["BITFIELD"] == found["Scripts"] == "ok: allowed"
    assert found["Memory"] == held_kilobytes(server)
    assert re.match(r"ok: \d+ s ago", found["Last write"])
    assert {"Trial write", "Eviction", "Clock", "CPU", "Peak memory", "Heap growth"} < set(found)
    assert "hunter2" not in result.stdout + result.stderr


def test_a_server_that_confirms_a_write_but_stores_something_else_is_a_problem(cli):
    # In this server HINCRBY overwrites, so a count that overflows its field loses a part.
    config = 'rename-command HSET ""\nrename-command HINCRBY HSET\nrename-command HMSET HINCRBY\n'
    with RedisServer(config=config) as odd:
        result = cli("doctor", "--url", odd.url)
    assert result.returncode == 1
    assert findings(result.stdout)["Trial write"].startswith("problem")


def test_an_empty_namespace_and_insights_that_are_off_come_with_the_remedy(cli):
    result = cli("doctor")
    found = findings(result.stdout)
    assert result.returncode == 0
    assert re.match("warning: none yet.*HISTOSTORE_NAMESPACE", found["Last write"])
    assert "HISTOSTORE_INSIGHTS=true" in found["Insights"]


def test_a_user_without_info_config_or_memory_gets_the_rest(cli, server):
    result = cli("doctor", "--url", as_user(server, "-info -config -memory"))
    found = findings(result.stdout)
    assert result.returncode == 0, result
    assert {name for name in found if found[name].startswith("unknown")} == {"Eviction", "Memory"}
    assert held_kilobytes(server).partition(" in ")[2] in found["Memory"]


@pytest.mark.parametrize(
    ("rules", "refused"),
    [
        ("-bitfield", {"BITFIELD"}),
        ("-evalsha", {"Scripts"}),
        ("-eval", {"Scripts"}),
        ("-time", {"Scripts"}),
        ("-hincrby", {"Trial write"}),
    ],
)
def test_a_denied_command_that_workers_need_is_a_problem(cli, server, rules, refused):
    result = cli("doctor", "--url", as_user(server, rules))
    found = findings(result.stdout)
    assert result.returncode == 1
    assert {name for name in found if found[name].startswith("problem")} == refused


@pytest.mark.parametrize(
    ("policy", "limit", "status"),
    [
        ("volatile-lru", "100mb", "warning"),
        ("allkeys-lfu", "100mb", "warning"),
        ("allkeys-lru", "0", "ok"),
        ("noeviction", "100mb", "ok"),
        ("noeviction", "1", "warning"),
    ],
)
def test_a_policy_is_a_danger_only_under_a_memory_limit(cli, server, policy, limit, status):
    server.client.config_set("maxmemory-policy", policy)
    server.client.config_set("maxmemory", limit)
    eviction = findings(cli("doctor", "--url", server.url).stdout)["Eviction"]
    assert eviction.startswith(status)
    assert policy in eviction


@pytest.mark.parametrize(("error_seconds", "side"), [(-7200, "ahead of"), (7200, "behind")])
def test_a_skewed_clock_is_named_with_its_direction(server, monkeypatch, error_seconds, side):
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + error_seconds)
    found = findings(CliRunner().invoke(doctor, ["--url", server.url]).output)
    assert found["Clock"].startswith(f"warning: the server is 2 h {side} this machine")
    assert re.match(r"ok: \d+ s ago", found["Last write"])


def test_a_server_that_is_down_or_a_wrong_password_is_one_line(cli, server):
    down = f"redis://:hunter2@127.0.0.1:{free_port()}"
    wrong = as_user(server, "").replace("hunter2", "hunter2x")
    for url, remedy in ((down, "Start Redis"), (wrong, "Check the user and password")):
        line = error_line(cli("doctor", "--url", url))
        assert remedy in line
        assert "hunter2" not in line


@pytest.mark.parametrize("topology", ["acl", "sentinel", "tls"])
def test_it_works_wherever_recording_does(cli, configure, topology):
    with TOPOLOGIES[topology]() as running:
        fill(configure, running.url)
        result = cli("doctor", "--url", running.url)
    assert result.returncode == 0, result
    assert findings(result.stdout)["Last write"].startswith("ok")


def test_every_primary_of_a_cluster_is_examined(cli, configure):
    with TOPOLOGIES["cluster"]() as cluster:
        url, nodes = cluster.url, cluster.nodes
        fill(configure, url)
        nodes[1].client.config_set("maxmemory-policy", "volatile-ttl")
        nodes[1].client.config_set("maxmemory", "100mb")

        result = cli("doctor", "--url", url)
        found = findings(result.stdout)
        assert result.returncode == 0, result
        assert found["Server"].endswith("primaries: 3")
        assert found["Eviction"].startswith("warning: volatile-ttl")
        assert found["Memory"] == held_kilobytes(*nodes)

        mistaken = cli("doctor", "--url", nodes[0].url)
        assert mistaken.returncode == 1
        assert "redis+cluster://" in findings(mistaken.stdout)["Server"]


def test_it_names_the_classes_whose_producer_sends_no_stamp(cli, configure):
    configure()
    attempts = Attempts()
    attempts.set_options(None, "ignored")
    for job_class, due_at in [("stamped", time.time()), ("ignored", None), ("other", math.nan)]:
        attempts.begin(job_class, "mail", 1, due_at).finish()
    assert histostore.flush(timeout=60)
    assert "Queue wait" not in findings(cli("doctor").stdout)

    for number in [*range(7), 0]:
        attempts.begin(f"bare{number}", "mail", 1, None).finish()
    assert histostore.flush(timeout=60)
    result = cli("doctor")
    assert result.returncode == 0
    assert re.match(
        r"warning: missing from runs of (bare\d,? ){5}and 2 more, .* call instrument\(\)",
        findings(result.stdout)["Queue wait"],
    )


def test_it_measures_and_shows_what_the_writers_keep_and_who_states_less(cli, configure):
    with RedisServer() as own:
        configure(url=own.url, trend_retention="62d")
        for hours_ago in range(0, 61 * 24, 5):
            histostore.record("job", 1, at=time.time() - hours_ago * 3600)
        configure(url=own.url, retention="1m", max_series=16)
        histostore.record("script", 1)
        assert histostore.flush(timeout=60)
        configure()
        output = cli("doctor", "--url", own.url).stdout
        held = sum(own.client.memory_usage(key, samples=0) for key in own.client.scan_iter())
    found = findings(output)
    limits = "retention 8h, trend_retention 62d, history_retention 62d, max_series 5,000"
    assert found["Settings"] == f"ok: {limits}"
    assert "retention 1m" in found["Stated"] and socket.gethostname() in found["Stated"]
    assert float(found["Memory"].split()[1]) == pytest.approx(held / 1000, rel=0.05)


def test_a_cluster_that_is_given_as_a_client_is_in_order(configure):
    with TOPOLOGIES["cluster"]() as servers:
        with redis.RedisCluster("127.0.0.1", servers.nodes[0].port) as client:
            configure(client=client)
            result = CliRunner().invoke(doctor)
        configure()
    assert result.exit_code == 0 and "a cluster; primaries: 3" in findings(result.output)["Server"]
