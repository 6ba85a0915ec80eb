"""Counts and measures each job of one arq worker."""

import asyncio
import dataclasses
import functools
import math
import pickle
import sys
from contextlib import suppress
from typing import Any

from arq.constants import job_key_prefix
from arq.cron import CronJob
from arq.jobs import SerializationError, deserialize_result
from arq.worker import Retry

from histostore.integrations.common import guarded
from histostore.integrations.heads import FIRST_BYTES, text_field
from histostore.recording.attempts import UNKNOWN, Attempts, finish_attempt, outcome_of
from histostore.recording.run import Run

# In the result of a job whose message has expired or cannot be read.
_NO_FUNCTION = "<unknown>"


class _Attempt:
    """It lasts until arq has stored the result, and has decided whether the job runs again."""

    run: Run
    error: BaseException | None = None
    was_aborted = is_last_try = False
    is_final = True


class JobHooks:
    def __init__(self, worker: Any, attempts: Attempts) -> None:
        self._worker = worker
        self._attempts = attempts
        self._unfinished: dict[str, _Attempt] = {}
        self._run_job, worker.run_job = worker.run_job, self._run_and_record
        self._finish_job, worker.finish_job = worker.finish_job, self._notice_finish
        self._serialize = worker.job_serializer or pickle.dumps
        worker.job_serializer = self._serialize_and_notice
        # arq calls this one while it handles the error, and awaits it later.
        drop = worker.finish_failed_job
        worker.finish_failed_job = lambda *args: self._drop(drop, sys.exc_info()[1], *args)
        # Copies, since the application may use the same objects for another worker.
        worker.functions = {
            name: dataclasses.replace(function, coroutine=self._timed(function))
            for name, function in worker.functions.items()
        }

    async def _run_and_record(self, job_id: str, *args: Any, **kwargs: Any) -> None:
        try:
            await self._run_job(job_id, *args, **kwargs)
        except Exception as error:  # from a hook, or from Redis
            if attempt := self._unfinished.get(job_id):
                attempt.error = attempt.error or error
            elif name := await self._name_in_redis(job_id):
                self._attempts.record_ended(name, self._worker.queue_name, job_id, error=error)
            raise
        finally:
            if attempt := self._unfinished.pop(job_id, None):
                self._finish(attempt)

    def _notice_finish(self, job_id: str, is_final: bool, *args: Any, **kwargs: Any) -> Any:
        if not is_final and (attempt := self._unfinished.get(job_id)):
            attempt.is_final = False
        return self._finish_job(job_id, is_final, *args, **kwargs)

    def _serialize_and_notice(self, data: dict[str, Any]) -> Any:
        """arq stores a failure in place of a result that it cannot serialize."""
        try:
            return self._serialize(data)
        except Exception as error:
            if attempt := self._unfinished.get(data.get("id", "")):
                attempt.error = attempt.error or error
            raise

    async def _drop(self, drop: Any, error: object, job_id: str, result_data: Any) -> None:
        if isinstance(error, SerializationError):
            name, queue = await self._name_in_redis(job_id) or UNKNOWN, self._worker.queue_name
            self._attempts.record_ended(name, queue, job_id, error=error.__cause__ or error)
        else:
            self._record_not_run(job_id, result_data)
        await drop(job_id, result_data)

    async def _name_in_redis(self, job_id: str) -> str | None:
        with suppress(Exception):
            start = await self._worker.pool.getrange(job_key_prefix + job_id, 0, FIRST_BYTES - 1)
            return text_field(start, "f")
        return None

    def _timed(self, function: Any) -> Any:
        @functools.wraps(function.coroutine)
        async def run_job(ctx: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
            if (attempt := self._begin(function, ctx, args, kwargs)) is None:
                return await function.coroutine(ctx, *args, **kwargs)
            job_id, job_try = ctx["job_id"], ctx["job_try"]
            try:
                return await attempt.run.drive(function.coroutine(ctx, *args, **kwargs))
            except BaseException as error:
                attempt.error, attempt.was_aborted = error, job_id in self._worker.aborting_tasks
                attempt.is_last_try = job_try >= self._max_tries(function)
                if not isinstance(error, Exception | asyncio.CancelledError):
                    attempt.run.finish(error=error)  # such as SystemExit, which ends the worker
                raise
            finally:
                attempt.run.stop_clock()

        return run_job

    @guarded
    def _begin(self, function: Any, ctx: dict[str, Any], args: Any, kwargs: Any) -> _Attempt:
        job_id, name, attempt = ctx["job_id"], function.name, _Attempt()
        scored_at, sent_at = ctx["score"] / 1000, ctx["enqueue_time"].timestamp()
        # A retry moves the score only if it is deferred.
        is_unknown = ctx["job_try"] > 1 and scored_at <= sent_at + 0.001
        due_at = math.nan if is_unknown else max(scored_at, sent_at)
        schedule = name if isinstance(function, CronJob) and _is_from(function, job_id) else None
        facts = name, self._worker.queue_name, job_id, due_at, schedule, (args, kwargs)
        attempt.run = self._attempts.begin(*facts, function.coroutine)
        self._unfinished[job_id] = attempt
        return attempt

    @guarded
    def _finish(self, attempt: _Attempt) -> None:
        error, is_final = attempt.error, attempt.is_final
        if error is None:
            return attempt.run.finish()
        # A job cannot tell its time limit from a shutdown, but arq retries after a shutdown.
        may_be_timeout = is_final and self._worker.retry_jobs and not attempt.was_aborted
        if isinstance(error, asyncio.CancelledError) and may_be_timeout:
            error = asyncio.TimeoutError().with_traceback(error.__traceback__)
        # After its last try arq queues a job once more, only to drop it.
        outcome = outcome_of(failed=True, runs_again=not is_final and not attempt.is_last_try)
        if attempt.run.outcome == "retry":  # the job's own word, which cannot know of that
            attempt.run.outcome = outcome
        finish_attempt(attempt.run, outcome, error, Retry)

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


def _is_from(cron: CronJob, job_id: str) -> bool:
    """A job that was sent by hand has another id, unless cron's own ids are random too."""
    if cron.job_id:
        return bool(job_id == cron.job_id)
    return not cron.unique or job_id.startswith(f"{cron.name}:")
