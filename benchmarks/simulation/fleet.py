"""The workers and queues of the simulated week, stored as workers and a probe would report them."""

import json
from unittest import mock

import numpy as np

from benchmarks.simulation.week import DAY, LONGEST_US, RETRIES
from histostore.storage.schema.keys import identify
from histostore.storage.schema.live import Waiting, WorkerStatus

_PODS = 3
_LONG_RUN_US = 300_000_000
_READINGS_A_MINUTE = 6


def put_worker(player, name, queue, seen_at, running=(), slots=8):
    """`running` has a class and an age in seconds for each run."""
    runs = [(job_class, queue, None, 1, age, None) for job_class, age in running]
    busy = {job_class: len(runs) for job_class, _ in running[:1]}
    status = WorkerStatus(name, name, 1, [queue], None, 1000, slots, len(runs), busy, runs, 0, {})
    document = json.dumps([*vars(status).values()][:-4])
    player.store.client.set(player.keys.live(f"worker:{name}"), f"{seen_at} {document}")
    player.store.client.zadd(player.keys.live("workers"), {name: seen_at + 16})


def put_queue(player, queue, depths, age_seconds, at=None, **more):
    """`depths` are ten seconds apart, and end with the present one."""
    at, client, digest = at or player.now, player.store.client, identify(queue).digest
    document = json.dumps([queue, *Waiting(depths[-1], 0, age_seconds, **more)])
    trend = {f"{at - 10 * back} {depth}": at - 10 * back for back, depth in enumerate(depths[::-1])}
    client.set(player.keys.live(f"queue:{digest}"), f"{at} {document}")
    client.zadd(player.keys.live("queues"), {digest: at})
    client.delete(player.keys.live(f"depths:{digest}"))
    client.zadd(player.keys.live(f"depths:{digest}"), trend)


def simulated_clock(player):
    """Workers and queues are dated by Redis's clock, which follows the player's in this context."""
    clock = {"now": lambda: player.now, "outage": lambda now: (None, 0)}
    return mock.patch.multiple(player.store.live, **clock)


class Fleet:
    """Three pods to a queue, of which idle ones are evicted; `bulk` is scaled to zero by day."""

    def __init__(self, random, player, classes, counted, start):
        self._random, self._player, self._start = random, player, start
        self._queues = sorted({each.queue for each in classes} - {"bulk"})
        self._evictions = dict.fromkeys(self._queues, 0)
        self._minute = start
        self._long_runs = [
            (each.queue, each.name, start + minute, minutes[minute, LONGEST_US] / 6e7)
            for each, minutes in zip(classes, counted, strict=True)
            for minute in np.flatnonzero(minutes[:, LONGEST_US] > _LONG_RUN_US).tolist()
        ]
        # A fan-out is queued whole, a minute before an autoscaled worker begins on it.
        self._bulk_depth, self._bulk_age = np.zeros((2, len(counted[0])))
        for each, minutes in zip(classes, counted, strict=True):
            runs = minutes[:, : RETRIES + 1].sum(axis=1) * (each.queue == "bulk")
            busy = np.flatnonzero(runs)
            for turn in filter(len, np.split(busy, np.flatnonzero(np.diff(busy) > 1) + 1)):
                span = np.arange(max(turn[0] - 1, 0), turn[-1] + 1)
                self._bulk_depth[span] += runs[turn].sum() - runs[span].cumsum()
                self._bulk_age[span] = np.maximum(self._bulk_age[span], (span - span[0] + 1) * 60)

    def report(self, minute):
        """Store the state at the end of the minute before this one."""
        player, passed = self._player, minute - self._minute
        self._minute, index = minute, minute - self._start - 1
        for queue in self._queues:
            self._evictions[queue] += int(self._random.random() < 4 * passed / DAY)
            running = [
                (name, (minute - end + minutes) * 60)
                for own_queue, name, end, minutes in self._long_runs
                if own_queue == queue and self._start <= end - minutes < minute <= end
            ]
            put_worker(player, f"{queue}-busy", queue, player.now, running)
            for pod in range(_PODS - 1):
                put_worker(player, f"{queue}-{self._evictions[queue] + pod}", queue, player.now)
            depths = self._random.poisson(2, 30).tolist()
            put_queue(player, queue, depths, self._random.exponential(3))

        earlier = self._bulk_depth[max(index - 5, 0) : index + 1]
        moments = np.linspace(0, len(earlier) - 1, (len(earlier) - 1) * _READINGS_A_MINUTE + 1)
        depths = np.interp(moments, np.arange(len(earlier)), earlier).astype(int).tolist()
        put_queue(player, "bulk", depths, float(self._bulk_age[index]))
        if earlier[:-1].any():
            put_worker(player, "bulk", "bulk", player.now)
        else:
            player.store.client.zrem(player.keys.live("workers"), "bulk")
