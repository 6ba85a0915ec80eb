"""RQ workers that record their jobs: ``rq worker -w histostore.integrations.rq.Worker``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import rq.worker

from histostore.integrations.common import if_supported

__all__ = ["SimpleWorker", "SpawnWorker", "Worker", "WorkerMixin"]

if TYPE_CHECKING or if_supported("rq")(import_module)(f"{__name__}.mixin"):
    from histostore.integrations.rq.mixin import WorkerMixin
else:

    class WorkerMixin:
        """Takes the same options, and records nothing."""

        def __init__(
            self, *args: Any, supervisor=None, ignore=None, tenant=None, **kwargs: Any
        ) -> None:
            if callable(kwargs.get("name")):
                del kwargs["name"]
            super().__init__(*args, **kwargs)


class Worker(WorkerMixin, rq.worker.Worker):
    """RQ's usual worker, which forks a work horse for each job."""


class SimpleWorker(WorkerMixin, rq.worker.SimpleWorker):
    """Runs jobs in its own process, and so has their heap growth too."""


if hasattr(rq.worker, "SpawnWorker"):

    class SpawnWorker(WorkerMixin, rq.worker.SpawnWorker):
        """Starts a new interpreter for each job."""
