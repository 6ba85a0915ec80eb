"""Find the changes that began at one mark, in every class."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from histostore.detect import changes, numbers
from histostore.detect.changes import Shift
from histostore.detect.deploys.marks import Spans, between, ended_by, suspects
from histostore.detect.deploys.results import Notice, NoticeKind
from histostore.detect.renames import describe_renames, renames
from histostore.detect.signals import CPU, ERRORS, FAILURES, SIGNALS, SKIPPED, TIME, TRAFFIC, Track
from histostore.detect.sums import Floats, Source, Sums, edges_of, within
from histostore.detect.swings import read_swings
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS
from histostore.storage.schema.tables import TEN_MINUTES
from histostore.storage.verdicts import Mark

# A class that runs seldom is judged on longer spans, up to the next run of a nightly job.
LONGEST_SECONDS = DAY_SECONDS + 2 * HOUR_SECONDS
_QUIET_SECONDS = (2 * HOUR_SECONDS, 6 * HOUR_SECONDS, LONGEST_SECONDS)
_DOUBTS = {
    "warm_up": "Some classes are slower, but so soon after the deploy that it may be warm-up.",
    "between_marks": "Some classes were worse in the ten minutes that hold this deploy's mark.",
}
_LATER = "A class that runs seldom got worse at this deploy or at a later one."


class Judgement:
    """`shifts` change a class's verdict. Those in `unsure` cannot be called unchanged.

    `doubts` are reasons why the deploy as a whole cannot be called harmless.
    """

    def __init__(self, source: Source, marks: Sequence[Mark], mark: Mark) -> None:
        self._marks, self._mark = marks, mark
        at, now = mark[0], source.store.now
        self._signals = [s for s in SIGNALS if s is not CPU or source.store.settings.insights]
        fine = at - 3 * HOUR_SECONDS, at + numbers.SPAN_SECONDS + 600
        self.plan = source.plan(*fine, until=at + LONGEST_SECONDS)
        self._edges = edges_of(self.plan)
        self._own = min(self._step_at(at), len(self._edges) - 2)
        step = int(self._edges[self._own + 1] - self._edges[self._own])
        self.spans = Spans.around(marks, at, step, now)
        self.shifts: dict[str, list[Shift]] = defaultdict(list)
        self.notices: list[Notice] = []
        self.unsure: set[str] = set()
        self.doubts: set[str] = set()
        self.together_with = set(self.spans.near)
        self._stopped: dict[str, Shift] = {}
        self._new: list[str] = []
        self.obstacle = "the step that holds its mark has not ended yet"
        if self.spans.before_end - step < source.store.kept_since(TEN_MINUTES):
            self.spans = replace(self.spans, seconds=0)
            self.obstacle = "the runs from before it have expired"
        if not self.spans.seconds:
            return
        self._before = self._step_at(self.spans.before_end)
        names = [name for name, last in source.last_run_at.items() if last >= at - HOUR_SECONDS]
        stop = self.spans.after_start + numbers.SPAN_SECONDS
        near = source.read(within(self.plan, at - HOUR_SECONDS, stop), names)
        self._offset = self._step_at(near.edges[0])
        before, after = np.split(near.runs, [self._before - self._offset], axis=1)
        runs = np.minimum(before.sum(axis=1) / 2, after.sum(axis=1))
        self._quiet = {names[row] for row in np.flatnonzero(runs < numbers.FEWEST_RUNS)}
        chance = numbers.DEPLOY_CHANCE / max(len(names), 1)
        self._needed = max(-NormalDist().inv_cdf(chance), numbers.LEAST_DEPLOY_SCORE)

        swings = read_swings(source, self.plan, near, at, self._shared_change)
        wanted = {name for name in self._quiet if source.last_run_at[name] >= at}
        for signal in self._signals:
            track = Track.read(signal, near, swings[self._offset :][: len(near.edges) - 1])
            wanted.update(names[row] for row in self._propose(track, self._offset))
        for is_quiet, some in ((False, wanted - self._quiet), (True, wanted & self._quiet)):
            for sums in source.parts(self.plan, sorted(some)):
                self._judge(sums, swings, is_quiet)
        self._note_warm_up(near)
        self._judge_stopped(bool(after[:, after.shape[1] // 2 :].any()))

    def _step_at(self, at: float) -> int:
        return max(int(self._edges.searchsorted(at, "right")) - 1, 0)

    def _candidates(self, track: Track, is_quiet: bool) -> list[slice]:
        """Spans to test: the whole, the first ten minutes, and up to each of the next marks."""
        start, first = self.spans.after_start, self._own + 1
        lengths = [numbers.SPAN_SECONDS, *_QUIET_SECONDS * is_quiet]
        lengths += [numbers.ROLL_OUT_SECONDS] * (self.spans.step_seconds == 60)
        later = between(self._marks, start, start + max(lengths))[:3]
        ends = [*(start + each for each in lengths), *(at for at, _ in later)]
        ends += [at + 600 for at, _ in later[:1] if self.spans.step_seconds > 60]
        stops = dict.fromkeys(map(self._step_at, ends))
        if track.signal is TRAFFIC:
            # Old workers go on for the first minutes of a roll-out.
            first = self._step_at(start + numbers.SHORTEST_SECONDS / 2)
            stops = dict.fromkeys(map(self._step_at, ends[:1]))
        found = [slice(first, stop) for stop in stops if stop > first]
        if self.spans.step_seconds > 60 and track.signal.metric:
            # A release that was soon withdrawn may have run only in the steps that hold marks.
            found += [slice(self._own, min(first + more, len(self._edges) - 1)) for more in (1, 0)]
        return found

    def _propose(
        self, track: Track, offset: int = 0, is_quiet: bool = False
    ) -> dict[int, list[slice]]:
        spans = self._candidates(track, is_quiet)
        rows = np.flatnonzero(track.amounts.any(axis=1))
        rows = rows[track.counts[rows].sum(axis=1) >= numbers.HABIT_COUNT]  # see _has_enough
        if not len(rows):
            return {}
        starts, stops = np.array([(s.start, s.stop) for s in spans], int).reshape(-1, 2).T - offset
        stops = stops.clip(0, len(track.edges) - 1)
        size, before = track.signal.scale.deploy, np.array([self._before - offset])
        scores = changes.scan(track.of(rows), starts, stops, size, before)
        found = defaultdict(list)
        for row, span in np.argwhere(abs(scores) >= self._needed * 0.6).tolist():
            found[int(rows[row])].append(spans[span])
        return found

    def _certain(self, track: Track, spans: list[slice], name: str, needed: float) -> Shift | None:
        """Return the first change that is significant, began at this mark, and is not seasonal."""
        for span in spans:
            shift = changes.find(track, span, track.signal.scale.deploy, before=self._before)
            if not (shift and _has_enough(shift) and self._mark in suspects(self._marks, shift)):
                continue
            # The normal approximation is worse for few runs, and for signals other than time.
            margin = numbers.FEWEST_RUNS / 2 / track.counts[span].sum()
            margin += (track.signal is not TIME) / 2 + (name in self._quiet)
            is_certain = shift.score >= needed + margin
            if is_certain and not changes.is_seasonal(shift):
                return shift
            is_likely = shift.score >= needed * 0.8 or shift.factor >= numbers.LARGE_FACTOR
            if is_likely and shift.is_rise and track.signal.metric:
                self.unsure.add(name)
        return None

    def _shared_change(self, track: Track) -> Shift | None:
        spans = self._propose(track).get(0, [])
        shift = self._certain(track.of(0), spans, "", numbers.LEAST_DEPLOY_SCORE)
        if "" in self.unsure and not shift:
            self.doubts.add("Most classes are slower since this deploy, but that may be chance.")
        return shift

    def _judge(self, sums: Sums, swings: Floats, is_quiet: bool) -> None:
        tracks = [Track.read(signal, sums, swings) for signal in self._signals]
        proposals = [self._propose(each, 0, is_quiet) for each in tracks]
        for row, name in enumerate(sums.names):
            runs, told = sums.runs[row], set[tuple[str, bool]]()
            if runs[self._own :].any() and not runs[: self._before].any():
                self._new.append(name)
            for track, proposed in zip(tracks, proposals, strict=True):
                signal, shift = track.signal, None
                if row in proposed:
                    shift = self._certain(track.of(row), proposed[row], name, self._needed)
                is_outcome = is_quiet and signal in (ERRORS, FAILURES, SKIPPED)
                if not shift and is_outcome and track.amounts[row, self._own :].any():
                    shift = self._always_wrong(track.of(row))
                if not shift or not changes.adds_time(sums.of(row), shift):
                    continue
                if signal is TIME and shift.is_rise and _is_restored(shift):
                    self._notice("restored", name, f"{shift.words}: back to its usual time")
                    break
                key = signal.metric or signal.name, shift.is_rise
                if key not in told and self._accept(name, shift):
                    told.add(key)

    def _always_wrong(self, track: Track) -> Shift | None:
        """Judge a class that is new, or whose first runs since the mark all went wrong."""
        if track.counts[: self._before].any():
            # The streak is the one that holds the first run after the mark's own step.
            clean = np.flatnonzero(track.counts > track.amounts)
            first = int(clean[clean <= self._own].max(initial=-1)) + 1
            stop = int(clean[clean > self._own].min(initial=len(track.counts)))
            # A class that fails now and then needs a longer streak to blame a deploy.
            chance = track.mean(slice(first)) ** track.counts[first:stop].sum()
            is_final = chance < NormalDist().cdf(-self._needed) and track.signal is not ERRORS
            shift = changes.streak(track, first, stop) if is_final and first else None
        else:
            enough = track.counts.cumsum().searchsorted(10 * numbers.FEWEST_RUNS) + 1
            share = 1 if track.signal is not FAILURES else 1 / numbers.LARGE_FACTOR
            shift = changes.from_the_start(track, min(int(enough), len(track.counts)), share)
        return shift if shift and self._mark in suspects(self._marks, shift) else None

    def _accept(self, name: str, shift: Shift) -> bool:
        """File a change as a regression, an improvement or a notice. Return whether it counts."""
        signal, at = shift.track.signal, self._mark[0]
        blamed = suspects(self._marks, shift)
        is_withdrawn = bool(ended_by(self._marks, at, shift.ended_at))
        # Where a class runs seldom, the last deploy before its run answers for it.
        is_last = blamed[-1][0] - at <= numbers.SPAN_SECONDS
        is_time = signal.problem == "slow" or signal is CPU
        is_passing = not is_withdrawn and changes.fades(shift, at + numbers.ROLL_OUT_SECONDS)
        is_in_own_step = shift.span.start == self._own and shift.score < np.inf
        if signal.notice:
            is_burst = shift.is_rise and changes.is_frequent(shift)
            usual = changes.usual(shift.track, self._before)
            is_unusual = changes.is_large(shift.track, usual, shift.after, signal.scale.deploy)
            if is_unusual and not is_passing and not is_burst:
                self._note_load(name, shift)
        elif not shift.is_rise:
            if is_last and not is_passing and shift.span.start > self._own:
                self.shifts[name].append(shift)
                return True
        elif not is_last:
            self._doubt("slower" if is_time else "failed", name, f"{shift.words} at its next run")
        elif is_time and is_passing:
            self._notice("warm_up", name, f"{shift.words} at first, which did not last")
        elif is_time and _length(shift) < numbers.SHORTEST_SECONDS:
            self._doubt("warm_up", name, f"{shift.words}; this may be warm-up")
        elif is_in_own_step and (is_time or not is_withdrawn):
            self._doubt("between_marks", name, f"{shift.words} while this deploy went out")
        else:
            self.shifts[name].append(shift)
            self.together_with.update(blamed)
            return True
        return False

    def _notice(self, kind: NoticeKind, name: str, text: str) -> None:
        if not any((each.kind, each.job_class) == (kind, name) for each in self.notices):
            self.notices.append(Notice(kind=kind, job_class=name, text=text))

    def _doubt(self, kind: NoticeKind, name: str, text: str) -> None:
        self._notice(kind, name, text)
        self.unsure.add(name)
        self.doubts.add(_DOUBTS.get(kind, _LATER))

    def _note_load(self, name: str, shift: Shift) -> None:
        track, span = shift.track, shift.span
        later_half = slice((span.start + span.stop) // 2, span.stop)
        if shift.is_rise and track.signal.notice:
            self._notice(track.signal.notice, name, shift.words)
        elif track.signal is TRAFFIC and track.amounts[later_half].any():
            self._notice("fewer_runs", name, shift.words)
        elif track.signal is TRAFFIC and _length(shift) >= numbers.SHORTEST_SECONDS / 2:
            self._stopped[name] = shift

    def _note_warm_up(self, near: Sums) -> None:
        """Warm-up is shared by most classes, so it is sought with their swings left in."""
        first, last = self._own + 1 - self._offset, len(near.edges) - 1
        starts, stops = np.minimum([[first, first + 5], [first + 2, last]], last)
        size = TIME.scale.deploy._replace(factor=numbers.SLOW_FACTOR)
        scores = changes.scan(Track.read(TIME, near), starts, stops, size, starts[:1] - 1)
        for row in np.flatnonzero((scores[:, 0] >= self._needed) & (scores[:, 1] <= 0)).tolist():
            if self.spans.step_seconds == 60 and not self.shifts.get(near.names[row]):
                self._notice("warm_up", near.names[row], "slower in its first minutes only")

    def _judge_stopped(self, has_late_runs: bool) -> None:
        """A class that is removed or renamed stops too, so one or two are only pointed out."""
        if renamed := renames(self._stopped, self._new):
            self._notice("renamed", next(iter(renamed.values())), describe_renames(renamed))
        is_outage = len(self._stopped) - len(self._new) >= numbers.HABIT_COUNT
        for name in self._stopped.keys() - renamed.keys():
            if is_outage and has_late_runs:
                self.shifts[name].append(self._stopped[name])
            else:
                self._notice("stopped", name, self._stopped[name].words)
        if self._stopped and not has_late_runs:
            self.doubts.add("Every class stopped at this deploy, or its workers record nothing.")


def _has_enough(shift: Shift) -> bool:
    """One or two slow minutes prove nothing, however many runs they hold."""
    old, new = (changes.minutes_with_runs(shift.track, s) for s in (shift.baseline, shift.span))
    return old >= numbers.HABIT_COUNT and new >= min(numbers.HABIT_COUNT, _length(shift) / 60)


def _length(shift: Shift) -> float:
    end = min(shift.track.edges[shift.span.stop], shift.ended_at or np.inf)
    return float(end - shift.track.edges[shift.span.start])


def _is_restored(shift: Shift) -> bool:
    """Undoing a suspicious gain, as when a release skipped its work, is no regression."""
    return shift.factor >= numbers.LARGE_FACTOR and changes.undoes(shift)
