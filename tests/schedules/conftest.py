import time
from collections import defaultdict

import pytest

import histostore
from histostore import settings
from histostore.process.declarer import Declarer
from histostore.recording.schedules import cron_definition, store_cron
from histostore.storage.schema.schedules import ScheduledRun
from histostore.storage.write.schedules import ScheduleWriter
from histostore.storage.write.writer import Writer


class World:
    """A real store, under a clock that the test moves. It begins on a Monday at midnight UTC."""

    def __init__(self):
        self.now = ((time.time() - 380 * 86_400) // 604_800 * 7 + 4) * 86_400
        self.metrics = histostore.Metrics()
        self.metrics._store.now = lambda: self.now
        # The server's uptime says that it has just restarted, which is true only by its own clock.
        live, outage = self.metrics._store.live, self.metrics._store.live.outage
        live.outage = lambda now: outage(0)
        self._writer = Writer(settings.current(), print)
        self._events, self._ids = [], defaultdict(int)

    def declare_cron(self, name, cron, zone="UTC"):
        definition = cron_definition(name, cron, zone, source="run")
        writer = ScheduleWriter(self._writer.connection, settings.current().namespace)
        store_cron([definition], writer, self.now)

    def declarer(self, schedules, *, of_scheduler=True):
        """Return a function that declares, at the present time, what the list then holds."""
        scheduler = "celery-beat:shop"
        declarer = Declarer(
            settings.current(), scheduler, lambda: {scheduler: schedules}, of_scheduler=of_scheduler
        )
        return lambda: declarer.declare(self.now)

    def run(self, name, outcome="success", *, wait=0.5, seconds=2, job_id=None, **more):
        """Record an attempt that is sent now. With no outcome, it only starts."""
        self._ids[name] += 1
        started = ScheduledRun(
            self.now + wait, wait, job_id or f"{name}-{self._ids[name]}", None, None, **more
        )
        runs = [started] + [started._replace(outcome=outcome, seconds=seconds)] * bool(outcome)
        self._events += [run.to_event(name) for run in runs]

    def _deliver(self):
        if self._events:
            self._writer.send(self._writer.seal([], self._events), [], is_urgent=True)
            assert self._writer.catch_up()
            self._events = []

    def schedules(self):
        self._deliver()
        return {each.name: each for each in self.metrics.schedules().schedules}

    def outcomes(self, name):
        return [due.outcome for due in reversed(self.schedules()[name].recent)]

    def problems(self):
        self._deliver()
        return {(each.kind, each.subject): each for each in self.metrics.problems().problems}


@pytest.fixture
def world(configure):
    configure()
    return World()
