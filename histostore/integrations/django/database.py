"""Counts the tasks that wait in the table of django-tasks-db."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from django.db import connections
from django.db.models import Case, Count, F, Min, Q, When
from django.db.models.functions import Greatest
from django.utils import timezone
from django_tasks_db.compat import task_backends
from django_tasks_db.models import DBTaskResult, get_date_max

from histostore.storage.schema.live import Waiting, add_up


class DatabaseQueues:
    def __init__(self, backend_name: str, served: Iterable[str] = ()) -> None:
        self._backend_name = backend_name
        # Replaced and never changed, since another thread reads it.
        self.known = frozenset({*task_backends[backend_name].queues, *served})

    def queue_names(self) -> frozenset[str]:
        """A queue that has emptied stays known, so that its depth falls to zero."""
        self.known |= set(_read(self._waiting().values_list("queue_name", flat=True).distinct()))
        return self.known

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        at_once = Q(run_after=get_date_max())
        is_due = at_once | Q(run_after__lte=timezone.now())
        due_at = Case(When(at_once, F("enqueued_at")), default=Greatest("enqueued_at", "run_after"))
        classes = (
            self._waiting()
            .filter(queue_name__in=queues)
            .values_list("queue_name", "task_path")
            .annotate(
                Count("pk"), due=Count("pk", filter=is_due), oldest=Min(due_at, filter=is_due)
            )
        )
        parts = defaultdict(list)
        for queue, path, count, due, oldest in _read(classes):
            age_seconds = oldest and round(max(time.time() - oldest.timestamp(), 0), 3)
            parts[queue].append(Waiting(due, count - due, age_seconds, {path: due} if due else {}))
        return {queue: add_up([Waiting(0, 0), *parts[queue]]) for queue in queues}

    def _waiting(self) -> Any:
        return DBTaskResult.objects.filter(
            status="READY", backend_name=self._backend_name
        ).order_by()


def _read(query: Any) -> list[Any]:
    try:
        return list(query)
    finally:
        connections[query.db].close()  # this thread's own; nothing else would ever close it
