"""What a flush costs Redis."""

import statistics
from itertools import chain

import redis

import histostore
from benchmarks import workload
from benchmarks.measuring import Figure

FLUSHES = 100
FIVE_SUCCESSES = ("success",) * 5


class CountingConnection(redis.Connection):
    """Counts requests. A pipeline is one: it is sent whole before any reply is read."""

    requests = 0

    def send_packed_command(self, *arguments, **keywords):
        CountingConnection.requests += 1
        super().send_packed_command(*arguments, **keywords)


def steady_flushes(server):
    pool = redis.ConnectionPool(CountingConnection, host="127.0.0.1", port=server.port)
    histostore.configure(
        client=redis.Redis(connection_pool=pool), insights=True, flush_interval="1h"
    )
    for class_count in (1, 20, 200):
        names = workload.class_names(class_count)
        # With an hour behind them, the keys have their usual size.
        _send(workload.busy_minutes(names, range(59, -1, -1)))
        requests, cpu_seconds = CountingConnection.requests, _cpu_seconds(server)
        # Twelve flushes fall in each minute, and the first of them adds its row.
        minutes_ago = [-1 - flush // 12 for flush in range(FLUSHES)]
        _send(workload.busy_minutes(names, minutes_ago, FIVE_SUCCESSES))
        cpu_ms = (_cpu_seconds(server) - cpu_seconds) / FLUSHES * 1e3
        yield Figure(f"Redis CPU for a flush of {class_count} series", cpu_ms, "ms")
    round_trips = (CountingConnection.requests - requests) / FLUSHES
    yield Figure("round trips for a flush of 200 series", round_trips, "", at_most=1)
    guards = server.client.scan_iter("*:writer:*", count=1000)
    guard_bytes = sum(server.client.memory_usage(key) for key in guards)
    yield Figure("memory for one writer's guard keys", guard_bytes / 1e3, "kB")


def backlog(server):
    server.client.config_set("slowlog-log-slower-than", 100)
    server.client.config_set("slowlog-max-len", 100_000)
    names = workload.class_names(200)
    attempts = []
    for attempt in range(3):
        workload.configure(server, insights=True, namespace=f"attempt{attempt}")
        server.client.slowlog_reset()
        outcomes = (*FIVE_SUCCESSES * 4, "failure", "retry")
        runs = list(chain(*workload.busy_minutes(names, range(59, -1, -1), outcomes)))
        workload.record_with_cost(runs)
        workload.flush()
        attempts.append(
            [
                microseconds / 1e3
                for _, _, microseconds, command, *_ in _slow_log(server)
                if command[0].upper().startswith(b"EVAL")
            ]
        )
        workload.check_stored(len(runs), "2h")
    # Redis times a call by the wall clock, so being descheduled inflates an attempt.
    calls_ms = min(attempts, key=max)
    work = "an hour of 200 busy classes at once"
    yield Figure(f"{work}, longest script call", max(calls_ms), "ms", at_most=10)
    yield Figure(f"median of its {len(calls_ms):,} calls", statistics.median(calls_ms), "ms")


def _slow_log(server):
    # As two words, the command escapes redis-py's parser, which expects text arguments.
    return server.client.execute_command("SLOWLOG", "GET", 100_000)


def _send(batches):
    for runs in batches:
        workload.record_with_cost(runs)
        workload.flush()


def _cpu_seconds(server):
    cpu = server.client.info("cpu")
    return cpu["used_cpu_user"] + cpu["used_cpu_sys"]
