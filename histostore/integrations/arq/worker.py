"""The life of an arq worker, which is one process with no supervisor."""

from __future__ import annotations

import os
import socket
from typing import TYPE_CHECKING, Any

from histostore.integrations.arq.broker import ArqBroker
from histostore.integrations.arq.jobs import JobHooks
from histostore.integrations.common import guarded, make_reporter
from histostore.process.live import WorkerInfo
from histostore.process.runtime import become_worker, runtime
from histostore.recording.attempts import Attempts

if TYPE_CHECKING:
    from histostore.fleet import Reporter


class WorkerHooks:
    """It takes the place of the worker's ``on_shutdown``."""

    def __init__(self, worker: Any, attempts: Attempts) -> None:
        self._worker = worker
        self._attempts = attempts
        self._on_shutdown = worker.on_shutdown
        self._reporter: Reporter | None = None

    @classmethod
    def of(cls, worker: Any, attempts: Attempts) -> WorkerHooks:
        """With ``--watch``, one worker starts many times."""
        if not isinstance(worker.on_shutdown, cls):
            JobHooks(worker, attempts).connect()
            worker.on_shutdown = cls(worker, attempts)
        hooks: WorkerHooks = worker.on_shutdown
        return hooks

    def start(self) -> None:
        worker = self._worker
        info = WorkerInfo(
            f"arq@{socket.gethostname()}:{os.getpid()}",
            queues=lambda: [worker.queue_name],
            slots=lambda: worker.max_jobs,
            broker=ArqBroker(vars(worker)),
        )
        become_worker(info)
        if self._reporter is None:
            queues = [worker.queue_name]
            self._reporter = make_reporter("arq", self._attempts, queues, workers="self")
        if self._reporter is not None:
            self._reporter.start()

    async def __call__(self, ctx: dict[Any, Any]) -> None:
        try:
            if self._on_shutdown is not None:
                await self._on_shutdown(ctx)
        finally:
            self._finish()

    @guarded
    def _finish(self) -> None:
        if self._reporter is not None:
            self._reporter.stop()
        runtime().finish()
