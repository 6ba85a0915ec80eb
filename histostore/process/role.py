"""What a process is to its framework. It outlasts ``configure()``."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from histostore.journal.layout import Supervisor
from histostore.process.live import WorkerInfo


@dataclass(frozen=True)
class Role:
    """What forks inherit."""

    worker: WorkerInfo | None = None
    worker_name: str | None = None
    is_pool_child: bool = False
    runs_one_job: bool = False
    # The peak at which the framework recycles the process.
    memory_limit_bytes: int | None = None
    # The parent's store, for a child that may not share the parent's settings.
    store_key: str | None = None
    # Inherited, since a parent's release is not new in its child, even after a long outage.
    reported_releases: set[tuple[str, str | None]] = field(default_factory=set)
    # The classes whose every run belongs to the schedule of the same name.
    scheduled_classes: set[str] = field(default_factory=set)
    # What is to be written once to each store, with the keys of the stores that have it.
    declarations: dict[Callable[..., object], set[str]] = field(default_factory=dict)


class Duty(NamedTuple):
    """How the end of this very process is recorded. A fork has none; see ``layout.Identity``."""

    supervisor: Supervisor | None = None
    is_worker: bool = False
    watched_pid: int = 0
    awaits_parent: bool = False
    counts_lost_jobs: bool = True
