"""Runs the reporter under Dramatiq, in a middleware fork, which is a sibling of the workers."""

import importlib
import multiprocessing.util
import signal
import threading

from dramatiq.cli import import_broker, make_argument_parser

from histostore.fleet import Reporter
from histostore.integrations.common import guarded, warn_once
from histostore.integrations.life_cycle import supervisor_of
from histostore.journal import reader
from histostore.journal.processes import starter_pid
from histostore.process.runtime import runtime
from histostore.recording.attempts import Attempts

_POLL_SECONDS = 0.2

_stopping = threading.Event()
_has_run = False


def run_reporter() -> int:
    """Watch the main process's workers until the last one has gone."""
    global _has_run
    # Dramatiq stops its forks as soon as a shutdown begins, but the workers have yet to drain,
    # and the shutdown may be due to a crash that has not been recorded.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: _stopping.set())
    _has_run = True
    _watch(starter_pid())
    runtime().finish()
    return 0


def _run_late() -> None:
    if not _has_run:
        _stopping.set()
        run_reporter()


@guarded
def _watch(main_pid: int) -> None:
    def worker_pids() -> list[int]:
        # Not all children: other middleware has forks too.
        statuses = reader.read_all(reader.journals_in(runtime().folder, of_parent=main_pid))
        return [each.pid for each in statuses if each.is_alive and each.identity.is_worker]

    name, queues = supervisor_of("dramatiq", *_load_application())
    reporter = Reporter(name, queues=queues, pid=main_pid, workers=worker_pids, crashes="abrupt")
    with reporter:
        while not reporter.wait(_POLL_SECONDS):
            if _stopping.is_set() and not worker_pids():
                return


def _load_application() -> tuple[Attempts, list[str]]:
    """Import what the workers import, and return its options and its queues.

    Dramatiq gives a fork nothing, and the application may call ``histostore.configure``.
    """
    try:
        arguments = make_argument_parser().parse_args()  # type: ignore[no-untyped-call]
    except SystemExit:
        warn_once(
            "histostore cannot find the application in Dramatiq's command line; fleet figures go "
            "under the name 'dramatiq', to the Redis that the environment names"
        )
        return Attempts(), []
    _, broker = import_broker(arguments.broker)  # type: ignore[no-untyped-call]
    for module in arguments.modules:
        importlib.import_module(module)
    options = [getattr(middleware, "attempts", None) for middleware in broker.middleware]
    attempts = next((each for each in options if isinstance(each, Attempts)), Attempts())
    return attempts, list(arguments.queues or broker.get_declared_queues())


def _is_starting_fork() -> bool:
    """Dramatiq imports a fork's module with signals blocked, and a worker's modules without."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    return multiprocessing.parent_process() is not None and signal.SIGTERM in blocked


# If a worker dies on its first message, the fork is told to stop before its function is called.
# That is the crash loop that most needs reporting, so the reporter then runs on the way out.
if _is_starting_fork():
    multiprocessing.util.Finalize(None, _run_late, exitpriority=0)
    # A second signal follows the fork's first line of log, and could cut that way out short.
    if signal.SIGTERM in signal.sigpending():
        _run_late()
