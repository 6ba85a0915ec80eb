"""The commands that say how things stand: ``now``, ``schedules`` and ``incidents``."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from histostore.cli.options import query, window
from histostore.cli.terminal import (
    NEW_LINE,
    Cell,
    Form,
    format_destination,
    format_instant,
    print_table,
    say,
)
from histostore.query import formats

if TYPE_CHECKING:
    from histostore import Metrics
    from histostore.query.now import NowReport, QueueNow, Running, Worker

_LISTED, _SCHEDULES_LISTED = 20, 200
_QUEUE_HEADINGS = "Queue, >Waiting, >Oldest, >Drains, >Busy, >Workers, >Scheduled, Measured"
_RUN_HEADINGS = "Running, >Age, Queue, Id, Worker, Line"
_WORKER_HEADINGS = "Worker, State, >Busy, >Runs in 10 min, >Failed, >Mean, Queues, Release"
# A character for each outcome, so that the strip reads without colour too.
_LETTERS = {
    "success": (".", "green"),
    "failure": ("F", "bold red"),
    "missed": ("M", "bold red"),
    "skipped": ("S", "yellow"),
    "unknown": ("?", "dim"),
}


@query()
@click.option("--stack", is_flag=True, help="Show each running job's stack.")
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
    age = _known(queue.measured_at, lambda at: f"{formats.between(at, report.at)} ago")
    return [
        queue.queue,
        _known(queue.depth, formats.count),
        _known(queue.oldest_age_seconds, formats.duration),
        _known(queue.drain_seconds, formats.duration),
        _busy(queue.busy, queue.slots),
        formats.count(queue.workers),
        _known(queue.scheduled, formats.count),
        "now" if age and not queue.is_stale else age,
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
        state = f"silent for {formats.between(worker.seen_at, report.at)}"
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


@query()
@click.option("--forget", metavar="NAME", help="Remove a schedule that nothing declares any more.")
def schedules(metrics: Metrics, forget: str | None, form: Form) -> None:
    """List the schedules, and how their latest due times went.

    Recent has the oldest first: . success, F failure, M missed, S skipped, ? unknown, > under way.
    """
    if forget is not None:
        metrics.forget_schedule(forget)
        return say(f'Forgot "{forget}". It returns if a process declares it again.')
    report = metrics.schedules()
    if form.print(report):
        return
    if not report.schedules:
        say(f"No schedule is declared in {format_destination(metrics.settings)}.")
    rows: list[list[Cell]] = [
        [
            each.name,
            (each.state, "bold red" if each.trouble else ""),
            " ".join(filter(None, [each.schedule, each.timezone and f"({each.timezone})"])),
            *(_known(at, format_instant) for at in (each.last_success_at, each.next_due_at)),
            [_LETTERS.get(due.outcome, ">") for due in reversed(each.recent)],
        ]
        for each in report.schedules
    ]
    print_table("Name, State, Schedule, Last success, Next due, Recent", rows, _SCHEDULES_LISTED)


@query(*window("24h"))
def incidents(metrics: Metrics, form: Form, **when: str | None) -> None:
    """List what has gone wrong, newest first."""
    report = metrics.incidents(**when)
    if form.print(report):
        return
    rows: list[list[Cell]] = [
        [
            f"{each.began_at:%b %d, %H:%M}",
            formats.between(each.began_at, each.ended_at or report.end),
            each.ending or ("open", "bold red"),
            *(each.kind, each.text, each.id),
        ]
        for each in report.incidents
    ]
    print_table("Began (UTC), Lasted, Ending, Kind, What, Id", rows)
    if not rows:
        say("No incident is recorded in this period.")
    for gap in report.unchecked[-5:]:
        say(f"Nobody was checking from {gap.start:%b %d, %H:%M} to {formats.moment(gap.end)}.")
