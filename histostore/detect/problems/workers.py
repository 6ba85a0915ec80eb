"""The problem `worker`: one that fails, lags or takes nothing, where its peers do not.

Each is compared with the others on the same classes and queues, by what their statuses say.
"""

import base64
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from histostore.alerts import Alerts
from histostore.detect import numbers
from histostore.detect.problems.results import Problem, problem
from histostore.query.formats import counted, share, span
from histostore.query.incidents import Evidence
from histostore.storage.schema.live import WorkerStatus
from histostore.storage.schema.work import RECENT_MINUTES, WORK_MINUTES, WorkSummary, series_key

_FIGURES = [("successes", "<u2"), ("errors", "<u2"), ("mean", "<f2"), ("variance", "<f2")]
# The schema's COMPARED.
_COMPARED = np.dtype([("key", "<u4"), ("recent", _FIGURES), ("every", _FIGURES)])
_WINDOWS = {"recent": RECENT_MINUTES, "every": WORK_MINUTES}

_SHARE_GAP, _FEWEST_ERRORS = 0.1, 8
# A healthy worker passes these thresholds about once in ten million tests.
_DEVIANCE, _DEVIATIONS = 28, 4
# Slower hardware is no problem.
_HARDWARE_FACTOR = 2.1
# A worker that fails at once takes many jobs, and must not speak for all peers.
_MOST_RUNS_OF_A_PEER = 200
_IDLE_MINUTES = 3


class _Odd(NamedTuple):
    worker: int
    seconds: float  # for how long
    text: str
    is_failing: bool = False


