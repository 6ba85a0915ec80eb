"""The problems of workers and queues: `no_workers`, `crashing`, `backlog` and `stuck`."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import NormalDist

import numpy as np

from histostore.detect.problems.results import Problem, counted, problem, span
from histostore.detect.steps import Side, Steps
from histostore.query.now import QueueNow, Running, drain_seconds, read_now, read_vanished
from histostore.query.results import Summary
from histostore.query.summaries import JOB_CLASS, Groups
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS
from histostore.reasons import CRASHED
from histostore.storage.read.store import Store
from histostore.storage.schema.fleet_tables import RESTARTS
from histostore.storage.schema.live import BACKLOG
from histostore.storage.schema.tables import TEN_MINUTES, TREND_MINUTES

_NO_WORKERS_SECONDS, _BACKLOG_SECONDS, _STUCK_SECONDS = 120, 300, 300
_CRASHES, _CRASH_WINDOW_SECONDS = 3, 600
_STUCK_TIMES_P99 = 3
# In standard deviations: one run in fifty million.
_STUCK_SCORE = 5.5
# A queue whose last run is older than this when its workers go silent was being scaled down.
_IDLE_SECONDS = 120
# Workers that leave in order finish about this many jobs after their last measurement.
_LAST_JOBS = 20


class Live:
    """Instants are by Redis's clock."""

    def __init__(self, store: Store) -> None:
        self._store, self._alerts = store, store.settings.alerts
        self.report = read_now(store)
        self._now = self.report.at.timestamp()

    def is_fresh(self, queue: QueueNow) -> bool:
        oldest = self._now - max(3 * self._store.settings.sample_interval, 60)
        return queue.measured_at is not None and queue.measured_at.timestamp() >= oldest

    def no_workers(self) -> Iterator[Problem]:
        silent = defaultdict(list)
        for status in self._store.live.workers(self._now - DAY_SECONDS, self._now):
            for name in status.queues:
                silent[name].append(status)
        queues = {queue.queue: queue for queue in self.report.queues}
        for name in {*silent, *(name for name, queue in queues.items() if queue.depth)}:
            queue, limit = (
                queues.get(name),
                self._alerts.limit("no_workers", name, _NO_WORKERS_SECONDS),
            )
            if (queue and queue.workers) or limit.value == math.inf:
                continue
            ran_at = max(
                (at or 0 for last in self._store.runs.last(name).values() for at in last), default=0
            )
            slots_at = min(self._last_minute_with(name, "slots") + 60, self._now)
            seen_at = max((status.seen_at for status in silent[name]), default=0)
            # The minute is known only roughly, and must not hide workers that went silent in it.
            were_last = seen_at >= max(ran_at, slots_at) - 90
            since = max(seen_at, ran_at) if were_last else max(ran_at, slots_at)
            last = [each for each in silent[name] if were_last and each.seen_at >= seen_at - 90]
            may_have_work = seen_at - ran_at < _IDLE_SECONDS and not (
                queue and self.is_fresh(queue)
            )
            facts = []
            if any(each.running for each in last) or (last and may_have_work):
                facts.append(
                    f"its last {counted(len(last), 'worker').removeprefix('1 ')} went silent"
                )
            if queue and (waiting_since := self._waiting_since(queue, ran_at)):
                since = (
                    since if facts or (limit.stands_alone and since) else max(since, waiting_since)
                )
                facts.append(
                    _waiting(queue.depth or 0)
                    + ("" if self.is_fresh(queue) else ", at the last count")
                )
            if (facts or limit.stands_alone) and self._now - since >= limit.value:
                text = "; ".join([f"no worker for {span(self._now - since)}", *facts])
                yield problem("no_workers", name, since, text)

    def _waiting_since(self, queue: QueueNow, ran_at: float) -> float | None:
        if not queue.depth or not queue.measured_at:
            return None
        measured_at = queue.measured_at.timestamp()
        if not self.is_fresh(queue) and ran_at >= int(measured_at) and queue.depth <= _LAST_JOBS:
            return None
        if queue.oldest_age_seconds is None:
            return min(self._deep_since(queue.queue, 1), measured_at)
        return measured_at - queue.oldest_age_seconds

    def _minutes(self, queue: str, field: str) -> tuple[np.ndarray, np.ndarray]:
        start = self._now - DAY_SECONDS
        rows = self._store.read(
            BACKLOG, TREND_MINUTES, start, self._now, lambda names: names == (queue,)
        )
        return rows.at, rows.column(field)

    def _last_minute_with(self, queue: str, field: str) -> float:
        at, values = self._minutes(queue, field)
        return float(at[values > 0].max(initial=0))

    def _deep_since(self, queue: str, depth: float) -> float:
        """Since when the queue has had this depth in every minute that was measured."""
        at, stored = self._minutes(queue, "depth")
        shallow_at = at[stored - 1 < depth].max(initial=0)
        return float(min(at[at > shallow_at].min(initial=2**62) + 60, self._now))

    def backlog(self, runs_a_second: Mapping[str, float]) -> Iterator[Problem]:
        trends = {each.queue: each.trend for each in self._store.live.readings()}
        for queue in self.report.queues:
            name, age = queue.queue, queue.oldest_age_seconds
            limit = self._alerts.limit("backlog", name, _BACKLOG_SECONDS)
            if not queue.depth or not self.is_fresh(queue) or limit.value == math.inf:
                continue
            if not limit.stands_alone and _is_shrinking(trends.get(name, []), limit.value / 3):
                continue
            if age is not None:
                since, detail = self._now - age + limit.value, f"the oldest for {span(age)}"
            elif rate := runs_a_second.get(name):
                deep_since = self._deep_since(name, min(rate * limit.value, queue.depth))
                since = (
                    deep_since + min(limit.value, 60)
                    if queue.depth >= rate * limit.value
                    else math.inf
                )
                detail = f"{span(queue.depth / rate)} of work at the recent rate"
            else:
                since, detail = self._deep_since(name, 1) + limit.value, "and none is finishing"
            if since <= self._now:
                yield problem(
                    "backlog", name, since, f"{_waiting(queue.depth)}, {detail}{_slots(queue)}"
                )

    def crashing(self) -> Iterator[Problem]:
        start = self._now - _CRASH_WINDOW_SECONDS
        rows = self._store.read(
            RESTARTS, TREND_MINUTES, start, self._now, lambda names: names[2] == CRASHED
        )
        instants: dict[str, list[float]] = defaultdict(list)
        for series, at, count in zip(
            rows.series, rows.at.tolist(), rows.column("count"), strict=True
        ):
            instants[rows.names[series][0]] += [at] * count
        # A worker that vanished names no supervisor, and its successors may have other names.
        supervisors = {frozenset(names[1].split(",")): names[0] for names in rows.names}
        alike = defaultdict(list)
        for worker in read_vanished(self._store, start, self._now):
            alike[frozenset(worker.queues)].append(worker)
        classes: dict[str, Counter[str]] = defaultdict(Counter)
        for queues, workers in alike.items():
            names = {worker.name for worker in workers}
            subject = supervisors.get(queues) or ",".join(
                sorted(names if len(names) == 1 or not queues else queues)
            )
            instants[subject] += [worker.seen_at.timestamp() for worker in workers]
            classes[subject].update(run.job_class for each in workers for run in each.last_running)
        for subject, found in instants.items():
            if len(found) >= self._alerts.limit("crashing", subject, _CRASHES).value:
                text = f"{counted(len(found), 'worker')} crashed or vanished in 10 min"
                running = "".join(
                    f", running {name}" for name, _ in classes[subject].most_common(1)
                )
                yield problem("crashing", subject, min(found), text + running)

    def stuck(self) -> Iterator[Problem]:
        old: dict[str, list[Running]] = defaultdict(list)
        for run in self.report.running:
            if run.age_seconds > self._alerts.limit("stuck", run.job_class, _STUCK_SECONDS).value:
                old[run.job_class].append(run)
        if not old:
            return
        start = self._now - self._store.settings.trend_retention
        past = Steps.read(
            self._store, TEN_MINUTES, start, self._now + 1, lambda names: names[JOB_CLASS] in old
        ).by_class()
        for name, runs in old.items():
            limit = self._alerts.limit("stuck", name, _STUCK_SECONDS)
            summary = Side.whole(past[name], False).summary if name in past else Summary()
            p99 = summary.p99_seconds
            usual = _longest_usual_seconds(past[name], summary) if p99 else HOUR_SECONDS
            seconds = limit.value if limit.stands_alone else max(limit.value, usual)
            if stuck := [run for run in runs if run.age_seconds > seconds]:
                run, more = stuck[0], len(stuck) - 1
                text = f"a run on {run.worker} has taken {span(run.age_seconds)}"
                text += f" (p99 is {span(p99)})" if p99 else ""
                text += f", now in {run.location.function}" if run.location else ""
                text += f"; {counted(more, 'other is', 'others are')} stuck too" if more else ""
                yield problem("stuck", name, run.started_at.timestamp() + seconds, text)


