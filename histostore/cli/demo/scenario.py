"""The made-up shop whose jobs the demo runs. Live workers and sample history both draw on it."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

MEGABYTE = 1_000_000
ERRORS = "failure", "retry"
RECYCLE_AFTER_GROWTH_BYTES = 24 * MEGABYTE
RECYCLE_AFTER_JOBS = 900
# Since a few minutes before the start, the first of a supervisor's workers fails at this class.
BROKEN_CLASS, BROKEN_MINUTES = "mail.send_receipt", 5
# When this class fails, its worker is killed.
KILLING_CLASS = "media.decode_huge_scan"
PROFILED_CLASS, LOGGING_CLASS = "billing.render_invoice", "mail.send_digest"


@dataclass(frozen=True)
class JobClass:
    name: str
    queue: str
    runs_per_minute: float
    median_seconds: float
    spread: float = 0.3
    cpu_share: float = 0.05
    working_bytes: int = MEGABYTE
    leaked_bytes: int = 0
    early_return_rate: float = 0.0
    failure_rate: float = 0.0
    retry_rate: float = 0.0
    skip_rate: float = 0.0
    hangs: bool = False
    # Queued at the start, so that nobody has to wait minutes to see a restart.
    opening_runs: int = 1

    def draw_seconds(self, dice: random.Random) -> float:
        returns_early = dice.random() < self.early_return_rate
        median_seconds = 0.004 if returns_early else self.median_seconds
        return median_seconds * dice.lognormvariate(0, self.spread)

    def draw_outcome(self, dice: random.Random) -> str:
        roll = dice.random()
        if roll < self.failure_rate:
            return "failure"
        if roll < self.failure_rate + self.retry_rate:
            return "retry"
        return "skipped" if roll >= 1 - self.skip_rate else "success"

    def draw_tenant(self, dice: random.Random, outcome: str) -> str:
        """A few shops send most of the work, and one of them has most of the trouble."""
        is_troubled = outcome in ERRORS and dice.random() < 0.7
        return f"shop-{17 if is_troubled else int(dice.paretovariate(0.8))}"

    def draw_error(self, dice: random.Random, on_broken_host: bool) -> BaseException | None:
        """Really raise one, so that it has a stack."""
        try:
            _call_remote_service(dice, on_broken_host)
        except OSError as error:
            return error
        return None


def _call_remote_service(dice: random.Random, on_broken_host: bool) -> None:
    if on_broken_host:
        raise PermissionError("this host may not read the mail server's key")
    if dice.random() < 0.3:
        raise ConnectionRefusedError("the remote service is down")
    _read_response()


def _read_response() -> None:
    raise TimeoutError("no response in 10 s")


JOB_CLASSES = (
    JobClass("accounts.touch_session", "default", 70, 0.004, cpu_share=0.6, opening_runs=5),
    JobClass("billing.render_invoice", "default", 24, 0.9, cpu_share=0.08),
    JobClass("search.reindex_product", "default", 36, 0.35, early_return_rate=0.45, skip_rate=0.02),
    JobClass("webhooks.deliver", "default", 30, 0.22, 0.6, failure_rate=0.06, retry_rate=0.14),
    JobClass("mail.send_receipt", "mailers", 20, 0.45, cpu_share=0.02, retry_rate=0.01),
    JobClass("mail.send_digest", "mailers", 6, 1.3, 0.4, working_bytes=8 * MEGABYTE),
    JobClass(
        "media.make_thumbnail",
        "media",
        8,
        0.15,
        cpu_share=0.9,
        working_bytes=6 * MEGABYTE,
        leaked_bytes=2 * MEGABYTE,
        opening_runs=30,
    ),
    JobClass(KILLING_CLASS, "media", 0.25, 0.5, working_bytes=90 * MEGABYTE, failure_rate=0.08),
    JobClass("reports.export_orders", "reports", 3, 4.0, 0.5, working_bytes=40 * MEGABYTE),
    # Its real runs hang, so that the queue fills up behind the first.
    JobClass("partners.sync_catalog", "partners", 12, 0.8, hangs=True, opening_runs=46),
)


@dataclass(frozen=True)
class Supervisor:
    name: str
    queues: tuple[str, ...]
    worker_count: int

    @property
    def job_classes(self) -> list[JobClass]:
        return [job_class for job_class in JOB_CLASSES if job_class.queue in self.queues]


SUPERVISORS = (
    Supervisor("storefront", ("default", "mailers"), worker_count=3),
    Supervisor("backoffice", ("media", "reports"), worker_count=2),
    Supervisor("partner-sync", ("partners",), worker_count=1),
)


@dataclass(frozen=True)
class Change:
    minutes_before_start: int
    deploy: str | None
    # How classes differed from JOB_CLASSES until this changed them.
    earlier: dict[str, dict[str, Any]] = field(default_factory=dict)


# When it began and ended, in minutes before the start.
PAST_INCIDENT_MINUTES = 560, 535
PAST_INCIDENT = {
    "kind": "slow",
    "subject": "mail.send_receipt",
    "queues": ["mailers"],
    "job_classes": ["mail.send_receipt"],
    "text": "mail.send_receipt: a typical run takes 2.7 s, 6× its usual 450 ms",
    "evidence": {},
    "ending": "recovered",
}
# The newest is over 30 minutes old, so its comparison never sets sample runs against real ones.
CHANGES = (
    Change(
        33,
        "4be17c9 Load invoice lines one by one",
        {
            "billing.render_invoice": {"median_seconds": 0.3},
            "webhooks.deliver": {"failure_rate": 0.005, "retry_rate": 0.015},
        },
    ),
    # It adds too little to hurt anyone, so it is only a notice.
    Change(70, None, {"accounts.touch_session": {"median_seconds": 0.001}}),
    Change(
        190,
        "9a03f5d Cache the search analyzers",
        {"search.reindex_product": {"median_seconds": 0.8}},
    ),
    Change(290, "e3d90b1 Update the translations"),
    Change(400, "c71d2e0 Reword the receipt"),
    Change(PAST_INCIDENT_MINUTES[1], None, {"mail.send_receipt": {"median_seconds": 2.7}}),
    Change(PAST_INCIDENT_MINUTES[0], None, {"mail.send_receipt": {"median_seconds": 0.45}}),
    Change(700, "12ac7f4 Log the order number"),
    Change(
        960,
        "58f6ab4 Keep decoded images in memory",
        {"media.make_thumbnail": {"leaked_bytes": 0, "median_seconds": 0.24}},
    ),
    # No deploy and no alarm: only the weekly report tells of it.
    Change(6 * 1440, None, {"reports.export_orders": {"median_seconds": 2.5}}),
)


def as_it_was(job_class: JobClass, minutes_before_start: float) -> JobClass:
    for change in CHANGES:
        if minutes_before_start > change.minutes_before_start and job_class.name in change.earlier:
            job_class = replace(job_class, **change.earlier[job_class.name])
    return job_class