class Workers:
    """`waiting` has the queues in which jobs wait, and `last_run_at` every class and queue.

    `is_like_peers` has, by name, the workers whose recent runs could be compared.
    """

    def __init__(
        self,
        statuses: Sequence[WorkerStatus],
        waiting: Collection[str],
        last_run_at: Mapping[tuple[str, ...], float],
        alerts: Alerts,
        now: float,
    ) -> None:
        self._statuses: list[WorkerStatus] = []
        self._work: list[WorkSummary] = []
        self._last_run_at, self._now, packed = last_run_at, now, []
        for status in statuses:
            with suppress(AttributeError, TypeError, ValueError):
                if work := WorkSummary.of(status.work):
                    packed.append(np.frombuffer(base64.b64decode(work.compared), _COMPARED))
                    self._statuses.append(status)
                    self._work.append(work)
        self._rows = np.frombuffer(b"".join(each.tobytes() for each in packed), _COMPARED)
        self._worker = np.arange(len(packed)).repeat([*map(len, packed)])
        self._series = np.unique(self._rows["key"], return_inverse=True)[1]
        self._failing: dict[int, Problem] = {}
        self.is_like_peers: dict[str, bool] = {}
        found: dict[int, Problem] = {}
        with np.errstate(divide="ignore", invalid="ignore"):
            odd = [*self._failing_ones(), *self._lagging_ones(), *self._idle_ones(waiting)]
        for worker, seconds, text, is_failing in odd:
            name, queues = self._statuses[worker].name, tuple(self._statuses[worker].queues)
            limit = alerts.limit("worker", name).value
            if limit < math.inf and seconds >= min(limit, (WORK_MINUTES - 1) * 60):
                evidence = Evidence(worker=name)
                own = problem("worker", name, now - seconds, text, queues=queues, evidence=evidence)
                if found.setdefault(worker, own) is own and is_failing:
                    self._failing[worker] = own
        self.problems = list({each.key: each for each in found.values()}.values())

    def explaining(self, job_class: str, queues: Collection[str]) -> str | None:
        """Return the key of the problem of the worker, if failing ones had most of its errors."""
        if not self._failing:
            return None
        own = np.isin(self._rows["key"], [series_key(job_class, queue) for queue in queues])
        errors = self._sum(self._rows["every"]["errors"] * own)
        ran_at = max((self._last_run_at[job_class, queue] for queue in queues), default=0)
        if not errors.any() and self._now - ran_at < WORK_MINUTES * 60:
            # It is among nobody's busiest, so the errors of all such classes stand for its own.
            errors = np.array([sum(work.errors_by_minute) for work in self._work])
            errors = errors - self._sum(self._rows["every"]["errors"])
            errors *= [not {*queues}.isdisjoint(status.queues) for status in self._statuses]
        is_theirs = errors[[*self._failing]].sum() > numbers.EXPLAINED_SHARE * errors.sum()
        return self._failing[max(self._failing, key=lambda n: errors[n])].key if is_theirs else None

    def _sum(self, values: Any) -> Any:
        return np.bincount(self._worker, values, len(self._work))

    def _of_peers(self, runs: Any, *values: Any) -> list[Any]:
        """For each row, return the peers' runs of its series, and their mean of each value."""
        weights = runs.clip(0, _MOST_RUNS_OF_A_PEER)
        sums = (weights * np.nan_to_num(each) for each in (1, *values))
        count, *totals = (np.bincount(self._series, own)[self._series] - own for own in sums)
        return [count, *(np.where(count > 0.5, each / count, 0) for each in totals)]

    def _error_figures(self, window: str) -> tuple[Any, ...]:
        """Return runs, errors, the peers' share and their runs: by worker, and then by row."""
        errors = self._rows[window]["errors"].astype(float)
        runs = errors + self._rows[window]["successes"]
        peers, usual = self._of_peers(runs, errors / runs)
        runs, errors = runs * (peers > 0.5), errors * (peers > 0.5)
        total = self._sum(runs)
        # The peers' effective sample size, once they are weighted to this worker's mix of classes.
        alike = total**2 / self._sum(runs**2 / peers.clip(1))
        by_worker = total, self._sum(errors), self._sum(runs * usual) / total, alike
        return (*map(np.append, by_worker, (runs, errors, usual.clip(0), peers)),)

    def _failing_ones(self) -> Iterator[_Odd]:
        figures = {window: self._error_figures(window) for window in _WINDOWS}
        least = {w: numbers.LARGE_FACTOR * own[2] + _SHARE_GAP for w, own in figures.items()}
        is_high = {w: errors / runs >= least[w] for w, (runs, errors, *_) in figures.items()}
        for worker in np.flatnonzero(is_high["recent"][: len(self._work)]).tolist():
            self.is_like_peers[self._statuses[worker].name] = False
        told: set[int] = set()
        workers = np.append(np.arange(len(self._work)), self._worker)
        for window, (runs, errors, usual, peers) in figures.items():
            excess, pooled = errors - runs * usual, (errors + peers * usual) / (runs + peers)
            deviance = _deviance(errors / runs, runs, pooled) + _deviance(usual, peers, pooled)
            is_sure = (excess >= _FEWEST_ERRORS) & (deviance >= _DEVIANCE)
            for place in np.flatnonzero(is_high["recent"] & is_high[window] & is_sure).tolist():
                worker, minutes = int(workers[place]), _WINDOWS[window]
                by_minute = self._work[worker].errors_by_minute
                # One batch of bad jobs may all go to one worker, within a minute or across two.
                ordered = sorted(by_minute[:minutes])
                ordinary = (sum(ordered) - excess[place]) / minutes
                least_excess = max(0.1 * excess[place], 2 * math.sqrt(abs(ordinary)))
                if worker not in told and ordered[-3] - ordinary >= least_excess:
                    text = f"{share(errors[place] / runs[place])} of its last "
                    text += counted(round(runs[place]), "run") + self._of(place - len(self._work))
                    text += f" failed, against {share(round(usual[place], 6))} on its peers"
                    told.add(worker)
                    bad = [n for n, count in enumerate(by_minute) if count >= ordered[-3] / 2]
                    yield _Odd(worker, 60 * max(bad) + 30, text, is_failing=True)

    def _of(self, row: int) -> str:
        """Name a row's class. A negative row stands for all of a worker's."""
        if row < 0:
            return ""
        names = (each for each in self._last_run_at if series_key(*each) == self._rows["key"][row])
        return f" of {next(names, ['one class'])[0]}"

    def _lagging_ones(self) -> Iterator[_Odd]:
        is_recent, least_gap = np.ones(len(self._work), bool), math.log(numbers.LARGE_FACTOR)
        for window, minutes in _WINDOWS.items():
            rows = self._rows[window]
            runs, mean = rows["successes"].astype(float), rows["mean"].astype(float)
            peers, usual, squares = self._of_peers(runs, mean, rows["variance"] + mean**2)
            runs *= peers >= numbers.FEWEST_RUNS
            total, gaps = self._sum(runs), runs * (mean - usual)
            gap = self._sum(gaps) / total
            variance = (squares - usual**2).clip(0) + 1 / peers.clip(1)
            error = np.sqrt(self._sum(variance * (runs + runs**2 / peers.clip(1)))) / total
            added = self._sum(runs * (np.exp(mean) - np.exp(usual))) / total
            is_recent &= gap >= least_gap
            for worker in np.flatnonzero(total * (window == "recent")).tolist():
                self.is_like_peers.setdefault(self._statuses[worker].name, not is_recent[worker])
            is_sure = gap - _DEVIATIONS * error >= math.log(_HARDWARE_FACTOR)
            is_harmful = (added >= numbers.HARMFUL_SECONDS) & (total >= numbers.FEWEST_RUNS)
            for worker in np.flatnonzero(is_recent & is_sure & is_harmful).tolist():
                # It may have been given one class's heavy jobs, so its other classes must agree.
                own = np.flatnonzero(self._worker == worker)
                rest = np.delete(own, gaps[own].argmax())
                others = runs[rest].sum()
                is_one_class = others >= 3 and gaps[rest].sum() < others * least_gap
                busy_minutes = np.count_nonzero(self._work[worker].runs_by_minute[:minutes])
                if busy_minutes >= 3 and not is_one_class:
                    text = f"its runs take {math.exp(gap[worker]):.1f}× as long as the same "
                    text += f"classes' on its peers, over {counted(round(total[worker]), 'run')}"
                    lasted = WORK_MINUTES if self._is_long(worker) else RECENT_MINUTES
                    yield _Odd(worker, 60 * lasted - 60, text)

    def _is_long(self, worker: int) -> bool:
        """Whether it was about as slow before the recent minutes."""
        rows = self._rows[self._worker == worker]
        gaps = rows["recent"]["mean"].astype(float) - rows["every"]["mean"]
        is_old = self._statuses[worker].uptime_seconds > WORK_MINUTES * 60
        return is_old and np.average(gaps, weights=rows["recent"]["successes"]) < 0.2

    def _idle_ones(self, waiting: Collection[str]) -> Iterator[_Odd]:
        """Only a framework's worker, which tells its slots, gets a share, and not if it polls."""
        by_queues: dict[frozenset[str], list[int]] = defaultdict(list)
        for worker, status in enumerate(self._statuses):
            if status.slots and status.queues:
                by_queues[frozenset(status.queues)].append(worker)
        counts = np.array([work.runs_by_minute for work in self._work])
        for queues, workers in by_queues.items():
            peers = None
            for worker in workers:
                status, idle_seconds = self._statuses[worker], self._work[worker].idle_seconds
                seconds = status.uptime_seconds if idle_seconds is None else idle_seconds
                # One that never had a job may be a standby.
                is_standby = idle_seconds is None and queues.isdisjoint(waiting)
                is_free = status.is_busy_known and not (status.busy or status.is_stopping)
                if seconds < _IDLE_MINUTES * 60 or is_standby or status.polls or not is_free:
                    continue
                peers = peers or [n for of, own in by_queues.items() if of <= queues for n in own]
                theirs = counts[peers, : min(int(seconds // 60), WORK_MINUTES)]
                slots = sum(self._statuses[n].slots or 0 for n in peers)
                # After a rolling restart, one worker holds every delayed job.
                shared = theirs.sum() - sum(self._statuses[n].released for n in peers)
                missed = shared * min((status.slots or 0) / slots, 1 / len(peers))
                # One worker may fetch a whole batch, so the jobs must have kept coming.
                is_steady = np.count_nonzero(theirs.sum(axis=0)) >= _IDLE_MINUTES
                if missed >= numbers.FEWEST_RUNS and is_steady and theirs[:, :2].any():
                    text = f"it is alive and has taken no job for {span(seconds)}, while its peers "
                    yield _Odd(worker, seconds, f"{text}ran {theirs.sum():,}")


def _deviance(own: Any, runs: Any, pooled: Any) -> Any:
    """Twice the logarithm of how much likelier these runs are at their own share of errors."""
    parts = (np.nan_to_num(a * np.log(a / b)) for a, b in ((own, pooled), (1 - own, 1 - pooled)))
    return 2 * runs * sum(parts)
