"""What is happening now: queues, running jobs and workers."""

from flask import request

from webui.view import Site, optional_name, render

_ROWS_AT_FIRST = 50


def now_page(site: Site) -> str:
    queue, report = optional_name("queue"), site.metrics.now()
    # A worker that is back under its name is listed once. The fleet page tells of its end.
    back_at = {each.name: each.started_at for each in report.workers if each.state == "alive"}
    workers = [
        each for each in report.workers if back_at.get(each.name, each.seen_at) <= each.seen_at
    ]
    return render(
        site,
        "now",
        warnings=report.warnings,
        report=report,
        queue=queue,
        queue_names=sorted({*(each.queue for each in report.queues), *filter(None, [queue])}),
        queues=[each for each in report.queues if queue in (None, each.queue)],
        running=[each for each in report.running if queue in (None, each.queue)],
        workers=[each for each in workers if queue is None or queue in each.queues],
        limit=None if request.args.get("rows") == "all" else _ROWS_AT_FIRST,
    )
