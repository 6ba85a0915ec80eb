"""Hand simulated minutes to the detector with no Redis between, which is many times quicker.

A test holds its series equal to those that are read from Redis.
"""

from types import SimpleNamespace

import numpy as np

from benchmarks.simulation.week import EPOCH, FAILURES, FAST, RETRIES, TOTAL_US
from histostore.buckets import BUCKET_COUNT, FINE_BUCKET_COUNT
from histostore.detect.deploys.judgement import Judgement
from histostore.detect.problems.classes import Classes, Sweep
from histostore.detect.sums import COLUMNS, Source, Sums, edges_of, time_sums
from histostore.settings import Settings
from histostore.storage.read.attachments import LastRuns
from histostore.storage.schema.tables import JOBS


def _columns(rows):
    histograms = np.zeros((len(rows), FINE_BUCKET_COUNT), np.float32)
    width = FAST.stop - FAST.start
    histograms[:, :width] = rows[:, FAST]
    histograms[:, width : width + BUCKET_COUNT - 1] = rows[:, 1:BUCKET_COUNT]
    failed = {"failures": rows[:, FAILURES], "errors": rows[:, FAILURES] + rows[:, RETRIES]}
    sums = time_sums(histograms, rows[:, TOTAL_US] / 1e6) | failed
    return {name: values.astype(np.float32) for name, values in sums.items()}


class Arrays:
    """`start` is a whole hour, in minutes. `counted` may be a generator."""

    def __init__(self, classes, counted, start):
        self._numbers = {each.name: number for number, each in enumerate(classes)}
        self._start_at, self._settings = EPOCH + start * 60, Settings()
        self._tiers = {tier: [] for tier in JOBS.tiers}
        for minutes in counted:
            for tier, found in self._tiers.items():
                starts = np.arange(0, len(minutes), tier.step_seconds // 60)
                found.append(_columns(np.add.reduceat(minutes, starts)))
        for tier, found in self._tiers.items():
            self._tiers[tier] = {
                name: np.array([each[name] for each in found]) for name in found[0]
            }
        minutes = self._tiers[JOBS.tiers[0]]
        counts = np.arange(1, minutes["errors"].shape[1] + 1, dtype=np.int32)
        self._latest = [
            np.maximum.accumulate((minutes[name] > 0) * counts, axis=1)
            for name in ("successes", "failures", "errors")
        ]
        self._sweep, self._rises = Sweep(), {}

    def at(self, minute):
        """Return a source that stands at the last instant before this minute."""
        now = EPOCH + minute * 60 - 0.5
        store = SimpleNamespace(now=now, settings=self._settings)
        store.kept_since = lambda tier: now - tier.retention_seconds(self._settings)
        source = Source(store)
        source.read = source.read_whole = self._read
        step = int(now - self._start_at) // 60
        latest = np.array([each[:, step] for each in self._latest]).T
        instants = np.where(latest > 0, self._start_at + latest * 60.0 - [30, 29, 1], 0).tolist()
        ran = {name: at for name, at in zip(self._numbers, instants, strict=True) if any(at)}
        source.last = {name: LastRuns(at[0] or None, at[1] or None) for name, at in ran.items()}
        source.last_run_at = {name: max(at) for name, at in ran.items()}
        return source

    def _read(self, plan, names, is_fine=True):
        edges, rows = edges_of(plan), [self._numbers[name] for name in names]
        columns = {name: np.zeros((len(rows), len(edges) - 1), np.float32) for name in COLUMNS}
        for tier, start, stop in plan:
            first, last = ((at - self._start_at) // tier.step_seconds for at in (start, stop))
            place = edges.searchsorted(start) + max(-first, 0)
            for name, values in self._tiers[tier].items():
                part = values[rows, max(first, 0) : max(last, 0)]
                columns[name][:, place : place + part.shape[1]] = part
        columns["watched"] = columns["successes"]
        return Sums(names, edges, columns)

    def check(self, minute):
        """Judge the classes as a `check` that keeps running does."""
        classes = Classes(self.at(minute), self._sweep, self._rises, ())
        self._sweep, self._rises = classes.sweep, classes.rises
        return classes

    def regressed(self, marks, minute):
        """Return the classes that the last of these marks, in minutes, has made worse by then."""
        marks = [(EPOCH + at * 60, "") for at in marks]
        shifts = Judgement(self.at(minute), marks, marks[-1]).shifts
        return {
            name: shift
            for name, found in shifts.items()
            for shift in found
            if shift.is_rise or not shift.track.signal.metric
        }
