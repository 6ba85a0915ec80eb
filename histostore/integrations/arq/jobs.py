"""Counts and measures each job of one arq worker."""

import asyncio
import dataclasses
import functools
import math
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from arq.constants import job_key_prefix
from arq.jobs import SerializationError, deserialize_result
from arq.worker import Retry

from histostore.integrations.arq.schedules import schedule_of
from histostore.integrations.common import guarded
from histostore.integrations.heads import FIRST_BYTES, text_field
from histostore.recording.attempts import UNKNOWN, Attempts, finish_attempt, outcome_of
from histostore.recording.run import Run

# In the result of a job whose message has expired or cannot be read.
_NO_FUNCTION = "<unknown>"


@dataclass
class _Ended:
    """An attempt of which arq has yet to store the result, or to decide whether it runs again."""

    run: Run
    error: BaseException | None = None
    was_aborted: bool = False
    is_last_try: bool = False
    is_final: bool = True


class JobHooks:
    def __init__(self, worker: Any, attempts: Attempts) -> None:
        self._worker = worker
        self._attempts = attempts
        self._ended: dict[str, _Ended] = {}
        finish_job, finish_failed_job = worker.finish_job, worker.finish_failed_job
        run_job, serialize = worker.run_job, worker.job_serializer or pickle.dumps

        async def run_and_record(job_id: str, *args: Any, **kwargs: Any) -> None:
            try:
                await run_job(job_id, *args, **kwargs)
            except Exception as error:  # from a hook, or from Redis
                if ended := self._ended.get(job_id):
                    ended.error = ended.error or error
                elif name := await self._name_in_redis(job_id):
                    self._attempts.record_ended(name, worker.queue_name, job_id, error=error)
                raise
            finally:
                if ended := self._ended.pop(job_id, None):
                    self._finish(ended)

        def after_run(job_id: str, is_final: bool, *args: Any, **kwargs: Any) -> Any:
            if ended := self._ended.get(job_id):
                ended.is_final = is_final
            return finish_job(job_id, is_final, *args, **kwargs)

        def serialize_and_notice(data: dict[str, Any]) -> Any:
            """arq stores a failure in place of a result that it cannot serialize."""
            try:
                return serialize(data)
            except Exception as error:
                if ended := self._ended.get(data.get("id", "")):
                    ended.error = ended.error or error
                raise

        def instead_of_run(job_id: str, result_data: bytes | None) -> Any:
            return drop(job_id, result_data, sys.exc_info()[1])

        async def drop(job_id: str, result_data: bytes | None, error: BaseException | None) -> None:
            if isinstance(error, SerializationError):
                name, cause = await self._name_in_redis(job_id), error.__cause__ or error
                self._attempts.record_ended(name or UNKNOWN, worker.queue_name, job_id, error=cause)
            else:
                self._record_not_run(job_id, result_data)
            await finish_failed_job(job_id, result_data)

        worker.run_job, worker.job_serializer = run_and_record, serialize_and_notice
        worker.finish_job, worker.finish_failed_job = after_run, instead_of_run
        # Copies, since the application may use the same objects for another worker.
        worker.functions = {
            name: dataclasses.replace(function, coroutine=self._timed(function))
            for name, function in worker.functions.items()
        }

    async def _name_in_redis(self, job_id: str) -> str | None:
        with suppress(Exception):
            start = await self._worker.pool.getrange(job_key_prefix + job_id, 0, FIRST_BYTES - 1)
            return text_field(start, "f")
        return None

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
                self._ended[job_id] = _Ended(run, error, was_aborted, is_last_try)
                raise
            except BaseException as error:  # such as SystemExit, which ends the worker
                run.finish(error=error)
                raise
            run.stop_clock()
            self._ended[job_id] = _Ended(run)
            return result

        return run_job

    @guarded
    def _begin(self, function: Any, ctx: dict[str, Any], args: Any, kwargs: Any) -> Run:
        worker, job_id = self._worker, ctx["job_id"]
        schedule = schedule_of(worker, function.name, job_id)
        facts = function.name, worker.queue_name, job_id, _due_at(ctx), schedule, (args, kwargs)
        return self._attempts.begin(*facts, function.coroutine)

    @guarded
    def _finish(self, ended: _Ended) -> None:
        error, is_final = ended.error, ended.is_final
        if error is None:
            ended.run.finish()
            return
        # A job cannot tell its time limit from a shutdown, but arq retries after a shutdown.
        may_be_timeout = is_final and self._worker.retry_jobs and not ended.was_aborted
        if isinstance(error, asyncio.CancelledError) and may_be_timeout:
            error = asyncio.TimeoutError().with_traceback(error.__traceback__)
        # After its last try arq queues a job once more, only to drop it.
        outcome = outcome_of(failed=True, runs_again=not is_final and not ended.is_last_try)
        if ended.run.outcome == "retry":  # the job's own word, which cannot know of that
            ended.run.outcome = outcome
        finish_attempt(ended.run, outcome, error, Retry)

    @guarded
    def _record_not_run(self, job_id: str, result_data: Any) -> None:
        attempts, worker, queue = self._attempts, self._worker, self._worker.queue_name
        job = deserialize_result(result_data, deserializer=worker.job_deserializer)
        function = worker.functions.get(job.function)
        if job.function == _NO_FUNCTION:
            attempts.record_ended(UNKNOWN, queue, outcome="skipped")  # its name has expired with it
        elif function is None:
            attempts.record_unregistered(job.function, queue, job_id)
        elif job.job_try <= self._max_tries(function):  # else its last try was the failure
            arguments = job.args, job.kwargs
            attempts.record_ended(job.function, queue, arguments=arguments, outcome="skipped")

    def _max_tries(self, function: Any) -> int:
        return int(self._worker.max_tries if function.max_tries is None else function.max_tries)


def _due_at(ctx: dict[str, Any]) -> float:
    scored_at, sent_at = ctx["score"] / 1000, ctx["enqueue_time"].timestamp()
    # A retry moves the score only if it is deferred.
    if ctx["job_try"] > 1 and scored_at <= sent_at + 0.001:
        return math.nan
    return float(max(scored_at, sent_at))
