"""Gather the problems of every kind, and leave out those that another explains."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection
from weakref import WeakKeyDictionary

from histostore.alerts import KINDS
from histostore.detect.problems.classes import Classes, Sweep
from histostore.detect.problems.lasting import Rise
from histostore.detect.problems.live import Live
from histostore.detect.problems.results import MANY, Checked, Problem, ProblemsReport
from histostore.detect.problems.schedules import schedule_problems
from histostore.detect.problems.stuck import stuck
from histostore.detect.renames import describe_renames, renames
from histostore.detect.schedules.states import current_states
from histostore.detect.series import Source
from histostore.errors import StoreError
from histostore.query.formats import span
from histostore.query.results import instant
from histostore.query.window import DAY_SECONDS
from histostore.storage.connection import Connection
from histostore.storage.problem_state import SharedDocument
from histostore.storage.read.snapshot import Snapshot

_RECENT_DATA_SECONDS = 15 * 60
_FEWEST_STOPPED_AS_ONE = 5
# Each reader's last sweep. One is replaced and never changed, so threads need no lock.
_sweeps: WeakKeyDictionary[Connection, Sweep] = WeakKeyDictionary()


def read_problems(store: Snapshot) -> ProblemsReport:
    source = Source(store)
    schedules, live = current_states(store), Live(source)
    classes = _judge_classes(source, scheduled={each.job_class for each in schedules})
    unserved = list(live.no_workers())
    of_schedules, explained = schedule_problems(store, schedules, {p.subject for p in unserved})
    told = {(each.kind, each.subject) for each in of_schedules}
    found = [
        *unserved,
        *of_schedules,
        *live.crashing(),
        *live.backlog(),
        *stuck(store, live.report.running),
        *(each for each in classes.problems if (each.kind, each.subject) not in told),
    ]
    workers = sum(worker.state == "alive" for worker in live.report.workers)
    listed, notices = _unexplained(found, classes.notices, source, live, workers)
    if renamed := _renamed([*listed, *notices], classes, source):
        since = min(each.since for each in (*listed, *notices) if each.subject in renamed)
        listed, notices = (
            [each for each in some if each.kind != "stopped" or each.subject not in renamed]
            for some in (listed, notices)
        )
        subject = MANY if len(renamed) > 1 else next(iter(renamed))
        text = describe_renames(renamed)
        notices.append(Problem(kind="renamed", subject=subject, since=since, text=text))
    listed, notices = (_with_stopped_as_one(each, source) for each in (listed, notices))

    last_run_at = max(source.last_run_at.values(), default=0)
    queues = {queue for _, queue in source.last_by_series}
    queues.update(queue.queue for queue in live.report.queues)
    is_recent = (
        workers > 0
        or store.now - last_run_at < _RECENT_DATA_SECONDS
        or bool(classes.sweep.on_schedule)
        or any(each.state == "ok" and each.next_due_at for each in schedules)
        or any(map(live.is_fresh, live.report.queues))
    )
    names = {*source.last_run_at, *(run.job_class for run in live.report.running)}
    warnings = [*source.warnings]
    warnings += store.settings.alerts.unmatched(("stuck", "failing", "stopped", "slow"), names)
    scheduled = [each.name for each in schedules]
    warnings += store.settings.alerts.unmatched(["missed"], scheduled)
    if live.report.store_outage:
        warnings.append("Redis has not been taking writes, so silence tells nothing.")
    return ProblemsReport(
        at=instant(store.now),
        problems=tuple(sorted(listed, key=lambda p: (KINDS.index(p.kind), p.since, p.subject))),
        notices=tuple(sorted(notices, key=lambda each: (each.since, each.subject), reverse=True)),
        checked=Checked(classes=len(source.last_run_at), queues=len(queues), workers=workers),
        has_recent_data=is_recent and not live.report.store_outage,
        last_run_at=instant(int(last_run_at)) if last_run_at else None,
        warnings=tuple(dict.fromkeys(warnings)),
        _explained=frozenset(
            (each.kind, each.subject) for each in {*found, *explained} - {*listed}
        ),
        _unsure=frozenset((each.kind, each.subject) for each in classes.unsure),
    )


def _judge_classes(source: Source, scheduled: Collection[str]) -> Classes:
    """Judge them with what earlier checks left, and leave the same for the next."""
    connection, rises = source.store.connection, {}
    shared = SharedDocument(connection, source.store.settings.namespace, "rises")
    for name, saved in shared.load().items():
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            rises[name] = {signal: Rise(*map(float, each)) for signal, each in saved.items()}
    classes = Classes(source, _sweeps.get(connection, Sweep()), rises, scheduled)
    _sweeps[connection] = classes.sweep
    if classes.rises or rises:
        with contextlib.suppress(StoreError):
            shared.save(dict(classes.rises))
    return classes


def _unexplained(
    found: list[Problem], notices: list[Problem], source: Source, live: Live, workers: int
) -> tuple[list[Problem], list[Problem]]:
    subjects = defaultdict(set)
    for each in found:
        subjects[each.kind].add(each.subject)
    unserved = subjects["no_workers"]
    blocked = unserved | subjects["backlog"]
    held_up = subjects["stuck"] | {
        name for name, queue in source.last_by_series if queue in blocked
    }
    held_up.update(
        run.job_class
        for run in live.report.running
        if not source.store.settings.alerts.limit("stopped", run.job_class).stands_alone
    )

    def is_explained(each: Problem) -> bool:
        if live.report.store_outage and each.kind in ("no_workers", "stopped"):
            return True
        if each.kind in ("stopped", "crashing") and unserved and not workers:
            return True
        return each.subject in {"stopped": held_up, "backlog": unserved}.get(each.kind, ())

    return [p for p in found if not is_explained(p)], [p for p in notices if not is_explained(p)]


def _renamed(found: list[Problem], classes: Classes, source: Source) -> dict[str, str]:
    stopped = {each.subject: each.since.timestamp() for each in found if each.kind == "stopped"}
    first_run_at = classes.sweep.first_run_at
    oldest = min(stopped.values(), default=source.store.now) - DAY_SECONDS / 12
    pairs = renames(stopped, (name for name, at in first_run_at.items() if at >= oldest))
    return {
        old: new
        for old, new in pairs.items()
        if first_run_at[old] < first_run_at[new] and source.last_run_at[new] > stopped[old]
    }


def _with_stopped_as_one(found: list[Problem], source: Source) -> list[Problem]:
    """When most classes stop, the cause is one: a scheduler, say, or whatever sends the jobs."""
    now, stopped = source.store.now, [each for each in found if each.kind == "stopped"]
    running = sum(now - at < _RECENT_DATA_SECONDS / 2 for at in source.last_run_at.values())
    if len(stopped) < max(_FEWEST_STOPPED_AS_ONE, running):
        return found
    since = sorted(each.since for each in stopped)[len(stopped) // 2]
    names = ", ".join(sorted(each.subject for each in stopped)[:3])
    silence = span(now - since.timestamp())
    text = f"{len(stopped):,} classes have not run for about {silence}, among them {names}"
    others = [each for each in found if each.kind != "stopped"]
    return [*others, Problem(kind="stopped", subject=MANY, since=since, text=text)]
