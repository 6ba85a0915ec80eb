"""What is happening now: queues, running jobs and workers."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from flask import request

from histostore import QueryError
from histostore.query.now import Worker
from webui.view import Site, optional_name, render

_ROWS_AT_FIRST = 50
_ORDERS: dict[str, Callable[[Worker], Any]] = {
    "name": lambda worker: worker.name,
    "runs": lambda worker: worker.executions or 0,
    "failed": lambda worker: (worker.failures or 0) + (worker.retries or 0),
    "mean": lambda worker: worker.mean_seconds or 0,
}


def now_page(site: Site) -> str:
    queue, report = optional_name("queue"), site.metrics.now()
    # A worker that is back under its name is listed once. The fleet page tells of its end.
    back_at = {each.name: each.started_at for each in report.workers if each.state == "alive"}
    workers = [
        each for each in report.workers if back_at.get(each.name, each.seen_at) <= each.seen_at
    ]
    order, problems = request.args.get("workers", "").strip(), site.problems()
    odd = {p.subject: p for p in (problems.problems if problems else ()) if p.kind == "worker"}
    workers = [each for each in workers if queue is None or queue in each.queues]
    if order.removeprefix("-") in _ORDERS:
        workers.sort(key=_ORDERS[order.removeprefix("-")], reverse=order.startswith("-"))
    elif order:
        raise QueryError(f"workers must be one of {', '.join(_ORDERS)}, or that after a -")
    else:
        workers.sort(key=lambda each: each.name not in odd)
    notices = problems.notices if problems else ()
    doubled = {each.subject for each in notices if each.kind == "duplicate"}
    ids = Counter((r.job_class, r.job_id) for r in report.running if r.job_class in doubled)
    return render(
        site,
        "now",
        warnings=report.warnings,
        report=report,
        queue=queue,
        queue_names=sorted({*(each.queue for each in report.queues), *filter(None, [queue])}),
        queues=[each for each in report.queues if queue in (None, each.queue)],
        running=[each for each in report.running if queue in (None, each.queue)],
        workers=workers,
        order=order,
        odd=odd,
        duplicates={each for each, count in ids.items() if count > 1 and each[1] is not None},
        limit=None if request.args.get("rows") == "all" else _ROWS_AT_FIRST,
    )
