"""A window's longest runs."""

from collections.abc import Callable, Iterable, Sequence

from histostore.query.results import JobStep, Run, instant
from histostore.query.window import HOUR_SECONDS, Window
from histostore.storage.read.index import Names
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.job_tables import WORKER_NAMES, SlowRun, worker_digest

SLOWEST_LISTED = 10


def read_slowest(
    snapshot: Snapshot, window: Window, select: Callable[[Names], bool], steps: Sequence[JobStep]
) -> tuple[Run, ...]:
    runs = list(snapshot.runs.slowest(select, window.start, window.stop))
    runs += _known_from_rows_only(runs, steps)
    runs = sorted(runs, key=lambda run: (-run.seconds, -run.at))[:SLOWEST_LISTED]
    names = worker_names(snapshot, {run.at // HOUR_SECONDS for run in runs if run.worker_digest})
    return tuple(
        Run(
            job_id=run.job_id,
            seconds=run.seconds,
            outcome=run.outcome,
            at=instant(run.at),
            worker=names.get(run.worker_digest),
            tenant=run.tenant,
        )
        for run in runs
    )


def _known_from_rows_only(kept: Sequence[SlowRun], steps: Sequence[JobStep]) -> list[SlowRun]:
    """Return each step's longest success that is longer than every run kept for its hour."""
    longest = {run.at // HOUR_SECONDS: run.seconds for run in sorted(kept, key=lambda r: r.seconds)}
    return [
        SlowRun(step.max_seconds, step.at.timestamp(), "success", b"", None)
        for step in steps
        if step.max_seconds is not None
        and step.max_seconds > longest.get(step.at.timestamp() // HOUR_SECONDS, -1)
    ]


def worker_names(snapshot: Snapshot, hours: Iterable[float]) -> dict[bytes, str | None]:
    """Map digests to names, or to None where two names share one."""
    names: dict[bytes, str | None] = {}
    for hour in hours:
        for _, name in snapshot.events(
            WORKER_NAMES, hour * HOUR_SECONDS, (hour + 1) * HOUR_SECONDS - 1
        ):
            digest = worker_digest(name)
            names[digest] = name if names.get(digest, name) == name else None
    return names
