"""Why a problem is no longer found. That it is gone does not show that the thing works again."""

from collections.abc import Collection, Mapping, Sequence

from histostore.detect.problems.classes import Rises
from histostore.detect.problems.live import Live
from histostore.detect.problems.results import MANY
from histostore.detect.schedules.results import Schedule
from histostore.detect.signals import EXPECTED
from histostore.detect.sums import Source
from histostore.query.incidents import Ending
from histostore.query.window import HOUR_SECONDS
from histostore.storage.read.attachments import LastRuns

# The run that ends a problem may be stored this long after a check has last seen the problem.
_DELIVERY_SECONDS = 90
_SAME_START_SECONDS = 5
_NO_RUN = ("pending", "unknown", "missed", "skipped")


class Endings:
    def __init__(
        self,
        source: Source,
        live: Live,
        schedules: Sequence[Schedule],
        is_like_peers: Mapping[str, bool],
        rises: Rises,
    ) -> None:
        self._source, self._live = source, live
        self._is_like_peers, self._rises = is_like_peers, rises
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
            return self._of_schedule(subject, since)
        recent = max(seen_at - _DELIVERY_SECONDS, since)
        known = [self._queues[name] for name in queues if name in self._queues]
        is_served = any(each.workers for each in known)
        has_run = any(live.ran_at[name] > recent for name in queues)
        measured = [q for q in known if q.measured_at and q.measured_at.timestamp() > seen_at - 1]
        is_emptied = any(not each.depth for each in measured)
        if kind == "broker":
            return "recovered" if measured else None  # a run can end without the broker
        if kind == "no_workers":
            return "recovered" if is_served or has_run else "removed" if is_emptied else None
        if kind == "backlog":
            is_seen = is_served and has_run and any(map(live.is_fresh, measured))
            return "recovered" if is_emptied or is_seen else None
        if kind == "worker":
            own = [w for w in live.report.workers if w.name == subject and w.state == "alive"]
            is_working = any(w.last_run_at and w.last_run_at.timestamp() > recent for w in own)
            if own and not (is_working and self._is_like_peers.get(subject, True)):
                return None
            return "recovered" if own and subject in self._is_like_peers else "removed"
        if kind == "crashing":
            is_back = is_served or (not queues and live.workers)
            return "recovered" if is_back else "removed" if is_emptied else None
        excused = (self._rises.get(subject, {}).get(each.name) for each in EXPECTED)
        if kind == "failing" and any(rise and rise.since > since for rise in excused):
            return "removed"  # its errors go on, and are now expected
        if kind == "slow" and store.now - since > store.settings.history_retention - HOUR_SECONDS:
            return "removed"  # the runs that it was slower than have expired
        if kind == "stuck":
            starts = (run.started_at for run in live.report.running if run.job_class == subject)
            if any(at.timestamp() < since + _SAME_START_SECONDS for at in starts):
                return None  # it is only allowed more time
            # What succeeded just before its worker was killed is not the run that hung.
            for worker in store.live.workers(seen_at, store.now):
                if subject in worker.busy_classes:
                    recent = max(recent, worker.seen_at + _DELIVERY_SECONDS)
        last = self._source.last
        runs = last.values() if subject == MANY else [last.get(subject, LastRuns())]
        has_succeeded = any((each.success_at or 0) > recent for each in runs)
        is_seen_free = kind == "stuck" and any(q.workers and q.busy is not None for q in known)
        return "recovered" if has_succeeded or is_seen_free else None

    def _of_schedule(self, subject: str, since: float) -> Ending | None:
        """A scheduler's problem is judged by those of its schedules, which it explained."""
        if (schedule := self._schedules.get(subject)) is None or schedule.state == "new":
            return "removed"
        if schedule.state in ("ok", "running"):
            # One that was edited is well by its older runs.
            ran = (due.due_at for due in schedule.recent if due.outcome not in _NO_RUN)
            return "recovered" if any(at.timestamp() >= since for at in ran) else "removed"
        return "replaced" if schedule.state == "failed" else None
