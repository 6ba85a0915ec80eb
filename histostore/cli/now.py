"""``histostore now``: queues, running jobs and workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from histostore.cli import options
from histostore.cli.terminal import (
    NEW_LINE,
    Cell,
    Form,
    format_destination,
    print_table,
    say,
)
from histostore.query import formats

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.query.now import NowReport, QueueNow, Running, Worker

_LISTED = 20
_QUEUE_HEADINGS = "Queue, >Waiting, >Oldest, >Drains, >Busy, >Workers, >Scheduled, Measured"
_RUN_HEADINGS = "Running, >Age, Queue, Id, Worker, Line"
_WORKER_HEADINGS = "Worker, State, >Busy, >Runs in 10 min, >Failed, >Mean, Queues, Release"


@click.command()
@click.option("--stack", is_flag=True, help="Show each running job's stack.")
@options.query_options
def now(metrics: Metrics, stack: bool, form: Form) -> None:
    """Show queues, running jobs and workers, as they are now."""
    report = metrics.now()
    if form.print(report):
        return
    if not report.workers:
        say(f"No worker is running in {format_destination(metrics.settings)}.")
    tables = {
        _QUEUE_HEADINGS: [_queue_row(each, report) for each in report.queues],
        _RUN_HEADINGS: [_run_row(each, stack) for each in report.running],
        _WORKER_HEADINGS: [_worker_row(each, report) for each in report.workers],
    }
    for headings, rows in tables.items():
        if rows:
            print_table(headings, rows, _LISTED)
            say()


def _known(value: Any, format_value: Callable[[Any], str]) -> str | None:
    return None if value is None else format_value(value)


def _busy(busy: int | None, slots: int | None) -> str:
    if busy is None:
        return "not known"
    return f"{busy:,} of {slots:,}" if slots else f"{busy:,}"


def _queue_row(queue: QueueNow, report: NowReport) -> list[Cell]:
    age_seconds = (report.at - queue.measured_at).total_seconds() if queue.measured_at else None
    is_fresh = age_seconds is not None and not queue.is_stale
    return [
        queue.queue,
        _known(queue.depth, formats.count),
        _known(queue.oldest_age_seconds, formats.duration),
        _known(queue.drain_seconds, formats.duration),
        _busy(queue.busy, queue.slots),
        formats.count(queue.workers),
        _known(queue.scheduled, formats.count),
        "now" if is_fresh else _known(age_seconds, lambda age: f"{formats.duration(age)} ago"),
    ]


def _run_row(run: Running, with_stack: bool) -> list[Cell]:
    frames = (run.stack or ()) if with_stack else filter(None, [run.location])
    lines = [part for frame in frames for part in (NEW_LINE, formats.location(frame))]
    name = run.job_class + (f" for {run.tenant}" if run.tenant else "")
    age = formats.duration(run.age_seconds)
    return [name, age, run.queue, run.job_id, run.worker, lines[1:] or None]


def _worker_row(worker: Worker, report: NowReport) -> list[Cell]:
    state = "alive"
    if worker.state != "alive":
        state = f"silent for {formats.duration((report.at - worker.seen_at).total_seconds())}"
        if classes := sorted({run.job_class for run in worker.last_running}):
            state += f", last seen in {', '.join(classes)}"
    failed = None if worker.failures is None else worker.failures + (worker.retries or 0)
    return [
        worker.name,
        state,
        _busy(worker.busy, worker.slots) if worker.state == "alive" else None,
        *(_known(each, formats.count) for each in (worker.executions, failed)),
        _known(worker.mean_seconds, formats.duration),
        ", ".join(worker.queues),
        worker.release,
    ]
