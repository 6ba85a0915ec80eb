"""One attempt at an RQ job, seen from the process that runs it: name, wait and outcome."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import timezone
from typing import Any

from rq.exceptions import DeserializationError
from rq.job import Job, JobStatus, Retry
from rq.timeouts import BaseTimeoutException

from histostore.integrations._common import guarded
from histostore.names import MAX_NAME_LENGTH
from histostore.recording.track import Run, track

# Stands for a job whose payload could not be read, or whose horse died before it had read it.
UNKNOWN_JOB_CLASS = "(unknown)"

# RQ's alarm raises the job's timeout at whatever line is running, which may be one of ours.
guarded_in_job = functools.partial(guarded, passing=(BaseTimeoutException,))


def job_class_of(job: Job) -> str:
    """Name a job as ``module.function`` or ``module.Class.method``.

    This unpickles the job and so imports its modules, which a forking worker leaves to the horse.
    """
    try:
        name, instance = job.func_name or UNKNOWN_JOB_CLASS, job.instance
    except DeserializationError:
        return UNKNOWN_JOB_CLASS
    if instance is not None:
        owner = instance if inspect.isclass(instance) else type(instance)
        name = f"{owner.__module__}.{owner.__qualname__}.{name}"
    return name[:MAX_NAME_LENGTH]


def wait_seconds_of(job: Job) -> float | None:
    """How long the job has been due. RQ renews ``enqueued_at`` when a delay or a retry is over."""
    due = job.enqueued_at
    if due is None:
        return None
    return time.time() - due.replace(tzinfo=due.tzinfo or timezone.utc).timestamp()


def outcome_after_failure(status: JobStatus | None) -> str:
    """Tell a retry from a failure by the status that RQ gave the job after the attempt."""
    is_over = status in (JobStatus.FAILED, JobStatus.STOPPED, JobStatus.STARTED, None)
    return "failure" if is_over else "retry"


class Attempt(ABC):
    """Follows RQ's ``perform_job``, which also does bookkeeping and runs the job's callbacks.

    Only the job's own function lies between ``began`` and ``ended``, but the outcome is not known
    until later: a success callback that raises fails the job.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.outcome = "failure"
        self.result: object = None

    @abstractmethod
    def began(self) -> None: ...

    @abstractmethod
    def ended(self) -> None: ...

    @abstractmethod
    def settle(self) -> None:
        """Record the attempt, whether or not it got as far as ``began``."""

    def run(self, perform_job: Callable[[], bool]) -> bool:
        try:
            with self._watching_function():
                went_well = perform_job()
            if went_well and not isinstance(self.result, Retry):
                self.outcome = "success"
            else:
                self.outcome = outcome_after_failure(self.job.get_status(refresh=False))
            return went_well
        finally:
            self.settle()

    @contextlib.contextmanager
    def _watching_function(self) -> Iterator[None]:
        # On the instance, so that the application keeps its choice of job class.
        perform = self.job.perform

        def watched() -> Any:
            self.began()
            try:
                self.result = perform()
            finally:
                self.ended()
            return self.result

        vars(self.job)["perform"] = watched
        try:
            yield
        finally:
            del vars(self.job)["perform"]


class InProcessAttempt(Attempt):
    """An attempt in the long-lived worker itself, as under ``SimpleWorker``."""

    def __init__(self, job: Job, is_ignored: Callable[[str], bool]) -> None:
        super().__init__(job)
        self._is_ignored = is_ignored
        self._run: Run | None = None

    @guarded_in_job
    def began(self) -> None:
        job_class = job_class_of(self.job)
        run = track(job_class, queue=self.job.origin, wait_seconds=wait_seconds_of(self.job))
        self._run = run.__enter__()
        if self._is_ignored(job_class):
            run.discard()  # entered all the same, so that a crash names the job

    @guarded_in_job
    def ended(self) -> None:
        if self._run is not None:
            self._run._returned(self.result)
            self._run._stop()

    @guarded_in_job
    def settle(self) -> None:
        if self._run is None:
            self.began()
        if self._run is not None:
            self._run.outcome = self.outcome
            self._run.__exit__(None, None, None)
