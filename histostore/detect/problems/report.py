"""Gather the problems of every kind, and leave out those that another explains."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from weakref import WeakKeyDictionary

from histostore.alerts import KINDS
from histostore.detect import numbers
from histostore.detect.problems.classes import Classes, Rises, Sweep
from histostore.detect.problems.endings import Endings
from histostore.detect.problems.evidence import with_evidence
from histostore.detect.problems.lasting import Rise
from histostore.detect.problems.live import Live
from histostore.detect.problems.results import MANY, Checked, Mute, Problem, ProblemsReport
from histostore.detect.problems.running import duplicate_runs, stuck
from histostore.detect.problems.schedules import duplicate_schedules, schedule_problems
from histostore.detect.problems.workers import Workers
from histostore.detect.renames import describe_renames, renames
from histostore.detect.schedules.states import current_states
from histostore.detect.sums import Source
from histostore.errors import StoreError
from histostore.query import formats
from histostore.query.results import instant
from histostore.query.window import HOUR_SECONDS
from histostore.storage.connection import Connection
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.replies import load_json

_RECENT_DATA_SECONDS = 15 * 60
# While a checker runs, its rises outrank a reader's own.
_SHARED_SECONDS = 900
# The kinds that, on the same queue, explain a kind.
_CAUSES = {
    "backlog": ("broker", "no_workers"),
    "missed": ("broker", "no_workers", "backlog"),
    "stopped": ("broker", "no_workers", "backlog"),
}
# What each reader's last check left. It is replaced and never changed, so threads need no lock.
_earlier: WeakKeyDictionary[Connection, tuple[Sweep, Rises]] = WeakKeyDictionary()


def read_problems(store: Snapshot) -> ProblemsReport:
    source = Source(store)
    schedules, live = current_states(store), Live(source)
    classes = _judge_classes(source, scheduled={each.job_class for each in schedules})
    of_schedules = schedule_problems(store, schedules)
    told = {each.key for each in of_schedules}
    statuses = [*store.live.workers(store.now, loads=load_json)]
    waiting = {each.queue for each in live.report.queues if each.depth}
    workers = Workers(statuses, waiting, source.last_by_series, store.settings.alerts, store.now)
    found = [
        *live.store(),
        *live.broker(),
        *live.no_workers(),
        *live.crashing(),
        *stuck(store, live.report.running),
        *workers.problems,
        *live.backlog(),
        *of_schedules,
        *(each for each in classes.problems if each.key not in told),
    ]
    mutes, unmeasured = store.checks.mutes(store.now), live.unmeasured()
    listed, notices = _unexplained(found, classes.notices, source, live, workers)
    notices += duplicate_runs(statuses)
    notices += duplicate_schedules(schedules)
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
    is_measuring = any(map(live.is_fresh, live.report.queues))
    is_blind = bool(unmeasured) and not live.workers and not is_measuring
    is_recent = (
        live.workers > 0
        or store.now - last_run_at < _RECENT_DATA_SECONDS
        or bool(classes.sweep.on_schedule)
        or any(each.state == "ok" and each.next_due_at for each in schedules)
        or is_measuring
    )
    names = {*source.last_run_at, *(run.job_class for run in live.report.running)}
    warnings = [*source.warnings]
    warnings += store.settings.alerts.unmatched(("stuck", "failing", "stopped", "slow"), names)
    scheduled = [each.name for each in schedules]
    warnings += store.settings.alerts.unmatched(["missed"], scheduled)
    if live.report.store_outage:
        warnings.append("Redis has not been taking writes, so silence tells nothing.")
    if unmeasured:
        named = formats.listed(unmeasured)
        warnings.append(f"No worker serves these queues, and nobody measures them: {named}.")
    listed.sort(key=lambda each: (KINDS.index(each.kind), each.since, each.subject))
    notices.sort(key=lambda each: (each.since, each.subject), reverse=True)
    harmless = (each for each in notices if each.kind == "slow")
    endings = Endings(source, live, schedules, workers.is_like_peers, classes.rises)
    return ProblemsReport(
        at=instant(store.now),
        problems=with_evidence(listed, source, classes.sweep, mutes),
        notices=with_evidence(notices, source, classes.sweep, ()),
        checked=Checked(classes=len(source.last_run_at), queues=len(queues), workers=live.workers),
        has_recent_data=is_recent and not (is_blind or live.refusal or live.report.store_outage),
        last_run_at=instant(int(last_run_at)) if last_run_at else None,
        warnings=tuple(dict.fromkeys(warnings)),
        mutes=tuple(
            Mute(pattern=each.pattern, until=instant(int(each.until)), reason=each.reason)
            for each in mutes
        ),
        _unsure=frozenset(each.key for each in (*classes.unsure, *harmless)),
        _ending=None if live.report.store_outage else endings.of,
        _blind_because="No worker runs; queues are not measured." if is_blind else None,
    )


def _judge_classes(source: Source, scheduled: Collection[str]) -> Classes:
    """Judge them with what earlier checks left, and leave the same for the next."""
    store = source.store
    sweep, rises = _earlier.get(store.connection, (Sweep(), {}))
    shared = store.checks.load("rises")
    if shared.get("at", 0) > store.now - _SHARED_SECONDS or not rises:
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            rises = {
                name: {signal: Rise(*map(float, each)) for signal, each in saved.items()}
                for name, saved in shared["rises"].items()
            }
    classes = Classes(source, sweep, rises, scheduled)
    _earlier[store.connection] = classes.sweep, classes.rises
    if store.saves_judgements and (classes.rises or rises):
        with contextlib.suppress(StoreError):
            store.checks.save("rises", {"at": store.now, "rises": classes.rises})
    return classes


def _unexplained(
    found: list[Problem], notices: list[Problem], source: Source, live: Live, workers: Workers
) -> tuple[list[Problem], list[Problem]]:
    """`found` has causes before their effects. Each cause gets the problems that it explains."""
    queues_of = source.queues_of
    running = {
        run.job_class
        for run in live.report.running
        if not source.store.settings.alerts.limit("stopped", run.job_class).stands_alone
    }
    stuck_classes = {each.subject for each in found if each.kind == "stuck"}
    filled = {
        each.queue: max(each.busy_classes, key=lambda name: name in stuck_classes)
        for each in live.report.queues
        if each.slots
        and sum(n for name, n in each.busy_classes.items() if name in stuck_classes) >= each.slots
    }
    # By key, and for the kinds that block a queue, by kind and queue: the listed problem's key.
    causes: dict[str, str] = {}

    def cause_of(each: Problem) -> str | None:
        queues = queues_of[each.subject] if each.kind == "stopped" else each.queues
        kinds = _CAUSES.get(each.kind, ())
        if is_scheduler := each.kind == "missed" and each._explains:
            # It may go down with all its workers, but not with some, or because they are busy.
            kinds = (
                _CAUSES["backlog"] if not live.workers or all(map(cause_of, each._explains)) else ()
            )
        keys = [f"{kind}:{queue}" for kind in kinds for queue in queues]
        if kinds and not is_scheduler:
            keys += [f"stuck:{filled[queue]}" for queue in queues if queue in filled]
        if each.kind == "stopped":
            keys.append(f"stuck:{each.subject}")
        elif each.kind == "failing":
            keys.append(workers.explaining(each.subject, queues_of[each.subject]) or "")
        if each.kind in ("stopped", "crashing") and not live.workers:
            keys.append("no_workers")
        keys += ["store"] * (each.kind in ("no_workers", "stopped", "missed"))
        return next((causes[key] for key in keys if key in causes), None)

    def is_dropped(each: Problem) -> bool:
        is_silence = each.kind in ("no_workers", "stopped")
        is_running = each.kind == "stopped" and each.subject in running
        return is_running or (is_silence and live.report.store_outage)

    listed = []
    effects: dict[str, list[Problem]] = defaultdict(list)
    for each in found:
        if cause := cause_of(each):
            effects[cause] += each, *each._explains
        elif is_dropped(each):
            continue
        else:
            listed.append(each)
        blocked = each.queues if each.kind in _CAUSES["stopped"] else ()
        for key in (each.kind, each.key, *(f"{each.kind}:{queue}" for queue in blocked)):
            causes.setdefault(key, cause or each.key)
    return (
        [_with_effects(each, effects[each.key]) for each in listed],
        [each for each in notices if not (cause_of(each) or is_dropped(each))],
    )


def _with_effects(cause: Problem, effects: list[Problem]) -> Problem:
    if not effects:
        return cause
    text, kinds = cause.text, Counter(each.kind for each in effects)
    if cause.kind == "stuck" and kinds["backlog"]:
        text += "; every slot is held, and jobs wait behind them"
    if kinds["missed"]:
        text += "; scheduled runs are missed"
    return replace(cause, text=text, _explains=(*cause._explains, *effects))


def _renamed(found: list[Problem], classes: Classes, source: Source) -> dict[str, str]:
    stopped = {each.subject: each.since.timestamp() for each in found if each.kind == "stopped"}
    first_run_at = classes.sweep.first_run_at
    oldest = min(stopped.values(), default=source.store.now) - 2 * HOUR_SECONDS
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
    if len(stopped) < max(numbers.FEWEST_CLASSES, running):
        return found
    since = sorted(each.since for each in stopped)[len(stopped) // 2]
    names = ", ".join(sorted(each.subject for each in stopped)[:3])
    silence = formats.span(now - since.timestamp())
    text = f"{len(stopped):,} classes have not run for about {silence}, among them {names}"
    whole = Problem(kind="stopped", subject=MANY, since=since, text=text, _explains=tuple(stopped))
    return [*(each for each in found if each.kind != "stopped"), whole]
