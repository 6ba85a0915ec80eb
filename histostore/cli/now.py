"""``histostore now``: queues, running jobs and workers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click
from rich.table import Table

from histostore import Metrics
from histostore.cli import options
from histostore.cli.terminal import console, format_destination, print_data
from histostore.names import printable
from histostore.query import formats
from histostore.query.now import NowReport, QueueNow, Running, Worker

_LISTED = 20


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
    _print_table(queue_headings, [_queue_row(each, report) for each in report.queues])
    run_rows = [_run_row(each, stack) for each in report.running]
    _print_table("Running >Age Queue Id Worker Line", run_rows)
    worker_rows = [_worker_row(each, report) for each in report.workers]
    _print_table("Worker State >Busy Queues Release", worker_rows)


def _print_table(headings: str, rows: Sequence[Iterable[str]]) -> None:
    if not rows:
        return
    table = Table(box=None, pad_edge=False)
    for heading in headings.split():
        is_number = heading.startswith(">")
        table.add_column(
            heading.lstrip(">"), justify="right" if is_number else "left", overflow="fold"
        )
    for row in rows[:_LISTED]:
        table.add_row(*row)
    console().print(table)
    if len(rows) > _LISTED:
        console().print(f"… and {len(rows) - _LISTED:,} more; --json has all.", style="dim")
    console().print()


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
        printable(run.job_class),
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
    cells = worker.name, state, busy, ", ".join(worker.queues), worker.release or "-"
    return [printable(cell) for cell in cells]
