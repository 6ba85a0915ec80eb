"""How often the problem `worker` is false, and how soon it is true, in a simulated fleet of 50.

Hardware differs by up to a factor of two, and a worker lives for an hour on average. Traffic
follows the day. Classes fail or slow down for everybody, and batches of bad or heavy jobs go to
one worker.
"""

import base64
import os
from collections import deque

import numpy as np

from benchmarks.measuring import Figure
from histostore.alerts import Alerts
from histostore.detect.problems.workers import _COMPARED, Workers
from histostore.storage.schema.live import WorkerStatus
from histostore.storage.schema.work import RECENT_MINUTES, WORK_MINUTES, WorkSummary

WORKERS, CLASSES = 50, 24
FAULTS = ("fails every job", "fails a third", "fails one class", "is 5x as slow", "takes nothing")


class Fleet:
    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.minute, self.past = 0, deque(maxlen=WORK_MINUTES)
        self.mix = 1 / np.arange(1, CLASSES + 1)
        self.logs = random.uniform(np.log(0.05), np.log(3), CLASSES)
        self.sigma = random.uniform(0.2, 1.3, CLASSES)
        self.failing = random.choice([0, 0.002, 0.02, 0.2], CLASSES, p=[0.4, 0.3, 0.2, 0.1])
        self.speed, self.born = self._hardware(WORKERS), np.full(WORKERS, -60)
        self.taste = random.gamma(2, 1, (WORKERS, CLASSES))
        self.outage_until, self.slow_until = np.zeros((2, CLASSES))
        self.fault = None

    def _hardware(self, count):
        return self.random.choice([1, 1.3, 2], count, p=[0.5, 0.3, 0.2])

    def play_a_minute(self):
        random, self.minute = self.random, self.minute + 1
        is_new = random.random(WORKERS) < 1 / 60
        is_new[0] &= self.fault is None
        self.speed[is_new], self.born[is_new] = self._hardware(is_new.sum()), self.minute - 1
        for earlier in self.past:
            earlier[:, is_new] = 0
        for until in self.outage_until, self.slow_until:
            until[random.random(CLASSES) < 1 / 5000] = self.minute + random.integers(1, 30)
        rate = 60 * (1.1 + np.sin(self.minute / 1440 * 2 * np.pi) * 0.7) / self.speed
        shares = self.mix * self.taste
        rates = rate[:, None] * shares / shares.sum(axis=1, keepdims=True)
        failing = np.tile(
            np.where(self.outage_until > self.minute, 0.9, self.failing), (WORKERS, 1)
        )
        logs = self.logs + 2 * (self.slow_until > self.minute) + np.log(self.speed)[:, None]
        if random.random() < 1 / 30:
            batch = random.integers(1, WORKERS), random.integers(CLASSES)
            rates[batch] += random.integers(10, 200)
            failing[batch], logs[batch] = [(1, logs[batch]), (0, logs[batch] + 2.5)][
                random.integers(2)
            ]
        if self.fault in FAULTS[:2]:
            failing[0] = 1 if self.fault == FAULTS[0] else failing[0].clip(1 / 3)
        elif self.fault == FAULTS[2]:
            failing[0, rates[0].argmax()] = 1
        elif self.fault == FAULTS[3]:
            logs[0], rates[0] = logs[0] + np.log(5), rates[0] / 2
        elif self.fault == FAULTS[4]:
            rates[0] = 0
        runs = random.poisson(rates)
        errors = random.binomial(runs, failing)
        successes = runs - errors
        means = random.normal(logs, self.sigma / np.sqrt(successes.clip(1)))
        squares = successes * means**2 + self.sigma**2 * random.gamma(
            (successes - 1).clip(0) / 2, 2
        )
        self.past.appendleft(np.array([successes, errors, successes * means, squares]))

    def problems(self):
        past, rows = np.array(self.past), np.zeros((WORKERS, CLASSES), _COMPARED)
        rows["key"] = np.arange(1, CLASSES + 1)
        for window, minutes in ("recent", RECENT_MINUTES), ("every", WORK_MINUTES):
            successes, errors, logs, squares = past[:minutes].sum(axis=0)
            own, mean = rows[window], logs / successes.clip(1)
            own["successes"], own["errors"], own["mean"] = successes, errors, mean
            own["variance"] = squares / successes.clip(1) - mean**2
        runs = past[:, :2].sum(axis=(1, 3)).T.astype(int).tolist()
        errors = past[:, 1].sum(axis=2).T.astype(int).tolist()
        statuses = []
        for n in range(WORKERS):
            idle = next((60.0 * age for age, count in enumerate(runs[n]) if count), None)
            compared = base64.b64encode(rows[n].tobytes()).decode()
            work = WorkSummary(0, 0, 0, None, idle, runs[n], errors[n], compared)._asdict()
            uptime = 60.0 * (self.minute - self.born[n])
            facts = f"worker-{n}", "host", n, ["default"], None, uptime, 4, 0, {}, [], 0, {}
            statuses.append(WorkerStatus(*facts, work=work))
        return Workers(statuses, (), {}, Alerts(), 2e9).problems


def settled(seed):
    fleet = Fleet(seed)
    fleet.minute = int(fleet.random.integers(1440))
    for _ in range(WORK_MINUTES):
        fleet.play_a_minute()
    return fleet


def false_problems(seed, minutes):
    fleet, found = settled(seed), {}
    for _ in range(minutes):
        fleet.play_a_minute()
        found |= {(each.subject, fleet.minute // 30): each.text for each in fleet.problems()}
    return list(found.values())


def is_found_in_five_minutes(seed, fault):
    fleet = settled(seed)
    fleet.fault = fault
    for _ in range(5):
        fleet.play_a_minute()
        if "worker-0" in [each.subject for each in fleet.problems()]:
            return True
    return False


def rates(server):
    seed = int(os.environ.get("SEED", 1000))
    false = false_problems(seed, 7 * 1440)
    yield Figure(" ".join(["false problems in a week", *false[:5]]), len(false), "", at_most=0)
    for fault in FAULTS:
        found = [is_found_in_five_minutes(seed + n, fault) for n in range(100)]
        yield Figure(f"a worker that {fault}, found in 5 min", sum(found), "%", at_least=95)
