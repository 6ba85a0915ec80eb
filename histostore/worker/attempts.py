"""What every integration's jobs have in common: which are ignored, and how their ends count."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from time import time

from histostore.errors import TimeLimitExceeded, WorkerLost
from histostore.names import MAX_NAME_LENGTH, check_name
from histostore.worker.api import record
from histostore.worker.checks import LONGEST_SECONDS
from histostore.worker.run import Run, begin


class Attempts:
    """The options of one ``instrument`` call, and the way in for its jobs.

    An ignored job is never counted, however it ends. It still occupies its process: other jobs
    overlap it, a ``track`` inside it is a step of it, and a crash during it names it.
    """

    def __init__(self) -> None:
        self.supervisor: str | None = None
        self._ignored: re.Pattern[str] | None = None

    def set_options(self, supervisor: str | None, ignore: str | Iterable[str] | None) -> None:
        """Change the options that are given. ``ignore`` is shell-style patterns, or just one."""
        if supervisor is not None:
            self.supervisor = check_name(supervisor, "supervisor")
        if ignore is not None:
            patterns = [ignore] if isinstance(ignore, str) else list(ignore)
            for pattern in patterns:
                if not isinstance(pattern, str):
                    raise TypeError(
                        f"ignore takes name patterns such as 'reports.*', not {pattern!r}"
                    )
            # A name such as "sync[eu]" is meant literally too.
            forms = [form(each) for each in patterns for form in (re.escape, fnmatch.translate)]
            self._ignored = re.compile("|".join(forms)) if forms else None

    def is_ignored(self, job_class: str) -> bool:
        return self._ignored is not None and self._ignored.fullmatch(job_class) is not None

    def begin(self, job_class: str, queue: str, job_id: object, due_at: float | None) -> Run:
        run = begin(
            job_class[:MAX_NAME_LENGTH],
            queue=queue[:MAX_NAME_LENGTH],
            wait_seconds=_wait_seconds(due_at, time()),
            job_id=job_id,
        )
        if self.is_ignored(job_class):
            run.ignore()
        return run

    def record_ended(
        self,
        job_class: str,
        queue: str,
        job_id: object,
        *,
        outcome: str = "failure",
        error: BaseException | None = None,
        seconds: float = 0.0,
        due_at: float | None = None,
    ) -> None:
        """Record an attempt that has just ended in another process, which could not record it."""
        if not self.is_ignored(job_class):
            record(
                job_class[:MAX_NAME_LENGTH],
                max(seconds, 0.0),
                queue=queue[:MAX_NAME_LENGTH],
                outcome=outcome,
                wait_seconds=_wait_seconds(due_at, time() - seconds),
                job_id=job_id,
                error=error,
            )


def outcome_of(*, failed: bool, runs_again: bool) -> str:
    """An attempt that the framework repeats is a retry, whether or not it raised."""
    return "retry" if runs_again else "failure" if failed else "success"


def error_of_lost_job(restart_reason: str | None = None) -> BaseException:
    """Name the error of a job whose process ended under it."""
    return TimeLimitExceeded() if restart_reason == "timeout" else WorkerLost()


def _wait_seconds(due_at: float | None, started_at: float) -> float | None:
    """An absurd stamp costs a run only its wait."""
    if due_at is None or not abs(started_at - due_at) <= LONGEST_SECONDS:
        return None
    return started_at - due_at
