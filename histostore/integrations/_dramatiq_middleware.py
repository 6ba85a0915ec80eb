"""The Dramatiq middleware, which runs in producers and in worker processes."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from dramatiq import Broker, Middleware

from histostore.integrations._common import guarded, ignore_matcher
from histostore.names import MAX_NAME_LENGTH
from histostore.recording import lifecycle, slot
from histostore.recording.track import Run, track

# Message options, in epoch seconds. Dramatiq's own timestamp is that of the message's creation,
# which for a retry or a step of a pipeline is long before it is due.
_DUE_AT = "histostore_due_at"
_DELAYED_UNTIL = "histostore_delayed_until"

_FORK_START_SECONDS = 120


@dataclass
class _Attempt:
    message_id: str
    run: Run
    was_requeued: bool = False


_attempt: ContextVar[_Attempt | None] = ContextVar("histostore_message", default=None)


class Histostore(Middleware):
    def __init__(self) -> None:
        self.supervisor: str | None = None
        self.is_ignored = ignore_matcher(None)

    @property
    def forks(self) -> list[Callable[[], int]]:
        return _reporter_forks() or []

    @guarded
    def before_worker_boot(self, broker: Broker, worker: Any) -> None:
        # The reporter knows a worker, and its crash, by the slot. It starts after the workers.
        if _has_insights() and (own_slot := slot.open_slot()) is not None:
            own_slot.leave_for_replacement(0, _FORK_START_SECONDS, slot.resident_kib() * 1024)

    @guarded
    def after_worker_boot(self, broker: Broker, worker: Any) -> None:
        recorder = lifecycle.current_recorder()
        if recorder is not None:
            recorder.start()

    @guarded
    def before_worker_shutdown(self, broker: Broker, worker: Any) -> None:
        if _has_insights():
            slot.write_exit_reason("shutdown")  # even if it is killed while it drains

    @guarded
    def after_worker_shutdown(self, broker: Broker, worker: Any) -> None:
        lifecycle.finish()

    @guarded
    def before_delay_message(self, broker: Broker, message: Any) -> None:
        # The worker drops the eta when it moves the message to its queue, which may be much later.
        if "eta" in message.options:
            message.options[_DELAYED_UNTIL] = message.options["eta"] / 1000

    @guarded
    def before_enqueue(self, broker: Broker, message: Any, delay: int | None) -> None:
        due_at = message.options.pop(_DELAYED_UNTIL, None) or time.time() + (delay or 0) / 1000
        message.options[_DUE_AT] = due_at

    @guarded
    def after_enqueue(self, broker: Broker, message: Any, delay: int | None) -> None:
        attempt = _attempt.get()
        if attempt is not None and attempt.message_id == message.message_id:
            attempt.was_requeued = True

    @guarded
    def before_process_message(self, broker: Broker, message: Any) -> None:
        name = message.actor_name[:MAX_NAME_LENGTH]
        due_at = message.options.get(_DUE_AT)
        wait_seconds = time.time() - due_at if isinstance(due_at, int | float) else None
        is_async = _is_async(broker.get_actor(message.actor_name).fn)
        run = track(name, queue=message.queue_name, wait_seconds=wait_seconds)
        _attempt.set(_Attempt(message.message_id, run.__enter__()))
        if self.is_ignored(name):
            run.discard()  # entered all the same, so that the jobs beside it know of the overlap
        if is_async:
            run._leave_out_cpu()  # it is spent on the event loop's thread

    @guarded
    def after_process_message(
        self, broker: Broker, message: Any, *, result: Any = None, exception: Any = None
    ) -> None:
        attempt = _take_attempt()
        if attempt is None:
            return
        if message.failed:
            attempt.run.outcome = "failure"
        elif exception is not None:
            attempt.run.outcome = "retry" if attempt.was_requeued else "failure"
        attempt.run._returned(result)
        attempt.run.__exit__(None, None, None)

    @guarded
    def after_skip_message(self, broker: Broker, message: Any) -> None:
        attempt = _take_attempt()
        if attempt is not None:
            attempt.run.discard()
            attempt.run.__exit__(None, None, None)


def middleware_of(broker: Broker) -> Histostore | None:
    return next((each for each in broker.middleware if isinstance(each, Histostore)), None)


def _take_attempt() -> _Attempt | None:
    attempt = _attempt.get()
    _attempt.set(None)
    return attempt


def _is_async(function: Callable[..., Any]) -> bool:
    """Dramatiq wraps a coroutine function in a plain one that waits for it."""
    return inspect.iscoroutinefunction(getattr(function, "__wrapped__", function))


def _has_insights() -> bool:
    recorder = lifecycle.current_recorder()
    return recorder is not None and recorder.settings.insights


@guarded
def _reporter_forks() -> list[Callable[[], int]]:
    if not _has_insights():
        return []
    # Not at the top: that module imports this one, and psutil.
    from histostore.integrations._dramatiq_reporter import run_reporter

    return [run_reporter]
