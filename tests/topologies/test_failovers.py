from redis.crc import key_slot

from histostore.storage.schema.keys import SHARDS
from tests.support import topologies
from tests.support.programs import SteadyWorker, stored_runs_by_minute
from tests.support.topologies import cluster_command
from tests.support.waiting import wait_until


def test_the_tags_fall_in_each_sixteenth_of_the_slots():
    assert [key_slot(tag.encode()) // 1024 for tag in SHARDS] == list(range(16))


def migrate(slot, source, target, everyone, between_steps):
    source_id, target_id = (cluster_command(node, "MYID") for node in (source, target))
    cluster_command(target, "SETSLOT", slot, "IMPORTING", source_id)
    cluster_command(source, "SETSLOT", slot, "MIGRATING", target_id)
    while keys := cluster_command(source, "GETKEYSINSLOT", slot, 8):
        source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
        between_steps()
    for node in (target, *everyone):
        cluster_command(node, "SETSLOT", slot, "NODE", target_id)


def test_totals_stay_exact_through_a_slot_migration(worker_env, namespace, tmp_path):
    with topologies.cluster() as cluster:
        env = {**worker_env, "HISTOSTORE_URL": cluster.url}
        with (
            SteadyWorker(env, tmp_path / "first") as first,
            SteadyWorker(env, tmp_path / "second") as second,
        ):
            wait_until(lambda: all(n.client.dbsize() for n in cluster.nodes), "keys on every node")
            source, target, _ = cluster.nodes

            def work_and_read():
                first.work_on(60)
                assert stored_runs_by_minute(cluster.url, namespace)

            for tag in SHARDS[:3]:
                slot = cluster_command(source, "KEYSLOT", tag)
                migrate(slot, source, target, cluster.nodes, work_and_read)
                assert cluster_command(target, "COUNTKEYSINSLOT", slot) > 0
                first.work_on(200)
            sent = first.finish() + second.finish()
        assert stored_runs_by_minute(cluster.url, namespace) == sent


def test_totals_stay_exact_through_a_sentinel_failover(worker_env, namespace, tmp_path):
    with topologies.sentinel() as servers:
        primary, replica = servers.primary.client, servers.replica.client
        with SteadyWorker({**worker_env, "HISTOSTORE_URL": servers.url}, tmp_path) as worker:
            wait_until(replica.dbsize, "a batch to reach the replica")
            # Replication is asynchronous. Only what the replica has can be exact afterwards.
            primary.client_pause(60_000, all=False)
            written = primary.info("replication")["master_repl_offset"]
            wait_until(lambda: replica.info()["slave_repl_offset"] >= written, "the replica")
            servers.primary.stop()
            worker.work_on()
            wait_until(lambda: len(worker.log_lines) == 2, "the worker to find the new primary", 60)
            sent = worker.finish()
        assert replica.info()["role"] == "master"
        assert stored_runs_by_minute(servers.url, namespace) == sent
