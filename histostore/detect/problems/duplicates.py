"""The notice `duplicate`: a job that runs twice at once, or a schedule that fires twice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from histostore.detect.problems.results import Problem, problem
from histostore.detect.schedules.results import Schedule
from histostore.storage.schema.live import WorkerStatus

# A status takes a moment to reach Redis, which dates it.
_OVERLAP_SECONDS = 1.0


def duplicate_runs(statuses: Iterable[WorkerStatus]) -> Iterator[Problem]:
    """A retry may begin while its last attempt is still listed, so both must be seen to overlap."""
    by_id = defaultdict(list)
    for status in statuses:
        for job_class, queue, job_id, _, age_seconds, *_ in status.running:
            if job_id is not None:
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


def duplicate_schedules(schedules: Iterable[Schedule]) -> Iterator[Problem]:
    for each in schedules:
        if len(each._doubled) > 1:
            text = "fires more than once for each due time; are two schedulers running?"
            text += "" if each.name == each.job_class else f" (schedule {each.name})"
            yield problem("duplicate", each.job_class, each._doubled[-1], text)
