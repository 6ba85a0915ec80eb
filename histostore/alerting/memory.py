"""A file from which the next ``check`` on this machine goes on, whatever became of Redis."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

from histostore.alerting.checker import Checker, Progress
from histostore.alerting.notifier import Deliveries, Notifier
from histostore.query.results import Document, from_dict
from histostore.settings import Settings
from histostore.storage.schema.keys import identify

log = logging.getLogger("histostore")


@dataclass(frozen=True, kw_only=True)
class _Kept(Document):
    progress: Progress
    told: dict[str, Deliveries]


class Memory:
    """Checks of one user share a file if they have the same store and targets."""

    def __init__(self, settings: Settings, checker: Checker, notifiers: Sequence[Notifier]) -> None:
        self._checker, self._notifiers = checker, {each.name: each for each in notifiers}
        about = repr([settings.url, settings.namespace, *sorted(self._notifiers)])
        self._name = f"histostore-check-{os.geteuid()}-{identify(about).digest}"
        self._has_warned = False

    def load(self) -> None:
        with (
            contextlib.suppress(LookupError, OSError, ValueError),
            open(os.path.join(tempfile.gettempdir(), self._name), "rb") as file,
        ):
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                kept = from_dict(_Kept, json.load(file))
                self._checker.resume(kept.progress)
                for name, notifier in self._notifiers.items():
                    notifier.deliveries = kept.told[name]

    def save(self) -> None:
        if not self._notifiers:
            return
        progress = self._checker.progress()
        told = {name: each.deliveries for name, each in self._notifiers.items()}
        try:
            with tempfile.TemporaryDirectory() as folder:
                descriptor, new = tempfile.mkstemp(dir=folder)
                with open(descriptor, "wb") as file:
                    file.write(_Kept(progress=progress, told=told).to_json())
                os.replace(new, os.path.join(tempfile.gettempdir(), self._name))
        except OSError as error:
            if (progress.unsaved or progress.unreachable_since) and not self._has_warned:
                log.warning("The next check will not know what Redis could not store: %s", error)
                self._has_warned = True
