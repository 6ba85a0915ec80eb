"""``histostore now``: queues, running jobs and workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from histostore.cli import options
from histostore.cli.tables import print_table
from histostore.cli.terminal import console, format_destination, print_data
from histostore.names import printable
from histostore.query import formats

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.query.now import NowReport, QueueNow, Running, Worker


@click.command()
@click.option("--stack", is_flag=True, help="Show each running job's stack.")
@options.format_options
@options.table_option
@options.metrics_options
def now(metrics: Metrics, stack: bool, form: str | None, table: str | None) -> None:
    """Show queues, running jobs and workers, as they are now."""
    report = metrics.now()
    if print_data(report, form, table):
        return
    if not report.workers:
        console().print(f"No worker is running in {format_destination(metrics.settings)}.")
    queue_headings = "Queue >Waiting >Oldest >Drains >Busy >Workers >Scheduled Measured"
    print_table(queue_headings, [_queue_row(each, report) for each in report.queues])
    run_rows = [_run_row(each, stack) for each in report.running]
    print_table("Running >Age Queue Id Worker Line", run_rows)
    worker_rows = [_worker_row(each, report) for each in report.workers]
    print_table("Worker State >Busy >Runs_in_10_min >Failed >Mean Queues Release", worker_rows)


def _known(value: Any, format_value: Callable[[Any], str]) -> str:
    return "-" if value is None else format_value(value)


def _busy(busy: int | None, slots: int | None) -> str:
    if busy is None:
        return "not known"
    return f"{busy:,} of {slots:,}" if slots else f"{busy:,}"


def _queue_row(queue: QueueNow, report: NowReport) -> list[str]:
    age_seconds = (report.at - queue.measured_at).total_seconds() if queue.measured_at else None
    is_fresh = age_seconds is not None and not queue.is_stale
    return [
        printable(queue.queue),
        _known(queue.depth, formats.count),
        _known(queue.oldest_age_seconds, formats.duration),
        _known(queue.drain_seconds, formats.duration),
        _busy(queue.busy, queue.slots),
        formats.count(queue.workers),
        _known(queue.scheduled, formats.count),
        "now" if is_fresh else _known(age_seconds, lambda age: f"{formats.duration(age)} ago"),
    ]


def _run_row(run: Running, with_stack: bool) -> list[str]:
    frames = (run.stack or ()) if with_stack else filter(None, [run.location])
    return [
        printable(run.job_class + (f" for {run.tenant}" if run.tenant else "")),
        formats.duration(run.age_seconds),
        *map(printable, (run.queue, run.job_id or "-", run.worker)),
        "\n".join(printable(formats.location(frame)) for frame in frames) or "-",
    ]


def _worker_row(worker: Worker, report: NowReport) -> list[str]:
    state, busy = "alive", _busy(worker.busy, worker.slots)
    if worker.state != "alive":
        state, busy = (
            f"silent for {formats.duration((report.at - worker.seen_at).total_seconds())}",
            "-",
        )
        if classes := sorted({run.job_class for run in worker.last_running}):
            state += f", last seen in {', '.join(classes)}"
    failed = None if worker.failures is None else worker.failures + (worker.retries or 0)
    work = [_known(each, formats.count) for each in (worker.executions, failed)]
    work.append(_known(worker.mean_seconds, formats.duration))
    cells = worker.name, state, busy, *work, ", ".join(worker.queues), worker.release or "-"
    return [printable(cell) for cell in cells]
