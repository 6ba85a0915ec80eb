"""Running jobs that are `stuck`, or that run twice at once: the notice `duplicate`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import NormalDist

import numpy as np

from histostore.detect import numbers
from histostore.detect.problems.results import Problem, problem
from histostore.query.formats import counted, span
from histostore.query.incidents import Evidence
from histostore.query.now import Running
from histostore.query.summaries import JOB_CLASS, Groups, group, number_names
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS
from histostore.storage.read.index import Named
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.job_tables import FAST, SLOW
from histostore.storage.schema.live import WorkerStatus
from histostore.storage.schema.tables import HOURS, JOBS

# A status takes a moment to reach Redis, which dates it.
_OVERLAP_SECONDS = 1.0


def stuck(store: Snapshot, running: Sequence[Running]) -> Iterator[Problem]:
    def limit(name: str) -> tuple[float, bool]:
        return store.settings.alerts.limit("stuck", name, numbers.SHORTEST_SECONDS)

    old: dict[str, list[Running]] = defaultdict(list)
    for run in running:
        if run.age_seconds > limit(run.job_class)[0]:
            old[run.job_class].append(run)
    if not old:
        return
    rows = store.read(JOBS, HOURS, 0, store.now, Named(old), (FAST, SLOW))
    names: dict[str, int] = {}
    keys = number_names(rows, JOB_CLASS, names)
    pasts, longest = group(rows, keys), rows.column("longest_us") / 1e6
    for name, runs in old.items():
        stands_alone, usual, p99 = limit(name)[1], float(HOUR_SECONDS), None
        if name in names and pasts.histograms[key := names[name]].any():
            days = (store.now - rows.at[keys == key]).astype(int).clip(0) // DAY_SECONDS
            by_day = np.zeros(days.max() + numbers.HABIT_COUNT)
            np.maximum.at(by_day, days, longest[keys == key])
            usual, p99 = _longest_usual_seconds(pasts, key, np.sort(by_day)[-numbers.HABIT_COUNT])
        if found := [run for run in runs if stands_alone or run.age_seconds > usual]:
            run, more = found[0], len(found) - 1
            text = f"a run on {run.worker} has taken {span(run.age_seconds)}"
            text += f" (p99 is {span(p99)})" if p99 else ""
            text += f", now in {run.location.function}" if run.location else ""
            text += f"; {counted(more, 'other is', 'others are')} stuck too" if more else ""
            queues = tuple(sorted({each.queue for each in found}))
            evidence = Evidence(stack=run.stack, worker=run.worker)
            since = run.started_at.timestamp()
            yield problem("stuck", name, since, text, queues=queues, evidence=evidence)


def _longest_usual_seconds(pasts: Groups, key: int, habit: float) -> tuple[float, float]:
    """Return that, and the p99. `habit` is a time that the class has reached on several days.

    The tail is extended as a log-normal one, from a percentile that a few hangs cannot move.
    """
    p50, p90, p99 = (max(each, 1e-6) for each in pasts.percentile_seconds(50, 90, 99)[:, key])
    high, share = (p99, 0.99) if pasts.histograms[key].sum() >= 1000 else (p90, 0.9)
    tail = p50 * (high / p50) ** (numbers.PROBLEM_SCORE / NormalDist().inv_cdf(share))
    return max(numbers.LARGE_FACTOR * max(high, habit), min(tail, HOUR_SECONDS)), p99


def duplicate_runs(statuses: Sequence[WorkerStatus]) -> Iterator[Problem]:
    """A retry may begin while its last attempt is still listed, so both must be seen to overlap."""
    by_id = defaultdict(list)
    for status in statuses:
        for job_class, queue, job_id, _, age_seconds, *_ in status.running:
            if job_id:
                facts = status.seen_at - age_seconds, status.seen_at, status.name, queue
                by_id[job_class, job_id].append(facts)
    told = set()
    for (job_class, job_id), runs in by_id.items():
        if len(runs) > 1 and job_class not in told:
            (_, seen_at, first, queue), (since, later_seen_at, second, _) = sorted(runs)[-2:]
            if min(seen_at, later_seen_at) - since >= _OVERLAP_SECONDS:
                told.add(job_class)
                workers = " and ".join(sorted({first, second}))
                text = f"the job {job_id} runs twice at once, on {workers}; does it take longer "
                text += "than the broker waits for an acknowledgement?"
                yield problem("duplicate", job_class, since, text, queues=(queue,))
