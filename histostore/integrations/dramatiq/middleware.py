"""The Dramatiq middleware, which runs in producers and in worker processes."""

import functools
import inspect
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from dramatiq import Broker, Message, Middleware, RateLimitExceeded, Retry
from dramatiq.common import q_name
from dramatiq.errors import DecodeError
from dramatiq.middleware import Callbacks, GroupCallbacks, Pipelines
from dramatiq.results import Results

from histostore.integrations.common import call_around, guarded, has_insights
from histostore.integrations.dramatiq.broker import DUE_AT, DramatiqBroker, due_at, held_messages
from histostore.integrations.heads import text_field
from histostore.integrations.life_cycle import LifeCycle, command_pid, worker_name
from histostore.journal.errors import note_function
from histostore.process.live import WorkerInfo
from histostore.recording.attempts import UNKNOWN, Attempts, Facts, finish_attempt, outcome_of
from histostore.recording.run import Run

# A message option, in epoch seconds.
_DELAYED_UNTIL = "histostore_delayed_until"


@dataclass
class _Attempt:
    message_id: str
    run: Run
    was_requeued: bool = False
    later_error: BaseException | None = None


_attempt: ContextVar[_Attempt | None] = ContextVar("histostore_message", default=None)


class Histostore(Middleware):
    def __init__(self) -> None:
        self.attempts = Attempts()
        self._life = LifeCycle("dramatiq", self.attempts)

    @property
    def forks(self) -> list[Callable[[], int]]:
        return _reporter_forks() or []

    @guarded
    def before_worker_boot(self, broker: Broker, worker: Any) -> None:
        main_pid = command_pid()
        info = WorkerInfo(
            worker_name("dramatiq", main_pid),
            queues=lambda: set(worker.consumer_whitelist or broker.queues),
            slots=lambda: worker.worker_threads,
            held=guarded(lambda: held_messages(worker)),
            broker=DramatiqBroker(broker),
            main_pid=main_pid,
        )
        self._life.start(info, has_reporter=False)  # that runs in a fork
        for middleware in broker.middleware:
            if isinstance(middleware, Results | Pipelines | Callbacks | GroupCallbacks):
                call_around(middleware, "after_process_message", _notice_errors)
        self._notice_unreadable()

    def _notice_unreadable(self) -> None:
        """No hook is told of a message that a consumer cannot decode."""
        decode = vars(Message)["decode"].__func__
        decode = getattr(decode, "__wrapped__", decode)

        @functools.wraps(decode)
        def decode_and_notice(cls: Any, data: bytes) -> Any:
            try:
                return decode(cls, data)
            except DecodeError as error:
                self._record_unreadable(data, error)
                raise

        Message.decode = classmethod(decode_and_notice)  # type: ignore[assignment, method-assign]

    @guarded
    def _record_unreadable(self, data: bytes, error: BaseException) -> None:
        if queue := getattr(threading.current_thread(), "queue_name", None):  # a consumer's
            while isinstance(error, DecodeError) and isinstance(error.error, BaseException):
                error = error.error
            name = text_field(data, "actor_name") or UNKNOWN
            self.attempts.record_ended(name, q_name(queue), error=error)

    def before_worker_shutdown(self, broker: Broker, worker: Any) -> None:
        self._life.stopping()

    def after_worker_shutdown(self, broker: Broker, worker: Any) -> None:
        self._life.stop()

    @guarded
    def before_delay_message(self, broker: Broker, message: Any) -> None:
        # The worker drops the eta when it moves the message to its queue, which may be much later.
        if "eta" in message.options:
            message.options[_DELAYED_UNTIL] = message.options["eta"] / 1000

    @guarded
    def before_enqueue(self, broker: Broker, message: Any, delay: int | None) -> None:
        delayed_until = message.options.pop(_DELAYED_UNTIL, None)
        message.options[DUE_AT] = delayed_until or time.time() + (delay or 0) / 1000

    @guarded
    def after_enqueue(self, broker: Broker, message: Any, delay: int | None) -> None:
        attempt = _attempt.get()
        if attempt is not None and attempt.message_id == message.message_id:
            attempt.was_requeued = True

    @guarded
    def before_process_message(self, broker: Broker, message: Any) -> None:
        function = broker.get_actor(message.actor_name).fn
        run = self.attempts.begin(*_facts_of(message))
        note_function(run.job_class, function)  # a track of another name on it is a step
        _attempt.set(_Attempt(message.message_id, run))
        if _is_async(function):
            run.leave_out_cpu()  # it is spent on the event loop's thread

    @guarded
    def after_process_message(
        self, broker: Broker, message: Any, *, result: Any = None, exception: Any = None
    ) -> None:
        if attempt := _take_attempt():
            exception = attempt.later_error if exception is None else exception
            has_raised = exception is not None
            runs_again = has_raised and attempt.was_requeued and not message.failed
            outcome = outcome_of(failed=has_raised or message.failed, runs_again=runs_again)
            if runs_again and isinstance(exception, RateLimitExceeded):
                outcome = "skipped"  # it was locked out, which is what the limiter is for
            throws = broker.get_actor(message.actor_name).options.get("throws")
            attempt.run.extras.is_expected = isinstance(exception, throws or ())
            finish_attempt(attempt.run, outcome, exception, Retry)
            if outcome == "failure" and (message.failed or exception is not attempt.later_error):
                self._skip_pipeline_after(message)

    @guarded
    def after_skip_message(self, broker: Broker, message: Any) -> None:
        if attempt := _take_attempt():
            attempt.run.finish("skipped")
        else:  # by a middleware ahead of this one
            self.attempts.record_ended(*_facts_of(message), outcome="skipped")
        self._skip_pipeline_after(message)

    @guarded
    def after_nack(self, broker: Broker, message: Any) -> None:
        if message.actor_name not in broker.actors:
            self.attempts.record_unregistered(*_facts_of(message))
            self._skip_pipeline_after(message)

    def _skip_pipeline_after(self, message: Any) -> None:
        while target := message.options.get("pipe_target"):
            message = Message(**target)
            self.attempts.record_ended(*_facts_of(message), outcome="skipped")


def _facts_of(message: Any) -> Facts:
    queue, arguments = q_name(message.queue_name), (message.args, message.kwargs)
    return message.actor_name, queue, message.message_id, due_at(message), None, arguments


def _notice_errors(hook: Any, /, *args: Any, **kwargs: Any) -> None:
    """Dramatiq only logs that it could not store a result, or send what was to follow."""
    try:
        hook(*args, **kwargs)
    except Exception as error:
        if attempt := _attempt.get():
            attempt.later_error = attempt.later_error or error
        raise


def _take_attempt() -> _Attempt | None:
    attempt = _attempt.get()
    _attempt.set(None)
    return attempt


def _is_async(function: Callable[..., Any]) -> bool:
    """Dramatiq wraps a coroutine function in a plain one that waits for it."""
    return inspect.iscoroutinefunction(getattr(function, "__wrapped__", function))


@guarded
def _reporter_forks() -> list[Callable[[], int]]:
    if not has_insights():
        return []
    # Dramatiq imports this function's module in the fork. No other process needs it.
    from histostore.integrations.dramatiq.reporter import run_reporter

    return [run_reporter]
