"""Job metrics for Python background workers that need nothing but Redis."""

from typing import TYPE_CHECKING

from histostore.errors import QueryError, StoreError
from histostore.mutes import mute, unmute
from histostore.recording.api import configure, flush, record, record_queue, report_exit
from histostore.recording.deploys import mark_deploy
from histostore.recording.run import begin, current
from histostore.recording.schedules import schedule
from histostore.recording.track import track

if TYPE_CHECKING:
    from histostore.metrics import Metrics

__all__ = [
    "Metrics",
    "QueryError",
    "StoreError",
    "begin",
    "configure",
    "current",
    "flush",
    "mark_deploy",
    "mute",
    "record",
    "record_queue",
    "report_exit",
    "schedule",
    "track",
    "unmute",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Queries need numpy, which would inflate the memory of every worker.
        if name == "Metrics":
            from histostore.metrics import Metrics

            return Metrics
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
