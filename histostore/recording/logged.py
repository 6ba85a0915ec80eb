"""Notices what is logged at ERROR or above during a run, without adding a handler."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_ERROR = logging.ERROR


def watch_logging(note: Callable[[logging.LogRecord, Any], None]) -> None:
    """Have `note` called with each such record and the frame that made it."""
    make: Any = logging.getLogRecordFactory()
    if getattr(make, "is_histostore", False):
        return

    # Named parameters are passed on at a third of the cost of *args.
    def make_record(
        name: Any,
        level: Any,
        pathname: Any,
        lineno: Any,
        msg: Any,
        args: Any,
        exc_info: Any,
        func: Any = None,
        sinfo: Any = None,
        **more: Any,
    ) -> Any:
        if more:
            return make(name, level, pathname, lineno, msg, args, exc_info, func, sinfo, **more)
        record = make(name, level, pathname, lineno, msg, args, exc_info, func, sinfo)
        if level is not None and level >= _ERROR:
            with suppress(Exception):
                note(record, sys._getframe(1))
        return record

    make_record.is_histostore = True  # type: ignore[attr-defined]
    logging.setLogRecordFactory(make_record)
