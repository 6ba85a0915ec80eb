"""The problems `store`, `broker`, `no_workers`, `crashing` and `backlog`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from histostore.alerts import Kind, Limit
from histostore.detect.problems.results import MANY, Problem, problem
from histostore.detect.sums import Source
from histostore.query.formats import counted, span
from histostore.query.incidents import Evidence
from histostore.query.now import NowReport, QueueNow, drain_seconds, read_now, read_vanished
from histostore.query.summaries import QUEUE, errors_in, number_names, successes_in
from histostore.query.window import DAY_SECONDS
from histostore.reasons import CRASHED
from histostore.storage.schema.fleet_tables import CRASH_EVENTS, RESTARTS, RestartEvent
from histostore.storage.schema.live import BACKLOG
from histostore.storage.schema.tables import JOBS, MINUTES, TREND_MINUTES

# In seconds, but for the number of crashes.
_DEFAULT_LIMITS = {"store": 60, "broker": 120, "no_workers": 120, "backlog": 300, "crashing": 3}
_RATE_SECONDS, _CRASH_WINDOW_SECONDS, _CALM_SECONDS = 900, 600, 240
# A queue whose last run is older than this when its workers go silent was being scaled down.
_IDLE_SECONDS = 120
# Workers that leave in order finish about this many jobs after their last measurement.
_LAST_JOBS = 20


class _Minutes(NamedTuple):
    at: np.ndarray
    depths: np.ndarray
    served_at: float


class Live:
    """Instants are by Redis's clock."""

    def __init__(self, source: Source) -> None:
        self._store = source.store
        self.ran_at: dict[str, float] = defaultdict(float)
        self._classes: dict[str, set[str]] = defaultdict(set)
        for (job_class, queue), at in source.last_by_series.items():
            self._classes[queue].add(job_class)
            self.ran_at[queue] = max(self.ran_at[queue], at)
        self.report = read_now(source.store)
        self._now = self.report.at.timestamp()
        self.workers = sum(worker.state == "alive" for worker in self.report.workers)
        self.refusal = self._store.live.refusal()

    def _limit(self, kind: Kind, subject: str) -> Limit:
        return self._store.settings.alerts.limit(kind, subject, _DEFAULT_LIMITS[kind])

    @staticmethod
    def is_fresh(queue: QueueNow) -> bool:
        return queue.measured_at is not None and not queue.is_stale

    def unmeasured(self) -> list[str]:
        """Name the queues that were measured in the last day, and have no worker or reading now."""
        seen = {each.queue for each in self.report.queues if each.workers or self.is_fresh(each)}
        known = self._store.series_names(BACKLOG, self._now - DAY_SECONDS)
        return sorted({name for (name,) in known} - seen)

    def store(self) -> Iterator[Problem]:
        if self.refusal:
            store, namespace = self._store, self._store.settings.namespace
            writes = [worker.seen_at.timestamp() for worker in self.report.workers]
            writes.append(store.state.last_write_at or 0)
            writes.append(store.checks.load("state").get("checked_at", 0))
            since = min(max(writes) or self._now - _DEFAULT_LIMITS["store"], self._now)
            if self._now - since >= self._limit("store", namespace).value:
                text = f"Redis has refused writes for {span(self._now - since)}: {self.refusal}"
                yield problem("store", namespace, since, text)

    def broker(self) -> Iterator[Problem]:
        """A reading or a finished run shows that some worker does reach it."""
        failures, found = self._store.live.broker_failures(self._now), {}
        for queue in self.report.queues:
            if queue.workers and (failure := failures.get(queue.queue)):
                measured_at = queue.measured_at.timestamp() if queue.measured_at else 0
                since = max(failure.since, measured_at, self.ran_at[queue.queue])
                if self._now - since >= self._limit("broker", queue.queue).value:
                    found[queue.queue] = since, failure.error_type
        if found:
            since, error_type = min(found.values())
            text = f"workers have not reached the broker for {span(self._now - since)}"
            text += f" ({error_type})"
            subject = MANY if len(found) > 1 else min(found)
            yield problem("broker", subject, since, text, queues=tuple(sorted(found)))

    def no_workers(self) -> Iterator[Problem]:
        silent = defaultdict(list)
        for status in self._store.live.workers(self._now - DAY_SECONDS, self._now):
            for name in status.queues:
                silent[name].append(status)
        queues = {queue.queue: queue for queue in self.report.queues}
        for name in {*silent, *(name for name, queue in queues.items() if queue.depth)}:
            queue, limit = queues.get(name), self._limit("no_workers", name)
            if (queue and queue.workers) or limit.value == math.inf:
                continue
            ran_at = self.ran_at[name]
            slots_at = min(self._minutes[name].served_at + 60, self._now)
            seen_at = max((status.seen_at for status in silent[name]), default=0)
            # The minute is known only roughly, and must not hide workers that went silent in it.
            were_last = seen_at >= max(ran_at, slots_at) - 90
            since = max(seen_at, ran_at) if were_last else max(ran_at, slots_at)
            last = [each for each in silent[name] if were_last and each.seen_at >= seen_at - 90]
            is_fresh = queue and self.is_fresh(queue)
            may_have_work = seen_at - ran_at < _IDLE_SECONDS and not is_fresh
            facts = []
            if any(each.running for each in last) or (last and may_have_work):
                workers = counted(len(last), "worker").removeprefix("1 ")
                facts.append(f"its last {workers} went silent")
            if queue and (waiting_since := self._waiting_since(queue, ran_at)):
                if not (facts or (limit.stands_alone and since)):
                    since = max(since, waiting_since)
                facts.append(_waiting(queue.depth or 0) + ", at the last count" * (not is_fresh))
            if (facts or limit.stands_alone) and self._now - since >= limit.value:
                text = "; ".join([f"no worker for {span(self._now - since)}", *facts])
                worker = last[0].name if len(last) == 1 else None
                yield _of_queue("no_workers", name, since, text, worker)

    def _waiting_since(self, queue: QueueNow, ran_at: float) -> float | None:
        if not queue.depth or not queue.measured_at:
            return None
        measured_at = queue.measured_at.timestamp()
        if not self.is_fresh(queue) and ran_at >= int(measured_at) and queue.depth <= _LAST_JOBS:
            return None
        if queue.oldest_age_seconds is None:
            return min(self._deep_since(queue.queue, 1), measured_at)
        return measured_at - queue.oldest_age_seconds

    @cached_property
    def _minutes(self) -> dict[str, _Minutes]:
        """The last day of every queue, read once however many are in trouble."""
        found: dict[str, _Minutes] = defaultdict(lambda: _Minutes(np.zeros(0), np.zeros(0), 0))
        day = TREND_MINUTES, self._now - DAY_SECONDS, self._now
        for rows in self._store.read_parts(BACKLOG, *day):
            depths, served_at = rows.column("depth"), rows.at * (rows.column("slots") > 0)
            bounds = pairwise(rows.series.searchsorted(np.arange(len(rows.names) + 1)))
            for (name,), (a, b) in zip(rows.names, bounds, strict=True):
                found[name] = _Minutes(rows.at[a:b], depths[a:b], float(served_at[a:b].max()))
        return found

    @cached_property
    def _runs_a_second(self) -> dict[str, float]:
        rows = self._store.read(JOBS, MINUTES, self._now - _RATE_SECONDS, self._now)
        queues: dict[str, int] = {}
        runs = np.bincount(number_names(rows, QUEUE, queues), successes_in(rows) + errors_in(rows))
        return dict(zip(queues, (runs / _RATE_SECONDS).tolist(), strict=True))

    def _deep_since(self, queue: str, depth: float) -> float:
        """Since when the queue has had this depth in every minute that was measured."""
        at, stored, _ = self._minutes[queue]
        shallow_at = at[stored - 1 < depth].max(initial=0)
        return float(min(at[at > shallow_at].min(initial=2**62) + 60, self._now))

    def backlog(self) -> Iterator[Problem]:
        trends = {each.queue: each.trend for each in self._store.live.readings()}
        for queue in self.report.queues:
            limit = self._limit("backlog", queue.queue)
            if self.is_fresh(queue) and limit.value != math.inf:
                # Other classes do not gain from the shrinking of a queue that a limit blocks.
                may_drain = not (limit.stands_alone or self._is_blocked(queue))
                trend = trends.get(queue.queue, [])
                is_draining = may_drain and _is_shrinking(trend, limit.value / 3)
                found = None if is_draining else self._backlog(queue, limit.value)
                yield from filter(None, [found or self._stranded(queue, limit.value)])

    def _is_blocked(self, queue: QueueNow) -> bool:
        """Whether rate-limited jobs fill the workers' prefetch, in a queue that others use too."""
        limited = {each.rpartition(" (")[0] for each in queue.rate_limits}
        others = {*queue.waiting_classes, *self._classes[queue.queue]} - limited
        has_more = (queue.depth or 0) > sum(queue.rate_limits.values())
        return bool(limited and others and has_more and _has_free_slots(queue))

    def _stranded(self, queue: QueueNow, limit_seconds: float) -> Problem | None:
        dead = [each for each in queue.holders if each.state == "silent"]
        age = dead[0].oldest_age_seconds if dead else None
        if age is None or age < limit_seconds:
            return None
        text = (
            f"{counted(queue.stranded or 0, 'job is', 'jobs are')} stranded, the oldest for "
            f"{span(age)}; {dead[0].worker} died, and the broker has yet to hand them out again"
        )
        return _of_queue("backlog", queue.queue, self._now - age, text, dead[0].worker)

    def _backlog(self, queue: QueueNow, limit_seconds: float) -> Problem | None:
        name, age = queue.queue, queue.oldest_age_seconds
        if not queue.depth:
            return None
        if age is not None:
            since, detail = self._now - age, f"the oldest for {span(age)}"
            is_over = age >= limit_seconds
        elif rate := self._runs_a_second.get(name):
            since = self._deep_since(name, min(rate * limit_seconds, queue.depth))
            has_lasted = self._now - since >= min(limit_seconds, 60)
            is_over = has_lasted and queue.depth >= rate * limit_seconds
            detail = f"{span(queue.depth / rate)} of work at the recent rate"
        else:
            since, detail = self._deep_since(name, 1), "and none is finishing"
            is_over = self._now - since >= limit_seconds
        if not is_over:
            return None
        cause, worker = _cause_of_backlog(queue, self.report)
        text = f"{_waiting(queue.depth)}, {detail}{cause}"
        return _of_queue("backlog", name, since, text, worker)

    def crashing(self) -> Iterator[Problem]:
        start, instants = self._now - _CRASH_WINDOW_SECONDS, defaultdict[str, list[float]](list)
        window = TREND_MINUTES, start, self._now
        rows = self._store.read(RESTARTS, *window, lambda names: names[2] == CRASHED)
        counts = np.column_stack([rows.series, rows.at, rows.column("count")])
        for series, at, count in counts.tolist():
            instants[rows.names[series][0]] += [at] * count
        # A worker that vanished names no supervisor, and its successors may have other names.
        supervisors = {frozenset(names[1].split(",")): names[0] for names in rows.names}
        served: dict[str, frozenset[str]] = defaultdict(frozenset)
        alike = defaultdict(list)
        for queues, supervisor in supervisors.items():
            served[supervisor] |= queues - {""}
        for worker in read_vanished(self._store, start, self._now):
            alike[frozenset(worker.queues)].append(worker)
        classes: dict[str, Counter[str]] = defaultdict(Counter)
        for at, text in self._store.events(CRASH_EVENTS, start, self._now):
            with suppress(TypeError, ValueError):
                event = RestartEvent.parse(at, text)
                classes[event.supervisor].update(event.running)
        for queues, workers in alike.items():
            names = {worker.name for worker in workers}
            known_by = names if len(names) == 1 or not queues else queues
            subject = supervisors.get(queues) or ",".join(sorted(known_by))
            served[subject] |= queues
            instants[subject] += [worker.seen_at.timestamp() for worker in workers]
            classes[subject].update(run.job_class for each in workers for run in each.last_running)
        for subject, found in instants.items():
            # It is over once the time since the last crash is far longer than those between them.
            longest_gap = max((b - a for a, b in pairwise(sorted(found))), default=0)
            is_over = self._now - max(found, default=0) > _CALM_SECONDS + 2 * longest_gap
            if not is_over and len(found) >= self._limit("crashing", subject).value:
                text = f"{counted(len(found), 'worker')} crashed or vanished in 10 min"
                text += "".join(f", running {name}" for name, _ in classes[subject].most_common(1))
                own_queues = tuple(sorted(served[subject]))
                yield problem("crashing", subject, min(found), text, queues=own_queues)


