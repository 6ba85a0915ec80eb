"""Tasks that never run: unknown, expired or revoked ones, and those behind a step that failed."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from celery import signals
from celery.app.task import Context
from celery.backends.base import Backend
from kombu.exceptions import DecodeError

from histostore.integrations.celery.messages import connect, destination_of, facts_of, usual_name
from histostore.integrations.common import call_before, guarded
from histostore.recording.attempts import UNKNOWN, Attempts, Facts

_FAILURES_REMEMBERED = 100


class NeverRun:
    def __init__(self, app: Any, attempts: Attempts, undo: ExitStack) -> None:
        self._app = app
        self._attempts = attempts
        # Celery may tell of one failure twice, as it does for a time limit.
        self._latest_causes: deque[str] = deque(maxlen=_FAILURES_REMEMBERED)
        connect(signals.task_revoked, self._on_revoked, undo)
        connect(signals.task_unknown, self._on_unknown, undo)
        connect(signals.task_rejected, self._on_malformed, undo)
        from celery.worker.consumer import Consumer  # here, to keep it out of producers

        call_before(Consumer, "on_decode_error", self._on_unreadable, undo)
        call_before(Backend, "mark_as_failure", self._on_failure, undo)
        call_before(Backend, "chord_error_from_stack", self._on_chord_error, undo)

    def skip_chain_after(self, request: Any) -> None:
        self._skip(request.id, getattr(request, "chain", None))

    @guarded
    def _on_revoked(self, sender: Any, request: Any, terminated: bool, **_: Any) -> None:
        if not terminated:  # else it was running, and counts as a failure
            facts = facts_of(sender.name, request, self._app, self._attempts)
            self._attempts.record_ended(*facts, outcome="skipped")
        self.skip_chain_after(request)

    @guarded
    def _on_unknown(self, name: str, id: str, message: Any, **_: Any) -> None:
        self._attempts.record_unregistered(name, *self._facts_in(message, id=id)[1:])
        with suppress(Exception):  # Celery has not decoded it, and it may be of any form
            self._skip(id, message.decode()[2]["chain"])

    @guarded
    def _on_malformed(self, message: Any, exc: BaseException | None, **_: Any) -> None:
        if exc is None:
            self._attempts.record_unregistered(*self._facts_in(message))
        else:
            self._attempts.record_ended(*self._facts_in(message), error=exc)

    def _facts_in(self, message: Any, **known: Any) -> Facts:
        """Celery has read only its headers."""
        known |= {"delivery_info": message.delivery_info, "shadow": None}
        request = Context(message.headers or {}, **known)
        name = getattr(request, "task", None) or UNKNOWN
        return *facts_of(name, request, self._app, self._attempts)[:5], None

    def _on_unreadable(self, consumer: Any, message: Any, exc: BaseException) -> None:
        cause = exc.__cause__ or exc.__context__ if isinstance(exc, DecodeError) else None
        self._on_malformed(message, cause or exc)

    def _on_failure(
        self, backend: Any, task_id: str, *more: Any, request: Any = None, **_: Any
    ) -> None:
        request = more[2] if len(more) > 2 else request  # after the error and its traceback
        self._skip(task_id, getattr(request, "chain", None))

    def _on_chord_error(self, backend: Any, callback: Any, *_: Any, **__: Any) -> None:
        options = callback.get("options") or {}
        self._skip(options.get("task_id"), [callback, *(options.get("chain") or ())])

    def _skip(self, cause_id: str | None, signatures: Any) -> None:
        if not signatures or cause_id in self._latest_causes:
            return
        if cause_id is not None:
            self._latest_causes.append(cause_id)
        for signature in _tasks_in(signatures):
            name = usual_name(signature["task"], signature["options"].get("shadow"), self._attempts)
            queue = destination_of(signature, self._app)
            arguments = signature["args"], signature["kwargs"]
            self._attempts.record_ended(name, queue, arguments=arguments, outcome="skipped")


def _tasks_in(canvas: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the plain tasks of signatures, which may be chains, groups and chords."""
    if not isinstance(canvas, Mapping):
        for part in canvas or ():
            yield from _tasks_in(part)
    elif canvas.get("subtask_type") in ("chain", "group", "chord"):
        for key in ("tasks", "header", "body"):
            yield from _tasks_in(canvas["kwargs"].get(key))
    else:
        yield canvas
