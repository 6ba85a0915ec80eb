"""The problems of job classes: `failing`, `slow` and `stopped`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from histostore.alerts import Kind
from histostore.detect.problems import worsening
from histostore.detect.problems.history import History
from histostore.detect.problems.results import Problem, problem, span
from histostore.detect.problems.stopped import SHORTEST_SILENCE_SECONDS, learn_habit
from histostore.errors import StoreError
from histostore.query.window import DAY_SECONDS
from histostore.storage.problem_state import SharedDocument
from histostore.storage.read.single_runs import LastRuns
from histostore.storage.read.store import Store
from histostore.storage.schema.tables import MINUTES, TEN_MINUTES

_KINDS: tuple[Kind, ...] = ("failing", "slow", "stopped")
RECENT_SECONDS = 15 * 60
# After this long, a class that stopped is taken to have been removed.
_STOPPED_FOR_GOOD_SECONDS = 7 * DAY_SECONDS


class Classes:
    """Reads every class's latest minutes, and the past of those that may have a problem."""

    def __init__(self, store: Store, now: float) -> None:
        self._store, self._now, self._alerts = store, now, store.settings.alerts
        self.recent = History.read(store, MINUTES, now - RECENT_SECONDS, now)
        self._last = store.runs.last()
        self.last_run_at = {name: max(at or 0 for at in last) for name, last in self._last.items()}
        self._note_last_steps(self.recent, 60)
        latest = self.recent.series.part(slice(-11, None))
        self._has_failures = dict(
            zip(self.recent.rows, latest.failed.sum(axis=1) >= worsening.FEWEST_FAILED, strict=True)
        )
        self._is_busy = dict(
            zip(
                self.recent.rows, latest.successes.sum(axis=1) >= worsening.FEWEST_RUNS, strict=True
            )
        )
        start = now - store.settings.trend_retention
        self.past = History.read(store, TEN_MINUTES, start, now, self._needs_past)
        self._note_last_steps(self.past, 600)
        self.is_any_on_schedule = False

    def _note_last_steps(self, history: History, step_seconds: int) -> None:
        """Retries, and the runs of older workers, are known only by their step."""
        for name, at in zip(history.rows, history.series.last_at().tolist(), strict=True):
            if at > self.last_run_at.get(name, 0):
                self.last_run_at[name] = min(at + step_seconds, self._now)

    def _needs_past(self, name: str) -> bool:
        success_at, failure_at = self._last.get(name, LastRuns())
        return bool(
            self._now - self.last_run_at.get(name, 0) >= SHORTEST_SILENCE_SECONDS
            or self._is_busy.get(name)
            or self._has_failures.get(name)
            or (failure_at or 0) > (success_at or 0)
            or any(self._alerts.limit(kind, name).stands_alone for kind in _KINDS)
        )

    def has_own_limit(self, name: str) -> bool:
        return self._alerts.limit("stopped", name).stands_alone

    def failing(self) -> Iterator[Problem]:
        kept_seconds = self._store.settings.trend_retention
        for name in self.last_run_at:
            limit, last = self._alerts.limit("failing", name), self._last.get(name, LastRuns())
            found = None
            if self._has_failures.get(name) or limit.stands_alone:
                recent, past = self.recent.of(name), self.past.of(name)
                found = worsening.failing(name, recent, past, limit) if recent and past else None
            has_failed = (last.failure_at or 0) > (last.success_at or math.inf)
            if has_failed and not found and not limit.stands_alone and limit.value < math.inf:
                past = self.past.of(name)
                found = worsening.failed_rarely(name, last, past, self._now, kept_seconds)
                if past and last.success_at and not found:
                    found = worsening.failed_in_a_row(name, last.success_at, past, self._now)
            if found:
                yield found

    def slow(self) -> Iterator[Problem]:
        names = [name for name in self.past.rows if name in self.recent.rows]
        recent, past = (
            each.series.of([each.rows[name] for name in names]) for each in (self.recent, self.past)
        )
        fleet = worsening.fleet_rise(recent, past)
        for row, may_be in enumerate(worsening.may_be_slow(recent, past).tolist()):
            limit = self._alerts.limit("slow", names[row])
            if (may_be or limit.stands_alone) and (
                found := worsening.slow(names[row], recent.of(row), past.of(row), limit, fleet)
            ):
                yield found

    def stopped(self) -> Iterator[Problem]:
        # The runs that showed a class's habit expire while it is stopped, so the habit is saved.
        shared = SharedDocument(self._store, "stopped classes")
        steps = self.past.series
        first_at = float(steps.at[steps.runs.any(axis=0).argmax()])
        saved, habits = shared.load(), {}
        for name, last_at in self.last_run_at.items():
            limit, silence = self._alerts.limit("stopped", name), self._now - last_at
            if limit.stands_alone:
                yield from self._without_success(name, limit.value)
                continue
            if not SHORTEST_SILENCE_SECONDS <= silence < _STOPPED_FOR_GOOD_SECONDS:
                continue
            key, past = f"{int(last_at // 600)} {name}", self.past.of(name)
            habit = past and learn_habit(past, first_at)
            if key in saved or (habit and silence >= habit.limit_seconds):
                habits[key] = saved.get(key) or (habit and habit.text)
                if silence >= limit.value:
                    yield problem(
                        "stopped",
                        name,
                        last_at,
                        f"no run for {span(silence)}; it used to run {habits[key]}",
                    )
            elif habit and habit.is_regular:
                self.is_any_on_schedule = True
        if habits != saved:
            with contextlib.suppress(StoreError):
                shared.save(habits)

    def _without_success(self, name: str, limit_seconds: float) -> Iterator[Problem]:
        success_at, past = self._last.get(name, LastRuns()).success_at, self.past.of(name)
        since = success_at or self.last_run_at[name]
        if past and past.successes.any():
            step = float(past.at[past.successes > 0][-1])
            since = success_at if success_at and success_at >= step else min(step + 600, self._now)
        elif past and not success_at:
            since = float(past.at[past.runs > 0].min(initial=since))
        if self._now - since >= limit_seconds:
            text = f"no success for {span(self._now - since)}; the limit is {span(limit_seconds)}"
            yield problem("stopped", name, since, text)
        else:
            self.is_any_on_schedule |= limit_seconds < math.inf
