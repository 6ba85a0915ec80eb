"""Sample data for the two weeks before the demo started."""

import marshal
import math
import random
import sys

import histostore
from histostore.cli.demo import scenario
from histostore.cli.demo.invoices import render_invoice
from histostore.cli.demo.scenario import CHANGES, SUPERVISORS
from histostore.cli.demo.simulation import SimulatedPool
from histostore.journal.errors import note_function
from histostore.process.runtime import runtime
from histostore.query.results import instant, iso
from histostore.recording.schedules import cron_definition, store_cron
from histostore.storage.checks import CheckStore
from histostore.storage.connection import Connection
from histostore.storage.schema.fleet_tables import FLEET
from histostore.storage.schema.lines import FAILED_RUNS
from histostore.storage.schema.schedules import ScheduledRun
from histostore.storage.schema.tables import SparseRow, Table
from histostore.storage.write.batches import Row
from histostore.storage.write.schedules import ScheduleWriter

_MINUTES_BEFORE_READY, _MINUTES_PLAYED, _MINUTES_IN_ALL = 2 * 60, 18 * 60, (14 * 24 + 2) * 60
# Further back, the store keeps only whole hours.
_MINUTES_IN_FINE_STEPS = 74 * 60

# Each row's table, names, seconds from the start of its ten minutes, and marshalled values.
_Recording = list[tuple[Table, tuple[str, ...], int, bytes]]


class _History:
    def __init__(self, started_at: float) -> None:
        self._started_at, self._minute = started_at, int(started_at // 60 * 60)
        self._settings = runtime().settings
        self._connection = Connection(self._settings)
        self._recordings: dict[tuple[float, int], _Recording] = {}

    def fill(self) -> None:
        """Write the newest hours first, and print a line once the first pages have their data."""
        note_function(scenario.PROFILED_CLASS, render_invoice)
        self._record_past_incident()
        self._record_nightly_job("backups.dump_orders", hours_ago=5, is_missed=False)
        self._record_nightly_job("billing.close_day", hours_ago=3, is_missed=True)
        histostore.mute("missed:billing.close_day", "12h", reason="It is being moved to a new host")
        self._play(range(_MINUTES_BEFORE_READY))
        self._mark_deploys(CHANGES[:1])
        print("ready", flush=True)
        # What is played must begin with a step of ten minutes, where what is repeated ends.
        oldest = _MINUTES_PLAYED + self._minute // 60 % 10
        self._play(range(_MINUTES_BEFORE_READY, oldest + 1))
        self._repeat_before(self._minute - 60 * oldest)
        # A verdict is kept once it is read, so these wait for the runs that they are judged by.
        self._mark_deploys(CHANGES[1:])

    def _play(self, minutes_back: range) -> None:
        for first in range(0, len(minutes_back), 60):
            for supervisor in SUPERVISORS:
                pool = SimulatedPool(supervisor, self._started_at, seed=minutes_back[first])
                for minute in reversed(minutes_back[first : first + 60]):
                    pool.play_minute(minute, _traffic(minute))
            histostore.flush(timeout=60)

    def _repeat_before(self, end: int) -> None:
        """Playing every run would take minutes, so like steps share one recording of their rows."""
        dice = random.Random(0)
        for at in range(end - 600, self._minute - _MINUTES_IN_ALL * 60, -600):
            minutes_back = (self._minute - at) // 60
            traffic = round(_traffic(minutes_back) * dice.uniform(0.9, 1.1), 1)
            key = traffic, sum(minutes_back > each.minutes_before_start for each in CHANGES)
            if key not in self._recordings:
                self._recordings[key] = self._record_step(minutes_back, traffic)
            # Rows with one time are merged before they are sent, which spares Redis.
            is_fine = minutes_back < _MINUTES_IN_FINE_STEPS
            for table, names, seconds, values in self._recordings[key]:
                # An hour's last row of usage says that the whole hour was watched.
                is_last = table is FLEET and (at + seconds) % 3600 == 3540
                row_at = at + seconds if is_fine or is_last else at // 3600 * 3600
                runtime().add_item(Row(table, names, row_at, marshal.loads(values)))
            if at % (12 * 3600) == 0:
                histostore.flush(timeout=60)
        histostore.flush(timeout=60)

    def _record_step(self, first_minute_back: int, traffic: float) -> _Recording:
        histostore.flush(timeout=60)
        merged: dict[tuple[Table, tuple[str, ...], int], SparseRow] = {}
        for supervisor in SUPERVISORS:
            pool = SimulatedPool(supervisor, self._started_at, seed=first_minute_back)
            for minute in range(10):
                pool.play_minute(first_minute_back - minute, traffic)
                for row in runtime().journal.take():
                    # What names a single run must not be repeated.
                    if isinstance(row, Row) and (table := row.table) is not FAILED_RUNS:
                        fields = len(table.fields) or math.inf
                        values = {n: value for n, value in row.values.items() if n < fields}
                        key = table, row.names, 60 * minute if table is FLEET else 0
                        if merged.setdefault(key, values) is not values:
                            table.merge(merged[key], values)
        return [(*key, marshal.dumps(values)) for key, values in merged.items()]

    def _mark_deploys(self, changes: tuple[scenario.Change, ...]) -> None:
        for each in changes:
            if each.deploy:
                at = self._minute - 60 * each.minutes_before_start + 30
                histostore.mark_deploy(f"{each.deploy} [sample]", at=at)

    def _record_nightly_job(self, name: str, hours_ago: int, is_missed: bool) -> None:
        """Declare a daily schedule that was last due some hours ago, with two weeks of runs."""
        last_due_at, dice = (self._minute // 3600 - hours_ago) * 3600, random.Random(name)
        cron = f"0 {last_due_at // 3600 % 24} * * *"
        writer = ScheduleWriter(self._connection, self._settings.namespace)
        definition = cron_definition(name, cron, "UTC", source="schedule")
        store_cron([definition], writer, last_due_at - 13.5 * 86_400)
        for days_ago in range(is_missed, 14):
            at, seconds = last_due_at - days_ago * 86_400, dice.uniform(25, 45)
            histostore.record(name, seconds, queue="reports", at=at + seconds)
            run = ScheduledRun(at, 0, f"sample-{days_ago}", "success", seconds)
            runtime().add_item(run.to_event(name))

    def _record_past_incident(self) -> None:
        """Leave what a checker would have, had it watched the sample data."""
        store = CheckStore(self._connection, self._settings.namespace)
        start, end = (self._minute - 60 * minutes for minutes in scenario.PAST_INCIDENT_MINUTES)
        times = {"began_at": iso(instant(start)), "ended_at": iso(instant(end))}
        incidents = [("sample", end, {"id": "sample", **scenario.PAST_INCIDENT, **times})]
        checked = {"checked_at": self._started_at, "next_check_by": self._started_at + 90}
        with store.lock("state") as token:
            if token:
                store.save_check(token, store.load("state") or checked, incidents, None, end)


def _traffic(minutes_back: int) -> float:
    return 1 + 0.45 * math.sin(math.tau * minutes_back / 1440)


if __name__ == "__main__":
    _History(float(sys.argv[1])).fill()
