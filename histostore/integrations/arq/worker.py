"""Translates the hooks of an arq worker, which is one process with no supervisor."""

import os
import signal
from typing import Any

from histostore.integrations.arq.broker import ArqBroker
from histostore.integrations.arq.jobs import JobHooks
from histostore.integrations.arq.schedules import follow_worker
from histostore.integrations.life_cycle import LifeCycle, worker_name
from histostore.process.live import WorkerInfo
from histostore.recording.attempts import Attempts


class WorkerHooks:
    """It takes the place of the worker's ``on_shutdown``."""

    def __init__(self, worker: Any, attempts: Attempts) -> None:
        self._worker = worker
        self._on_shutdown = worker.on_shutdown
        self._attempts = attempts
        self._life = LifeCycle("arq", attempts)
        JobHooks(worker, attempts)
        # The loop handles a signal only once a job lets it, and that may be never.
        for number in (signal.SIGINT, signal.SIGTERM) if worker._handle_signals else ():
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, self._life.before(handler))
                signal.siginterrupt(number, False)  # as the loop had it

    def start(self) -> None:
        worker = self._worker
        info = WorkerInfo(
            worker_name("arq", os.getpid()),
            queues=lambda: [worker.queue_name],
            slots=lambda: worker.max_jobs,
            broker=ArqBroker(vars(worker)),
        )
        self._life.start(info)
        follow_worker(worker, self._attempts)

    async def __call__(self, ctx: dict[Any, Any]) -> None:
        try:
            if self._on_shutdown is not None:
                await self._on_shutdown(ctx)
        finally:
            self._life.stop()
