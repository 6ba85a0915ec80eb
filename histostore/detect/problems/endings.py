"""Why a problem is no longer found. That it is gone does not show that the thing works again."""

from collections.abc import Collection, Sequence

from histostore.detect.problems.live import Live
from histostore.detect.problems.results import MANY
from histostore.detect.schedules.results import Schedule
from histostore.detect.series import Source
from histostore.query.incidents import Ending
from histostore.query.window import DAY_SECONDS
from histostore.storage.read.single_runs import LastRuns

# The run that ends a problem may be stored this long after a check has last seen the problem.
_DELIVERY_SECONDS = 90


class Endings:
    def __init__(self, source: Source, live: Live, schedules: Sequence[Schedule]) -> None:
        self._source, self._live = source, live
        self._queues = {each.queue: each for each in live.report.queues}
        self._schedules = {each.name: each for each in schedules}

    def of(
        self, kind: str, subject: str, queues: Collection[str], since: float, seen_at: float
    ) -> Ending | None:
        """Judge a problem that was last found at `seen_at`. None means that nothing tells."""
        live, store = self._live, self._source.store
        if live.refusal or kind == "store":
            return None if live.refusal else "recovered"
        if kind == "missed":
            return self._of_schedule(subject)
        recent = max(seen_at - _DELIVERY_SECONDS, since)
        known = [self._queues[name] for name in queues if name in self._queues]
        is_served = any(each.workers for each in known)
        has_run = any(live.ran_at[name] > recent for name in queues)
        measured = [
            each
            for each in known
            if each.measured_at and each.measured_at.timestamp() > seen_at - 1
        ]
        if kind == "broker":
            return "recovered" if measured or has_run else None
        if kind == "no_workers":
            is_emptied = any(not each.depth for each in measured)
            return "recovered" if is_served or has_run else "removed" if is_emptied else None
        if kind == "backlog":
            is_emptied = any(not each.depth for each in measured)
            return "recovered" if is_emptied or (measured and is_served and has_run) else None
        if kind == "worker":
            own = [w for w in live.report.workers if w.name == subject and w.state == "alive"]
            is_working = any(w.last_run_at and w.last_run_at.timestamp() > recent for w in own)
            return "recovered" if is_working else None if own else "removed"
        if kind == "crashing":
            return "recovered" if is_served or (not queues and live.workers) else None
        if (
            kind == "slow"
            and store.now - since > store.settings.history_retention - DAY_SECONDS / 24
        ):
            return "removed"  # the runs that it was slower than have expired
        names = self._source.last if subject == MANY else [subject]
        has_succeeded = any(
            (self._source.last.get(name, LastRuns()).success_at or 0) > recent for name in names
        )
        is_seen_free = kind == "stuck" and any(
            each.workers and each.busy is not None for each in known
        )
        return "recovered" if has_succeeded or is_seen_free else None

    def _of_schedule(self, subject: str) -> Ending | None:
        """A scheduler's problem is judged by those of its schedules, which it explained."""
        if (schedule := self._schedules.get(subject)) is None or schedule.state == "new":
            return "removed"
        return {"ok": "recovered", "running": "recovered", "failed": "replaced"}.get(schedule.state)  # type: ignore[return-value]
