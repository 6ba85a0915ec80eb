"""Finds the runs of a scheduled class that a process recorded without knowing the schedule."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from histostore.detect.schedules.timetable import Due, Job
from histostore.query.summaries import successes_in
from histostore.storage.read.index import Named
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.schedules import ScheduledRun
from histostore.storage.schema.tables import JOBS, RUN_TIERS


def add_runs_from_rows(
    snapshot: Snapshot, empty: Mapping[str, Sequence[tuple[Due, float]]]
) -> None:
    """`empty` has, by class, due times with no job and the time by which one had to start.

    A row tells only in which step its runs ended, and how long the longest success took.
    """
    newer_than = snapshot.now
    for tier in RUN_TIERS:
        kept_since = snapshot.kept_since(tier)
        wanted = {
            name: own
            for name, dues in empty.items()
            if (own := [pair for pair in dues if kept_since <= pair[0].at < newer_than])
        }
        newer_than = kept_since
        if not wanted:
            continue
        start = min(dues[0][0].at for dues in wanted.values()) - tier.step_seconds
        for rows in snapshot.read_parts(JOBS, tier, start, snapshot.now, Named(wanted)):
            steps = defaultdict(list)
            columns = successes_in(rows), rows.column("failures"), rows.column("longest_us")
            for series, *step in np.column_stack([rows.series, rows.at, *columns]).tolist():
                steps[rows.names[series][0]].append(step)
            for name, of_class in steps.items():
                for due, latest_start in wanted[name]:
                    due.jobs += [
                        _job(due.at, successes, longest_us / 1e6)
                        for at, successes, failures, longest_us in of_class
                        if (successes or failures)
                        and due.at < at + tier.step_seconds
                        and at - longest_us / 1e6 < latest_start
                    ][-1:]


def _job(at: float, successes: int, seconds: float) -> Job:
    run = ScheduledRun(at, None, None, *(("success", seconds) if successes else ("failure", None)))
    return Job(run, run)
