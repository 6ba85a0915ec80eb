"""The problems and notices of job classes: `failing`, `slow` and `stopped`."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from histostore.alerts import Kind, Limit
from histostore.detect import changes, numbers
from histostore.detect.changes import Shift
from histostore.detect.problems import lasting
from histostore.detect.problems.lasting import Rise
from histostore.detect.problems.results import Problem, problem
from histostore.detect.signals import EXPECTED, FAILURES, LOGGED, SIGNALS, SKIPPED, Track
from histostore.detect.silence import judge_silence
from histostore.detect.sums import FEW_CLASSES, Floats, Source, Sums, within
from histostore.detect.swings import read_swings
from histostore.query.formats import counted, span
from histostore.query.incidents import Evidence
from histostore.query.window import HOUR_SECONDS, WEEK_SECONDS
from histostore.storage.read.attachments import LastRuns

_KINDS: tuple[Kind, ...] = ("failing", "slow", "stopped")
_WATCHED = {each.name: each for each in SIGNALS if each.problem or each in EXPECTED}
# With more than so many classes, all their pasts are judged only once in so many seconds.
_SWEEP_SECONDS = {100: 600, FEW_CLASSES: 60}
# Random arrivals leave one gap in 250 that is this many times their median.
_QUIET_GAPS = 8
_LATEST_STEPS = np.array([15, 10, 7, 5])


@dataclass(frozen=True)
class Sweep:
    """What is remembered of a check that read every class's history, for those that do not."""

    at: float = -math.inf
    first_run_at: dict[str, float] = field(default_factory=dict)
    troubled: frozenset[str] = frozenset()
    on_schedule: frozenset[str] = frozenset()
    # By a problem's key and beginning: its evidence, and what is said of a tenant.
    causes: dict[object, tuple[Evidence, str | None]] = field(default_factory=dict)


# The rises that were found and have not ended, by class and by signal. A class that is in other
# trouble is listed with none, so that every reader judges it before its own next sweep.
Rises = dict[str, dict[str, Rise]]


