"""Why a queue's jobs wait."""

from histostore.query.formats import span
from histostore.query.now import NowReport, QueueNow


def has_free_slots(queue: QueueNow) -> bool:
    return queue.busy is not None and queue.busy < (queue.slots or 0)


def cause_of_backlog(queue: QueueNow, report: NowReport) -> tuple[str, str | None]:
    """Return the end of the problem's sentence, and the worker that it names."""
    if queue.rate_limits and has_free_slots(queue):
        limit, jobs = max(queue.rate_limits.items(), key=lambda each: each[1])
        return f"; slots are free, but the rate limit on {limit} holds back {jobs:,}", None
    alive = [each for each in queue.holders if each.state == "alive"]
    if alive and queue.workers > 1 and (age := alive[0].oldest_age_seconds):
        holder = alive[0]
        runs = [run for run in report.running if run.worker == holder.worker]
        # It has started nothing for long, while its peers have room or have only younger jobs.
        is_hung = runs and runs[-1].age_seconds > age / 2
        peers_age = min((each.oldest_age_seconds or 0 for each in alive[1:]), default=0)
        if is_hung and (has_free_slots(queue) or peers_age < age / 2):
            return (
                f"; {holder.worker} has prefetched {holder.jobs:,}, and has been running "
                f"{runs[0].job_class} for {span(runs[0].age_seconds)}",
                holder.worker,
            )
    if not queue.busy_classes:
        return "; its workers are idle" if queue.workers and queue.busy == 0 else "", None
    job_class, busy = max(queue.busy_classes.items(), key=lambda each: each[1])
    slots = max(queue.slots or 0, queue.busy or 0)
    return f"; {busy:,} of {slots:,} slots are held by {job_class}", None
