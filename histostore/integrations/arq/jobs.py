"""Counts and measures each job of one arq worker."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import math
import sys
from dataclasses import dataclass
from typing import Any

from arq.jobs import SerializationError, deserialize_result
from arq.worker import Retry

from histostore.integrations.arq.schedules import schedule_of
from histostore.integrations.common import guarded
from histostore.recording.attempts import UNKNOWN, Attempts, outcome_of
from histostore.recording.run import Run

# In the result of a job whose message has expired or cannot be read.
_NO_FUNCTION = "<unknown>"


@dataclass
class _Raised:
    """An attempt that has ended, of which arq has yet to decide whether it runs again."""

    run: Run
    error: BaseException
    was_aborted: bool
    is_last_try: bool


class JobHooks:
    def __init__(self, worker: Any, attempts: Attempts) -> None:
        self._worker = worker
        self._attempts = attempts
        self._raised: dict[str, _Raised] = {}

    def connect(self) -> None:
        worker = self._worker
        finish_job, finish_failed_job = worker.finish_job, worker.finish_failed_job

        def after_run(job_id: str, is_final: bool, *args: Any, **kwargs: Any) -> Any:
            if raised := self._raised.pop(job_id, None):
                self._finish(raised, is_final=is_final)
            return finish_job(job_id, is_final, *args, **kwargs)

        def instead_of_run(job_id: str, result_data: bytes | None) -> Any:
            self._record_not_run(job_id, result_data, sys.exc_info()[1])
            return finish_failed_job(job_id, result_data)

        worker.finish_job, worker.finish_failed_job = after_run, instead_of_run
        # Copies, since the application may use the same objects for another worker.
        worker.functions = {
            name: dataclasses.replace(function, coroutine=self._timed(function))
            for name, function in worker.functions.items()
        }

    def _timed(self, function: Any) -> Any:
        @functools.wraps(function.coroutine)
        async def run_job(ctx: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
            job_id, job_try = ctx["job_id"], ctx["job_try"]
            run = self._begin(function, ctx, args, kwargs)
            if run is None:
                return await function.coroutine(ctx, *args, **kwargs)
            try:
                result = await run.drive(function.coroutine(ctx, *args, **kwargs))
            except (Exception, asyncio.CancelledError) as error:
                run.stop_clock()
                was_aborted = job_id in self._worker.aborting_tasks
                is_last_try = job_try >= self._max_tries(function)
                self._raised[job_id] = _Raised(run, error, was_aborted, is_last_try)
                raise
            except BaseException as error:  # such as SystemExit, which ends the worker
                run.finish(error=error)
                raise
            run.finish()
            return result

        return run_job

    @guarded
    def _begin(self, function: Any, ctx: dict[str, Any], args: Any, kwargs: Any) -> Run:
        name = self._attempts.name_of(function.name, lambda: (args, kwargs))
        queue = self._worker.queue_name
        job_id, due_at = ctx["job_id"], _due_at(ctx)
        schedule = schedule_of(self._worker, function.name, job_id)
        return self._attempts.begin(
            name, queue, job_id, due_at, function.coroutine, schedule=schedule
        )

    @guarded
    def _finish(self, raised: _Raised, *, is_final: bool) -> None:
        error = raised.error
        # A job cannot tell its time limit from a shutdown, but arq retries after a shutdown.
        may_be_timeout = is_final and self._worker.retry_jobs and not raised.was_aborted
        if isinstance(error, Retry):
            error = error.__context__ or error  # raised in place of the one being handled
        elif isinstance(error, asyncio.CancelledError) and may_be_timeout:
            error = asyncio.TimeoutError().with_traceback(error.__traceback__)
        # After its last try arq queues a job once more, only to drop it.
        outcome = outcome_of(failed=True, runs_again=not is_final and not raised.is_last_try)
        if raised.run.outcome == "retry":  # the job's own word, which cannot know of that
            raised.run.outcome = outcome
        raised.run.is_expected = outcome == "retry" and isinstance(error, Retry)
        raised.run.finish(outcome, error=error)

    @guarded
    def _record_not_run(self, job_id: str, result_data: Any, error: BaseException | None) -> None:
        attempts, worker, queue = self._attempts, self._worker, self._worker.queue_name
        if isinstance(error, SerializationError):
            attempts.record_ended(UNKNOWN, queue, job_id, error=error.__cause__ or error)
            return
        job = deserialize_result(result_data, deserializer=worker.job_deserializer)
        function = worker.functions.get(job.function)
        if job.function == _NO_FUNCTION:
            attempts.record_skipped(UNKNOWN, queue)  # its name has expired with it
        elif function is None:
            attempts.record_unregistered(job.function, queue, job_id)
        elif job.job_try <= self._max_tries(function):  # else its last try was the failure
            name = attempts.name_of(job.function, lambda: (job.args, job.kwargs))
            attempts.record_skipped(name, queue)

    def _max_tries(self, function: Any) -> int:
        return int(self._worker.max_tries if function.max_tries is None else function.max_tries)


def _due_at(ctx: dict[str, Any]) -> float:
    scored_at, sent_at = ctx["score"] / 1000, ctx["enqueue_time"].timestamp()
    # A retry moves the score only if it is deferred.
    if ctx["job_try"] > 1 and scored_at <= sent_at + 0.001:
        return math.nan
    return float(max(scored_at, sent_at))
