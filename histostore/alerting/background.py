"""The checker of a web server."""

import logging
import os
import threading
import weakref

from histostore.alerting.checker import Checker
from histostore.errors import StoreError
from histostore.metrics import Metrics

log = logging.getLogger("histostore")

_EVERY_SECONDS = 30


class BackgroundChecker:
    """Its thread ends when this is stopped, or no longer referred to."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._stopping = metrics, threading.Event()
        self._started: dict[int, object] = {}
        self.stop = weakref.finalize(self, self._stopping.set)

    def start(self, first_after_seconds: float = _EVERY_SECONDS) -> None:
        """Call it as often as you like. A process that was forked gets a thread of its own."""
        claim = object()
        if self._started.setdefault(os.getpid(), claim) is claim:
            arguments = Checker(self._metrics, _EVERY_SECONDS), self._stopping, first_after_seconds
            threading.Thread(None, _run, "histostore-checker", arguments, daemon=True).start()


def _run(checker: Checker, stopping: threading.Event, pause_seconds: float) -> None:
    has_failed = False
    while not stopping.wait(pause_seconds):
        pause_seconds = _EVERY_SECONDS
        try:
            if checker.is_due():
                checker.check()
            has_failed = False
        except StoreError:
            pass  # every page says so
        except Exception:
            if not has_failed:
                log.exception("histostore's check failed, so incidents are not being recorded")
            has_failed = True
