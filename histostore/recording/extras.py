"""What a run has beside its names and its time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from histostore.cost import Measurement
from histostore.journal.checks import check_job_id, check_tenant, check_wait
from histostore.journal.errors import Failure

if TYPE_CHECKING:
    from histostore.recording.run import Run


@dataclass(slots=True)
class Extras:
    wait: float | None = None
    job_id: str | None = None
    tenant: str | None = None
    # A block inside this run that has such a name or function is this run. A block has None.
    tracked_as: tuple[object, ...] | None = None
    schedule: str | None = None  # the name of the one that sent it
    outcome: str | None = None
    error: BaseException | None = None
    is_expected: bool = False  # its framework says that the error is no fault
    logged: Failure | None = None  # the first error logged during it, unexpected if any was
    seconds: float | None = None  # once its clock has stopped
    cost: Measurement | None = None
    outer: Run | None = None

    @classmethod
    def checked(cls, wait_seconds: object, job_id: object, tenant: object) -> Extras:
        return cls(
            None if wait_seconds is None else check_wait(wait_seconds),
            None if job_id is None else check_job_id(job_id),
            None if tenant is None else check_tenant(tenant),
        )


# Shared by the blocks that need none, which are far cheaper to record. It is never changed.
NO_EXTRAS = Extras()
