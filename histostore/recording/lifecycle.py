"""The process's one recorder: made on first use, replaced after a fork, finished at exit."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable

from histostore import settings
from histostore.names import check_name, printable
from histostore.recording import slot
from histostore.recording.buffer import SERIES, Series, background
from histostore.recording.recorder import Recorder

log = logging.getLogger("histostore")

MAX_SERIES = 2000
OTHER = "(other)"

# A dict, because setdefault settles a race with no lock for a fork or a signal to trip over.
_process: dict[str, Recorder | None] = {}
_reset_callbacks: list[Callable[[], None]] = []
_overflow_warned = False


def current_recorder() -> Recorder | None:
    """Return the recorder, or None if recording is off."""
    if "recorder" in _process:
        return _process.get("recorder")
    try:
        chosen = settings.current()
    except ValueError as error:
        log.error("histostore records nothing: %s", error)
        return _process.setdefault("recorder", None)
    recorder = Recorder(chosen, _finish_with_multiprocessing) if chosen.enabled else None
    return _process.setdefault("recorder", recorder)


def open_series(job_class: object, queue: object) -> Series | None:
    """Check a new pair of names and return its series, or None if recording is off."""
    global _overflow_warned
    names = (check_name(job_class, "job_class"), check_name(queue, "queue"))
    recorder = current_recorder()
    if recorder is None:
        return None
    if names not in recorder.series and len(recorder.series) >= MAX_SERIES:
        if not _overflow_warned:
            _overflow_warned = True
            log.warning(
                "histostore has seen %s pairs of job class and queue in this process. New ones, "
                "such as %s, count under %s. Keep ids and arguments out of names.",
                f"{MAX_SERIES:,}",
                printable(names[0]),
                OTHER,
            )
        names = (OTHER, names[1] if names[1] in SERIES else OTHER)
    series = recorder.series.get(names) or recorder.series.setdefault(names, Series())
    recorder.start()
    SERIES.setdefault(names[1], {})[names[0]] = series
    if recorder is not current_recorder():
        # configure() ran in another thread just now.
        SERIES.clear()
        return open_series(job_class, queue)
    return series


def on_reset(callback: Callable[[], None]) -> None:
    """Have the callback run whenever the recorder is replaced, after a fork too."""
    _reset_callbacks.append(callback)


def restart() -> None:
    """Send what the recorder holds, and let the next use make a new one."""
    if recorder := _forget_recorder():
        recorder.close()


def finish() -> None:
    """Do what an orderly exit needs. It may be called more than once."""
    if recorder := _process.get("recorder"):
        recorder.finish()
    slot.close_slot()


def _forget_recorder() -> Recorder | None:
    global _overflow_warned
    recorder = _process.pop("recorder", None)
    SERIES.clear()
    _overflow_warned = False
    for callback in _reset_callbacks:
        callback()
    return recorder


def _after_fork_in_child() -> None:
    # The parent still sends its own buffer. The child shares no lock, socket or writer id with it.
    background.active = 0
    _forget_recorder()


def _finish_with_multiprocessing(recorder: Recorder) -> None:
    """A multiprocessing child skips atexit, but runs that package's finalizers."""
    if util := sys.modules.get("multiprocessing.util"):

        def register(_: Recorder) -> None:
            # Tied to no object, or it would also run whenever that is collected, in some job.
            util.Finalize(None, _finish_after_other_threads, exitpriority=-100)

        register(recorder)
        # A child forgets the finalizers that were registered while it imported the main module.
        util.register_after_fork(recorder, register)


def _finish_after_other_threads() -> None:
    """Finalizers run before a child waits for its threads, and those may still record."""
    finish()
    main = threading.main_thread()
    others = [thread for thread in threading.enumerate() if not thread.daemon and thread != main]

    def wait_and_finish() -> None:
        for thread in others:
            thread.join()
        finish()

    if others and main.is_alive():
        threading.Thread(target=wait_and_finish, name="histostore-exit", daemon=False).start()


atexit.register(finish)
os.register_at_fork(after_in_child=_after_fork_in_child)