def _of_queue(kind: Kind, queue: str, since: float, text: str, worker: str | None) -> Problem:
    return problem(kind, queue, since, text, queues=(queue,), evidence=Evidence(worker=worker))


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


def _has_free_slots(queue: QueueNow) -> bool:
    return queue.busy is not None and queue.busy < (queue.slots or 0)


def _cause_of_backlog(queue: QueueNow, report: NowReport) -> tuple[str, str | None]:
    """Return the end of the problem's sentence, and the worker that it names."""
    if queue.rate_limits and _has_free_slots(queue):
        limit, jobs = max(queue.rate_limits.items(), key=lambda each: each[1])
        return f"; slots are free, but the rate limit on {limit} holds back {jobs:,}", None
    alive = [each for each in queue.holders if each.state == "alive"]
    if alive and queue.workers > 1 and (age := alive[0].oldest_age_seconds):
        holder = alive[0]
        runs = [run for run in report.running if run.worker == holder.worker]
        # It has started nothing for long, while its peers have room or have only younger jobs.
        is_hung = runs and runs[-1].age_seconds > age / 2
        peers_age = min((each.oldest_age_seconds or 0 for each in alive[1:]), default=0)
        if is_hung and (_has_free_slots(queue) or peers_age < age / 2):
            return (
                f"; {holder.worker} has prefetched {holder.jobs:,}, and has been running "
                f"{runs[0].job_class} for {span(runs[0].age_seconds)}",
                holder.worker,
            )
    if not queue.busy_classes:
        return "; its workers are idle" if queue.workers and queue.busy == 0 else "", None
    job_class, busy = max(queue.busy_classes.items(), key=lambda each: each[1])
    slots = max(queue.slots or 0, queue.busy or 0)
    return f"; {busy:,} of {slots:,} slots are held by {job_class}", None
