"""Leaves out the wait of a task that this worker has run and then put back in its queue.

The broker hands such a message out again with its first stamp, and marks it just as it does one
that was only prefetched. For that one the stamp is right.
"""

from __future__ import annotations

import math
from collections import deque
from contextlib import ExitStack
from typing import Any

from celery import signals
from celery.worker.request import Request

from histostore.integrations.celery.messages import SENT_AT_HEADER
from histostore.integrations.celery.wrapping import call_before, connect
from histostore.integrations.common import guarded

_TASKS_REMEMBERED = 1000


class PutBack:
    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._is_listening = False
        self._task_ids: deque[str] = deque(maxlen=_TASKS_REMEMBERED)
        call_before(Request, "reject", self._on_reject, undo)

    def _on_reject(self, request: Request, requeue: bool = False) -> None:
        if requeue and not request.acknowledged:
            self._task_ids.append(request.id)
            if not self._is_listening:  # only now, since a receiver costs every task something
                self._is_listening = True
                connect(signals.task_received, self._on_received, self._undo)

    @guarded
    def _on_received(self, request: Request, **_: Any) -> None:
        if request.delivery_info.get("redelivered") and request.id in self._task_ids:
            request.request_dict[SENT_AT_HEADER] = math.nan
