"""Gather the problems of every kind, and leave out those that another explains."""

from __future__ import annotations

import time

from histostore.alerts import KINDS
from histostore.detect.problems.classes import RECENT_SECONDS, Classes
from histostore.detect.problems.live import Live
from histostore.detect.problems.results import MANY, Checked, Problem, ProblemsReport, span
from histostore.query.results import instant
from histostore.storage.read.store import Store

_RECENT_DATA_SECONDS = 15 * 60
_FEWEST_STOPPED_AS_ONE = 5


def read_problems(store: Store) -> ProblemsReport:
    now = time.time()
    classes, live = Classes(store, now), Live(store)
    rates = {queue: runs / RECENT_SECONDS for queue, runs in classes.recent.runs_by_queue.items()}
    found = [
        *live.no_workers(),
        *live.crashing(),
        *live.backlog(rates),
        *live.stuck(),
        *classes.failing(),
        *classes.stopped(),
        *classes.slow(),
    ]
    workers = sum(worker.state == "alive" for worker in live.report.workers)
    listed = _unexplained(found, classes, live, workers)
    listed = _with_stopped_as_one(listed, classes, now)
    listed.sort(key=lambda each: (KINDS.index(each.kind), each.since, each.subject))

    last_run_at = max(classes.last_run_at.values(), default=0)
    queues = {*classes.recent.runs_by_queue, *classes.past.runs_by_queue}
    queues.update(queue.queue for queue in live.report.queues)
    is_recent = (
        workers > 0
        or now - last_run_at < _RECENT_DATA_SECONDS
        or classes.is_any_on_schedule
        or any(map(live.is_fresh, live.report.queues))
    )
    warnings = [*classes.recent.warnings, *classes.past.warnings]
    names = {*classes.last_run_at, *(run.job_class for run in live.report.running)}
    warnings += store.settings.alerts.unmatched(("stuck", "failing", "stopped", "slow"), names)
    if live.report.store_outage:
        warnings.append("Redis has not been taking writes, so silence tells nothing.")
    return ProblemsReport(
        at=instant(now),
        problems=tuple(listed),
        checked=Checked(classes=len(classes.last_run_at), queues=len(queues), workers=workers),
        has_recent_data=is_recent and not live.report.store_outage,
        last_run_at=instant(int(last_run_at)) if last_run_at else None,
        warnings=tuple(dict.fromkeys(warnings)),
        _explained=frozenset((each.kind, each.subject) for each in {*found} - {*listed}),
    )


def _unexplained(found: list[Problem], classes: Classes, live: Live, workers: int) -> list[Problem]:
    unserved = {each.subject for each in found if each.kind == "no_workers"}
    blocked = unserved | {each.subject for each in found if each.kind == "backlog"}
    stuck = {each.subject for each in found if each.kind == "stuck"}
    running = {run.job_class for run in live.report.running}

    def is_explained(each: Problem) -> bool:
        if live.report.store_outage and each.kind in ("no_workers", "stopped"):
            return True
        if each.kind == "stopped":
            queues = classes.past.queues.get(each.subject, set())
            is_late = each.subject in running and not classes.has_own_limit(each.subject)
            return (
                bool(queues & blocked or (unserved and not workers))
                or each.subject in stuck
                or is_late
            )
        if each.kind == "crashing":
            return bool(unserved) and not workers
        return each.kind == "backlog" and each.subject in unserved

    return [each for each in found if not is_explained(each)]


def _with_stopped_as_one(found: list[Problem], classes: Classes, now: float) -> list[Problem]:
    """When most classes stop, the cause is one: a scheduler, say, or whatever sends the jobs."""
    stopped = [each for each in found if each.kind == "stopped"]
    running = sum(now - at < _RECENT_DATA_SECONDS / 2 for at in classes.last_run_at.values())
    if len(stopped) < max(_FEWEST_STOPPED_AS_ONE, running):
        return found
    since = sorted(each.since for each in stopped)[len(stopped) // 2]
    names = ", ".join(sorted(each.subject for each in stopped)[:3])
    silence = span(now - since.timestamp())
    text = f"{len(stopped):,} classes have not run for about {silence}, among them {names}"
    others = [each for each in found if each.kind != "stopped"]
    return [*others, Problem(kind="stopped", subject=MANY, since=since, text=text)]