def _longest_usual_seconds(steps: Groups, past: Summary) -> float:
    """A busy class with a long tail passes three times its p99 many times a day.

    So its tail is extended, as a log-normal one through the median and a long success. That is the
    second longest of the steps', or one run that hung and then succeeded would hide the next.
    """
    p50, p99 = (max(each or 0, 1e-6) for each in (past.p50_seconds, past.p99_seconds))
    long_seconds = max(float(np.sort(steps.columns["longest_us"])[-2:][0]) / 1e6, p50)
    score = -NormalDist().inv_cdf(min(2 / (past.successes + 1), 0.2))
    tail = p50 * (long_seconds / p50) ** (_STUCK_SCORE / score)
    return max(_STUCK_TIMES_P99 * p99, min(float(tail), max(HOUR_SECONDS, 10 * long_seconds)))


def _is_shrinking(trend: list[tuple[float, int]], least_seconds: float) -> bool:
    """A short dip does not count, nor does a second batch that lifts the queue for a moment."""
    for seconds_ago in (0, 60, 150):
        part = [each for each in trend if each[0] <= trend[-1][0] - seconds_ago]
        if drain_seconds(part):
            peak_at = max(part, key=lambda each: (each[1], each[0]))[0]
            if part[-1][0] - peak_at >= min(least_seconds, 90):
                return True
    return False


def _waiting(depth: int) -> str:
    return counted(depth, "job waits", "jobs wait")


def _slots(queue: QueueNow) -> str:
    if not queue.busy_classes:
        return "; its workers are idle" if queue.workers else ""
    job_class, busy = max(queue.busy_classes.items(), key=lambda each: each[1])
    return f"; {busy:,} of {max(queue.slots or 0, queue.busy):,} slots are held by {job_class}"
