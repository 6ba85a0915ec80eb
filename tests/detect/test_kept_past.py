"""What a reader of many classes keeps from one check to the next."""

from dataclasses import replace
from unittest import mock

import numpy as np

import histostore
from benchmarks.simulation.week import DAY, Fault
from histostore.alerting.checker import Checker
from histostore.detect.problems import classes
from histostore.detect.sums import Source
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.tables import HOURS
from tests.detect.scenes import BUSY, NIGHTLY, kinds

CLASSES = [replace(BUSY, name=f"job{number}", runs=6) for number in range(24)]
AT = 4 * DAY + 125


def test_the_sums_are_those_of_the_rows_whatever_was_read_before(play):
    with play(CLASSES, AT + 20) as problems_at:
        for minute in (AT, AT + 1, AT + 20):
            problems_at(minute)
            source = Source(problems_at.player.store.snapshot())
            for hours_ago, count in ((0, 3), (30, 24), (5, 24), (71, 10), (0.5, 24)):
                at, names = source.store.now - 3600 * hours_ago, [*source.last_run_at][-count:]
                plan = source.plan(at - 3600, at + 1800, until=at + 86_400)
                kept, read = source.read_whole(plan, names), source.read(plan, names)
                assert read.runs.any()
                np.testing.assert_equal(kept.columns, read.columns)


def test_a_repeated_check_reads_no_hours_and_finds_the_same(play):
    with play(CLASSES, AT, Fault("job0", AT - 30, AT, factor=4)) as problems_at:
        assert problems_at(AT) == [("slow", "job0")]
        first, real = problems_at.report, Snapshot.read_parts
        with mock.patch.object(Snapshot, "read_parts", autospec=True, side_effect=real) as reads:
            problems_at(AT)
        assert problems_at.report == first
        assert reads.called and HOURS not in [call.args[2] for call in reads.call_args_list]


def test_a_nightly_job_that_fails_between_two_sweeps_is_found_at_once(play):
    fault = Fault("nightly", 4 * DAY, AT, failure_rate=1)
    with play([*CLASSES, NIGHTLY], AT, fault) as problems_at:
        player = problems_at.player
        ran_at = int(np.flatnonzero(player._counted[-1].any(axis=1))[-1])
        player.play_to(ran_at)
        player.now += 30
        assert not player.metrics.problems().problems
        assert problems_at(ran_at + 1) == [("failing", "nightly")]


def test_a_reader_between_two_sweeps_lists_what_the_checker_has_found(play, monkeypatch):
    with play(CLASSES, AT, Fault("job0", AT - 120, AT, stopped=True)) as problems_at:
        player = problems_at.player
        player.play_to(AT)
        other = histostore.Metrics(namespace=player.store.settings.namespace)
        other._store.now = player.store.now
        with monkeypatch.context() as before_it_was_overdue:
            before_it_was_overdue.setattr(classes, "judge_silence", lambda *_: None)
            assert not other.problems().problems
        assert kinds(Checker(player.metrics, 0).check().problems) == [("stopped", "job0")]
        assert kinds(other.problems().problems) == [("stopped", "job0")]