class Classes:
    """A sweep judges every class. Checks between two sweeps judge only the suspects.

    `unsure` has the problems that were last seen to hold, in classes that have gone quiet since.
    Those that are `scheduled` are never `stopped`, unless they have a limit of their own.
    """

    def __init__(
        self, source: Source, sweep: Sweep, rises: Rises, scheduled: Collection[str]
    ) -> None:
        self._source, self._scheduled = source, scheduled
        self._now, self._alerts = source.store.now, source.store.settings.alerts
        self.problems: list[Problem] = []
        self.notices: list[Problem] = []
        self.unsure: list[Problem] = []
        self.rises = {n: dict(own) for n, own in rises.items() if own and n in source.last_run_at}

        names = list(source.last_run_at)
        plan = source.plan(self._now - HOUR_SECONDS, self._now)
        recent = source.read(within(plan, self._now - numbers.SPAN_SECONDS), names, is_fine=False)
        lately = self._now - numbers.SHORTEST_SECONDS
        swings = read_swings(source, plan, recent, lately, self._shared_change)
        seconds = next((own for count, own in _SWEEP_SECONDS.items() if len(names) > count), 0)
        if not 0 <= self._now - sweep.at < seconds:
            sweep = Sweep(self._now)
        else:
            suspects = {*self._suspects(recent, swings), *sweep.troubled, *rises}
            names = [name for name in names if name in suspects or name not in sweep.first_run_at]
        first_run_at = dict(sweep.first_run_at)
        self._on_schedule = set(sweep.on_schedule) - set(names)
        for sums in source.parts(plan, names):
            ran = sums.runs > 0
            firsts = np.where(ran.any(axis=1), sums.edges[ran.argmax(axis=1)], 0)
            first_run_at.update(zip(sums.names, firsts.tolist(), strict=True))
            self._judge(sums, swings)
        troubled = frozenset(each.subject for each in (*self.problems, *self.notices, *self.unsure))
        self.rises = {n: own for n, own in self.rises.items() if own}
        self.rises |= {name: {} for name in troubled - self.rises.keys()}
        self.sweep = Sweep(
            sweep.at, first_run_at, troubled, frozenset(self._on_schedule), sweep.causes
        )

    def _shared_change(self, track: Track) -> Shift | None:
        return lasting.lasting(track.of(0), lasting.propose(track, self._now).get(0, []), Limit(0))

    def _suspects(self, recent: Sums, swings: Floats) -> Iterator[str]:
        starts = (len(recent.edges) - 1 - _LATEST_STEPS).clip(0)
        for signal in _WATCHED.values():
            track = Track.read(signal, recent, swings[1 - len(recent.edges) :])
            yield from (recent.names[row] for row in lasting.propose(track, self._now, starts))
        for name, runs in zip(recent.names, recent.runs.sum(axis=1).tolist(), strict=True):
            success_at, failure_at = self._source.last.get(name, LastRuns())
            is_overdue = self._now - (success_at or 0) >= numbers.LATELY_SECONDS
            limits = (self._alerts.limit(kind, name) for kind in _KINDS if self._alerts.rules)
            if (
                (is_overdue and runs >= numbers.FEWEST_RUNS)
                or (failure_at or 0) // 60 > (success_at or 0) // 60
                or any(limit.stands_alone and limit.value < math.inf for limit in limits)
            ):
                yield name

    def _judge(self, sums: Sums, swings: Floats) -> None:
        tracks = [Track.read(signal, sums, swings) for signal in _WATCHED.values()]
        proposals = [lasting.propose(track, self._now) for track in tracks]
        for row, name in enumerate(sums.names):
            own, told = sums.of(row), set[str]()
            for kind in ("failing", "slow"):
                limit = self._alerts.limit(kind, name)
                if limit.stands_alone or limit.value == math.inf:
                    self.problems += lasting.over_limit(own, kind, limit.value)
                    told.add(kind)
            for track, starts in zip(tracks, proposals, strict=True):
                kind = track.signal.problem or "notice"
                if kind not in told and self._judge_signal(own, track, row, starts.get(row, [])):
                    told.add(kind)
            success_at, failure_at = self._source.last.get(name, LastRuns())
            if "failing" not in told and self._now - (success_at or 0) >= numbers.LATELY_SECONDS:
                self.problems += lasting.stalled(own, success_at, self._now)
                self.problems += self._failed_long_after(own, success_at, failure_at)
            self.problems += self._stopped(own, success_at)

    def _judge_signal(self, sums: Sums, tracks: Track, row: int, starts: list[int]) -> bool:
        [name], signal = sums.names, tracks.signal
        known = self.rises.get(name, {}).pop(signal.name, None)
        is_final = signal in (FAILURES, LOGGED, SKIPPED) and tracks.amounts[row].any()
        if not (starts or known or is_final):
            return False
        track = tracks.of(row)
        limit = self._alerts.limit(signal.problem, name) if signal.problem else Limit(0)
        rise = known and lasting.still(track, known)
        rise = rise or Rise.of(sums, lasting.lasting(track, starts, limit))
        if rise:
            self.rises.setdefault(name, {})[signal.name] = rise
        elif is_final:
            rise = Rise.of(sums, lasting.always_wrong(track))
        if not rise or not (found := lasting.describe(sums, track, rise, limit)):
            return False
        silence = self._now - track.edges[np.flatnonzero(track.counts).max(initial=0) + 1]
        if silence > max(numbers.SHORTEST_SECONDS, _QUIET_GAPS * changes.usual_gap_seconds(track)):
            self.unsure.append(found)
            return False  # Its jobs may now go wrong in another way.
        if signal.notice or (signal.problem == "slow" and lasting.is_harmless(sums, rise)):
            self.notices.append(found)
        else:
            self.problems.append(found)
        return True

    def _failed_long_after(
        self, sums: Sums, success_at: float | None, failure_at: float | None
    ) -> Iterator[Problem]:
        """A monthly job's last success is older than any row."""
        if success_at and failure_at and success_at < min(sums.edges[0], failure_at):
            ago = (span(self._now - at) for at in (failure_at, success_at))
            text = "its latest run failed {} ago; it last succeeded {} ago".format(*ago)
            found = problem("failing", sums.names[0], failure_at, text)
            if all(each.key != found.key for each in self.unsure):
                yield found

    def _stopped(self, sums: Sums, success_at: float | None) -> Iterator[Problem]:
        [name] = sums.names
        limit, last_at = self._alerts.limit("stopped", name), self._source.last_run_at[name]
        if limit.stands_alone:
            since = success_at or min([last_at, *sums.edges[:-1][sums.runs > 0][:1]])
            if (silence := self._now - since) >= limit.value:
                text = f"no success for {span(silence)}; the limit is {span(limit.value)}"
                yield problem("stopped", name, since, text)
            elif limit.value < math.inf:
                self._on_schedule.add(name)
            return
        # After a week, a class is taken to have been removed.
        silence = self._now - last_at
        if name in self._scheduled or not numbers.LATELY_SECONDS <= silence < WEEK_SECONDS:
            return
        found = judge_silence(sums.edges, sums.runs, last_at, self._now)
        if found and not found.is_overdue:
            self._on_schedule.add(name)
        elif found and silence >= limit.value:
            text = f"no run for {span(silence)}"
            if found.is_seen:
                runs = counted(round(found.missed), "run")
                text += f"; it usually has {runs} or more by now"
                yield problem("stopped", name, last_at, text)
            else:
                text += ", at a time of the day or week that has not been seen yet"
                self.notices.append(problem("stopped", name, last_at, text))
