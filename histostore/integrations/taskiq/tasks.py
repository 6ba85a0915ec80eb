"""Counts and measures each message that one taskiq receiver takes.

A middleware's hooks would not do. They run on the event loop while a plain function waits for a
thread and runs on it, and not at all for a message that names no task.
"""

import functools
import inspect
from concurrent.futures import ProcessPoolExecutor
from contextvars import ContextVar
from typing import Any

from taskiq import AckableMessage
from taskiq.exceptions import NoResultError

from histostore.errors import WorkerLost
from histostore.integrations.common import SENT_AT, guarded
from histostore.integrations.heads import text_field
from histostore.integrations.taskiq.messages import facts_of, queue_of, stamp
from histostore.recording.attempts import UNKNOWN, Attempts, Facts, outcome_of
from histostore.recording.run import TRACKED_AS, Run


class Attempt:
    """One delivery. It has a ``job_id`` once it has reached its task."""

    job_id: str | None = None
    facts: Facts
    run: Run | None = None
    is_on_thread: bool = False
    error: BaseException | None = None
    left: BaseException | None = None  # the error that the middleware has left in the result
    later_error: BaseException | None = None  # in storing the result, or in a middleware
    was_sent_again: bool = False


current_attempt: ContextVar[Attempt | None] = ContextVar("histostore_delivery", default=None)


class TaskHooks:
    def __init__(self, receiver: Any, attempts: Attempts) -> None:
        self.prefetched = 0
        self.unfinished: set[Attempt] = set()
        self._broker = receiver.broker
        self._attempts = attempts
        self._has_process_pool = isinstance(receiver.executor, ProcessPoolExecutor)
        self._is_async: dict[str, bool] = {}  # by task
        self._callback, self._run_task = receiver.callback, receiver.run_task
        receiver.callback, receiver.run_task = self.callback, self.run_task

    async def callback(self, message: Any, *args: Any, **kwargs: Any) -> None:
        self.prefetched -= 1
        current_attempt.set(attempt := Attempt())
        try:
            await self._callback(message, *args, **kwargs)
        except Exception as error:
            attempt.later_error = error
            raise
        finally:
            if attempt.job_id is None:
                self._record_not_run(message, attempt.later_error)
            else:
                self._finish(attempt)

    async def run_task(self, target: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        attempt = (delivery := current_attempt.get()) or Attempt()
        target = self._prepare(attempt, target, message) or target
        running = self._run_task(target, message, *args, **kwargs)
        try:
            result = await (running if attempt.run is None else attempt.run.drive(running))
        except BaseException as error:  # from a dependency's teardown, or from a middleware
            attempt.left = attempt.error or error
            self._finish(attempt)
            raise
        attempt.left = result.error
        # A time limit may have left it on its thread, or waiting for one that could yet begin it.
        if delivery is None or attempt.run is None or (attempt.is_on_thread and result.error):
            self._finish(attempt)
        else:
            attempt.run.stop_clock()  # the result has yet to be stored
        return result

    def finish_all(self) -> None:
        """For the tasks that a shutdown has stopped waiting for."""
        for attempt in list(self.unfinished):
            attempt.left = WorkerLost()
            self._finish(attempt)

    @guarded
    def _prepare(self, attempt: Attempt, target: Any, message: Any) -> Any:
        """Begin the run, or return a function for the thread pool that will."""
        attempt.job_id, name = message.task_id, message.task_name
        attempt.facts = facts = facts_of(self._broker, message)
        message.labels.pop(SENT_AT, None)  # or it would be in the result, and in a later schedule
        self.unfinished.add(attempt)
        if name not in self._is_async:
            self._is_async[name] = inspect.iscoroutinefunction(target)
        if not (self._is_async[name] or self._has_process_pool):
            # Copies, since the receiver goes on to convert the arguments in place.
            attempt.facts = *facts[:5], ([*message.args], {**message.kwargs})
            return self._on_thread(attempt, target)
        attempt.run = run = self._attempts.begin(*facts, target)
        if not self._is_async[name]:
            run.leave_out_cost()
            if hasattr(target, TRACKED_AS):
                run.ignore()  # the other process records it
        return None

    def _on_thread(self, attempt: Attempt, target: Any) -> Any:
        @functools.wraps(target)
        def call(*args: Any, **kwargs: Any) -> Any:
            attempt.is_on_thread, result = True, None
            attempt.run = run = guarded(self._attempts.begin)(*attempt.facts, target)
            if run is not None and attempt not in self.unfinished:
                run.discard()  # its time limit ran out this very moment
            try:
                result = target(*args, **kwargs)
                return result
            finally:
                # taskiq awaits what a plain function returns, and that is the job's time too.
                if run and attempt in self.unfinished and not inspect.isawaitable(result):
                    run.stop_clock()
                    attempt.is_on_thread = False

        return call

    @guarded
    def _finish(self, attempt: Attempt) -> None:
        if attempt not in self.unfinished:
            return
        self.unfinished.remove(attempt)
        run, left = attempt.run, attempt.left
        error = attempt.error or left or attempt.later_error
        if run is not None and attempt.is_on_thread:
            run.leave_out_cpu()
        if run is not None and error is None and not attempt.was_sent_again:
            return run.finish()
        attempt.error = attempt.left = attempt.later_error = None
        # A retry middleware puts NoResultError in place of the task's error.
        is_replaced = isinstance(left, NoResultError) and left is not error
        runs_again = attempt.was_sent_again or is_replaced
        if isinstance(error, NoResultError):  # its author wants no result stored
            error = error.__context__ if runs_again else None
        outcome = outcome_of(failed=error is not None, runs_again=runs_again)
        if run is None:  # it failed before it got a thread
            self._attempts.record_ended(*attempt.facts, outcome=outcome, error=error)
        else:
            run.finish(outcome, error=error)

    @guarded
    def _record_not_run(self, delivery: Any, error: BaseException | None) -> None:
        broker, attempts = self._broker, self._attempts
        data = delivery.data if isinstance(delivery, AckableMessage) else delivery
        try:
            message = broker.formatter.loads(message=data)
            message.parse_labels()
        except Exception as unreadable:
            name, job_id = text_field(data, "task_name"), text_field(data, "task_id")
            attempts.record_ended(name or UNKNOWN, queue_of(broker, {}), job_id, error=unreadable)
            return
        facts = facts_of(broker, message)
        if broker.find_task(message.task_name) is None:
            attempts.record_unregistered(*facts)
        elif isinstance(error, NoResultError):  # a middleware has dropped it on purpose
            attempts.record_ended(*facts, outcome="skipped")
        elif error is not None:
            attempts.record_ended(*facts, error=error)


async def notice_storing(set_result: Any, /, task_id: str, *args: Any, **kwargs: Any) -> Any:
    """The receiver only logs that a result could not be stored."""
    try:
        return await set_result(task_id, *args, **kwargs)
    except Exception as error:
        if attempt := attempt_at(task_id):
            attempt.later_error = error
        raise


def notice_sending(message: Any) -> None:
    """``Context.requeue()`` goes past the middleware, but like a retry through the formatter."""
    if attempt := attempt_at(message.task_id):
        attempt.was_sent_again = True
        stamp(message)


def attempt_at(task_id: str) -> Attempt | None:
    attempt = current_attempt.get()
    return attempt if attempt is not None and attempt.job_id == task_id else None
