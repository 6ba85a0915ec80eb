"""One attempt at an RQ job, seen from the process that runs it: name, wait and outcome."""

import functools
import inspect
import math
import re
from datetime import datetime, timezone
from traceback import walk_tb
from typing import Any

from rq.exceptions import DeserializationError
from rq.job import Job, JobStatus, Retry
from rq.timeouts import BaseTimeoutException
from rq.utils import import_attribute

from histostore.errors import NotRegistered
from histostore.integrations.common import guarded
from histostore.recording.attempts import UNKNOWN, Attempts, Facts, outcome_of
from histostore.recording.run import Run

# RQ's alarm raises the job's timeout at whatever line is running, which may be one of ours.
_guarded_in_job = functools.partial(guarded, passing=(BaseTimeoutException,))

# RQ describes a job as a call, arguments included. Any other description is the user's text.
_CALLED_FUNCTION = re.compile(r"(\w+(?:\.\w+)+)\(")


def function_in(description: str | None) -> str | None:
    called = _CALLED_FUNCTION.match(description or "")
    return called[1] if called else None


def facts_of(job: Job, schedule: str | None = None) -> Facts:
    """Name a job as ``module.function`` or ``module.Class.method``.

    This unpickles the job and so imports its modules, which a forking worker leaves to the horse.
    """
    try:
        name, instance, arguments = job.func_name or UNKNOWN, job.instance, (job.args, job.kwargs)
    except DeserializationError:
        name, instance, arguments = function_in(job.description) or UNKNOWN, None, ((), {})
    if instance is not None:
        owner = instance if inspect.isclass(instance) else type(instance)
        name = f"{owner.__module__}.{owner.__qualname__}.{name}"
    # RQ renews this when a delay or a retry's interval is over.
    due_at = math.nan if job.enqueued_at is None else epoch_seconds_of(job.enqueued_at)
    return name, job.origin, job.id, due_at, schedule, arguments


def epoch_seconds_of(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def runs_again(status: JobStatus | None) -> bool:
    """Judge by the status that RQ gave the job after an attempt that did not succeed."""
    return status not in (JobStatus.FAILED, JobStatus.STOPPED, JobStatus.STARTED, None)


def _is_missing(error: BaseException) -> bool:
    """RQ raises a plain error when a job's function is not there, from its own import."""
    codes = [frame.f_code for frame, _ in walk_tb(error.__traceback__)]
    return codes[-1:] == [import_attribute.__code__] and Job.func.fget.__code__ in codes  # type: ignore[attr-defined]


class Attempt:
    """Follows RQ's ``perform_job``, which also does bookkeeping and runs the job's callbacks.

    Only the job's own function is timed, but the outcome is not known until later: a success
    callback that raises fails the job.
    """

    error: BaseException | None = None
    _run: Run | None = None
    _has_asked_for_retry = False

    def __init__(self, job: Job, attempts: Attempts, schedule: str | None) -> None:
        self._job, self._attempts, self._schedule = job, attempts, schedule
        # On the instance, so that the application keeps its choice of job class.
        self._perform, vars(job)["perform"] = job.perform, self._time

    def _time(self, *args: Any, **kwargs: Any) -> Any:
        run = self._begin()
        try:
            result = self._perform(*args, **kwargs)
        except BaseException as error:
            self.error = error  # RQ would put a failure callback's error in its place
            raise
        finally:
            if run is not None:
                run.stop_clock()
        self._has_asked_for_retry = isinstance(result, Retry)
        return result

    @_guarded_in_job
    def _begin(self) -> Run:
        self._run = self._attempts.begin(*facts_of(self._job, self._schedule))
        return self._run

    @_guarded_in_job
    def finish(self, went_well: bool | None) -> None:
        """`went_well` is what ``perform_job`` returned, or None if it raised."""
        del vars(self._job)["perform"]
        # RQ may have failed before it called the function.
        if (run := self._run or self._begin()) is None:
            return
        if went_well and not self._has_asked_for_retry:
            return run.finish()
        error, self.error = self.error, None
        if isinstance(error, DeserializationError):
            error = error.__cause__ or error
        elif error is not None and _is_missing(error):
            error = NotRegistered()
        again = went_well is not None and runs_again(self._job.get_status(refresh=False))
        run.finish(outcome_of(failed=True, runs_again=again), error=error)
