"""`missed`, `failing` for a run that was due, and `duplicate` for a schedule that fires twice."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from histostore.alerts import Kind
from histostore.detect.problems.results import Problem, problem
from histostore.detect.schedules.results import Schedule
from histostore.query.formats import counted, listed, span
from histostore.storage.read.snapshot import Snapshot


def schedule_problems(snapshot: Snapshot, schedules: Sequence[Schedule]) -> list[Problem]:
    def is_wanted(kind: Kind, subject: str) -> bool:
        return snapshot.settings.alerts.limit(kind, subject).value < math.inf

    troubled = [(each._trouble, each) for each in schedules if each._trouble]
    if not troubled:
        return []
    running = snapshot.schedules.running_schedulers(snapshot.now)
    found: dict[tuple[Kind, str], Problem] = {}
    by_scheduler = defaultdict(list)
    for (since, text), each in sorted(troubled, key=lambda pair: pair[0]):
        if each.state == "failed":
            text += "" if each.name == each.job_class else f" (schedule {each.name})"
            failing = problem("failing", each.job_class, since, text)
            found.setdefault(("failing", each.job_class), failing)
        elif is_wanted("missed", each.name):
            queues = (each.queue,) if each.queue else ()
            missed = problem("missed", each.name, since, text, queues=queues)
            if each._scheduler is None or each._scheduler in running:
                found["missed", each.name] = missed
            else:
                by_scheduler[each._scheduler.partition(":")[0]].append(missed)
    for scheduler, own in by_scheduler.items():
        since, names = own[0].since.timestamp(), [each.subject for each in own]
        # Workers know beat's schedules, but only its own word tells its jobs from those by hand.
        text = "not running or not instrumented" if scheduler == "celery-beat" else "not running"
        text += f", so {counted(len(names), 'schedule')} missed runs in the last "
        text += f"{span(snapshot.now - since)}: {listed(names)}"
        served = tuple(sorted({queue for each in own for queue in each.queues}))
        whole = problem("missed", scheduler, since, text, queues=served, _explains=tuple(own))
        found["missed", scheduler] = whole
    return [each for key, each in found.items() if is_wanted(*key)]


def duplicate_schedules(schedules: Sequence[Schedule]) -> Iterator[Problem]:
    for each in schedules:
        if len(each._doubled) > 1:
            text = "fires more than once for each due time; are two schedulers running?"
            text += "" if each.name == each.job_class else f" (schedule {each.name})"
            yield problem("duplicate", each.job_class, each._doubled[-1], text)
