"""What is happening now: queues, running jobs and workers."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from histostore import QueryError
from histostore.query.now import Worker
from webui.context import metrics
from webui.links import optional_name, parameter
from webui.rendering import problems_now, render

_ORDERS: dict[str, Callable[[Worker], Any]] = {
    "name": lambda worker: worker.name,
    "runs": lambda worker: worker.executions or 0,
    "failed": lambda worker: (worker.failures or 0) + (worker.retries or 0),
    "mean": lambda worker: worker.mean_seconds or 0,
}


def now_page() -> str:
    queue, order = optional_name("queue"), parameter("workers") or ""
    if order and order.removeprefix("-") not in _ORDERS:
        raise QueryError(f"workers must be one of {', '.join(_ORDERS)}, or that after a -")
    report, problems = metrics.now(), problems_now()
    findings = problems.problems + problems.notices if problems else ()
    odd = {each.subject: each for each in findings if each.kind == "worker"}
    doubled = {each.subject for each in findings if each.kind == "duplicate"}
    ids = Counter((r.job_class, r.job_id) for r in report.running if r.job_class in doubled)
    # A worker that is back under its name is listed once. The fleet page tells of its end.
    back_at = {each.name: each.started_at for each in report.workers if each.state == "alive"}
    workers = [
        each
        for each in report.workers
        if back_at.get(each.name, each.seen_at) <= each.seen_at and queue in (None, *each.queues)
    ]
    key = _ORDERS.get(order.removeprefix("-"), lambda each: each.name not in odd)
    return render(
        "now",
        report=report,
        queue_names=sorted({*(each.queue for each in report.queues), *filter(None, [queue])}),
        queues=[each for each in report.queues if queue in (None, each.queue)],
        running=[each for each in report.running if queue in (None, each.queue)],
        workers=sorted(workers, key=key, reverse=order.startswith("-")),
        order=order,
        odd=odd,
        duplicates={each for each, count in ids.items() if count > 1 and each[1] is not None},
    )
