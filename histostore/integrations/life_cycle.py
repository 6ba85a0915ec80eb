"""The life of a worker, the same for every framework: start, stop, children and crashes.

An integration only translates its framework's hooks into these calls. A process that ends without
them has crashed, and whoever collects its journal records that.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import re
import socket
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from histostore.integrations.common import guarded, has_insights
from histostore.journal import endings, files, format_1, layout, reader
from histostore.journal.layout import Supervisor
from histostore.journal.processes import starter_pid
from histostore.journal.reader import Job, Status
from histostore.names import MAX_NAME_LENGTH
from histostore.process.declarer import stop_declaring
from histostore.process.live import WorkerInfo
from histostore.process.role import Duty
from histostore.process.runtime import LASTING, restart, runtime
from histostore.reasons import CRASHED, SHUTDOWN
from histostore.recording.attempts import Attempts

if TYPE_CHECKING:
    from histostore.fleet import Reporter

_JOURNALS_BEFORE_COLLECTING = 50


class LifeCycle:
    """Belongs to the process that takes jobs from the broker. No method raises."""

    def __init__(self, framework: str, attempts: Attempts) -> None:
        self.is_stopping = False
        self._framework = framework
        self._attempts = attempts
        self._supervisor: Supervisor | None = None
        self._reporter: Reporter | None = None

    @guarded
    def start(
        self,
        info: WorkerInfo,
        *,
        queues: Iterable[str] | None = None,
        has_reporter: bool = True,
        tells_of_children: bool = False,
    ) -> None:
        """``queues`` name the worker on the charts, where they differ from those that it serves."""
        queues = info.queues() if queues is None else queues
        self._supervisor = supervisor = supervisor_of(self._framework, self._attempts, queues)
        self.is_stopping = False
        duty = Duty(supervisor, is_worker=True)
        restart(duty, worker=info, worker_name=info.name, is_pool_child=False)
        own = runtime()
        own.add_item(*format_1.take_crashes(own.folder, own.collector.key, supervisor))
        if has_reporter and has_insights():
            from histostore.fleet import Reporter  # here, to keep psutil out of other workers

            workers: Any = info.children if info.has_pool and info.children else "self"
            crashes: Any = "told" if tells_of_children else "abrupt"
            self._reporter = Reporter(
                supervisor.name, queues=supervisor.queue_group, workers=workers, crashes=crashes
            )
            self._reporter.start()

    @guarded
    def stopping(self) -> None:
        """Say that a stop was asked for, so that no end is a crash. Safe in a signal handler."""
        if self._supervisor is not None:
            self.is_stopping = True
            runtime().write_exit_reason(SHUTDOWN)
            for path in filter(files.is_locked, _journals_of_children()):
                reader.note(path, {}, SHUTDOWN)

    def before(self, handler: Any) -> Any:
        """Return a framework's function for stopping, with ``stopping`` called ahead of it."""

        @functools.wraps(handler)
        def call(*args: Any, **kwargs: Any) -> Any:
            self.stopping()
            return handler(*args, **kwargs)

        return call

    @guarded
    def stop(self, reason: str = SHUTDOWN) -> None:
        """Say why the worker ends, unless a stop was asked for, and send all that is left."""
        if self._supervisor is not None:
            runtime().write_exit_reason(reason)
            stop_declaring()
            reporter, self._reporter, self._supervisor = self._reporter, None, None
            if reporter is not None:
                reporter.stop()
            runtime().finish()
            LASTING.role = replace(LASTING.role, worker=None)  # the process may go on

    @guarded
    def child_ended(
        self,
        pid: int,
        reason: str | None,
        *,
        job: Job | None = None,
        outcome: str = "failure",
        signal: int = 0,
        memory_bytes: int = 0,
    ) -> None:
        """Tell the collector how a child ended. A reason that the child gave itself stands.

        ``job`` is what the framework had handed it, and ``outcome`` what becomes of that. With no
        reason, the end is a crash if a job was running.
        """
        if self._supervisor is None:
            return
        reason = SHUTDOWN if self.is_stopping else reason
        told: dict[int, float] = {
            layout.DIED_AT: time.time(),
            layout.SIGNAL: signal,
            layout.MEMORY_BYTES: memory_bytes,
            layout.LOST_OUTCOME: layout.LOST_OUTCOMES.index(outcome),
            layout.IS_CLOSED: 1,  # its parent outlived it, so no grace period ran out
        }
        told = {cell: value for cell, value in told.items() if value}
        journals = _journals_of_children()
        named = reader.read_all(path for path in journals if _is_named_for(path, pid))
        statuses = [each for each in named if each.pid == pid]
        if reason is None:
            reason = CRASHED if any(each.jobs for each in statuses) else SHUTDOWN
        has_not_begun = job and not any(_knows(each, job) for each in statuses)
        if not statuses or has_not_begun:
            # It has no journal, or died before the job's run began.
            own = runtime()
            cells = {**told, layout.REASON: layout.reason_cell(reason)}
            status = Status(cells=cells, identity=own.journal.identity, jobs=(job,) if job else ())
            ending = endings.restart(self._supervisor, reason, [status])
            own.add_item(*endings.lost_jobs(status), *ending)
            told[layout.IS_END_RECORDED] = 1
        for status in statuses:
            reader.note(status.path, {**told, layout.AWAITS_PARENT: 0}, reason)
        if len(journals) % _JOURNALS_BEFORE_COLLECTING == 0 and journals:
            runtime().sender.wake()  # children that run one job each could fill the folder


@guarded
def start_child(
    worker_name: str | None,
    *,
    runs_one_job: bool,
    awaits_parent: bool,
    memory_limit_bytes: int | None = None,
    store_key: str | None = None,
) -> None:
    """Say that this process runs jobs for its parent, and whether that calls ``child_ended``."""
    restart(
        Duty(is_worker=True, awaits_parent=awaits_parent),
        worker_name=worker_name,
        is_pool_child=True,
        runs_one_job=runs_one_job,
        memory_limit_bytes=memory_limit_bytes,
        store_key=store_key,
    )
    runtime().start()


@guarded
def stop_child(reason: str | None = None) -> None:
    """For a child that leaves through ``os._exit``. Its parent sends what it has recorded."""
    if reason is not None:
        runtime().write_exit_reason(reason)
    runtime().finish()


def supervisor_of(framework: str, attempts: Attempts, queues: Iterable[str]) -> Supervisor:
    """By default a worker is named after what it serves, as in ``celery:default,mail``."""
    shared = _shared_queues(queues)
    default_name = f"{framework}:{','.join(shared)}"[:MAX_NAME_LENGTH] if shared else framework
    return Supervisor.of(attempts.supervisor or default_name, shared)


def command_pid() -> int:
    """Return the process that people started, for a command that uses multiprocessing."""
    return starter_pid() if multiprocessing.parent_process() else os.getpid()


def worker_name(framework: str, pid: int | None = None) -> str:
    return f"{framework}@{socket.gethostname()}:{pid or os.getpid()}"


def _is_named_for(path: str, child_pid: int) -> bool:
    """A journal that this process has lent is named for this process."""
    return any(f"-{pid}-of-" in os.path.basename(path) for pid in (child_pid, os.getpid()))


def _knows(status: Status, job: Job) -> bool:
    return bool(status.jobs) or status.last_job_id == job.job_id


def _journals_of_children() -> list[str]:
    return reader.journals_in(runtime().folder, of_parent=os.getpid())


def _shared_queues(queues: Iterable[str]) -> list[str]:
    """Sort the queues, without those named after this host: they change with every machine."""
    host = socket.gethostname().partition(".")[0]
    # One of many hosts has a number or an id. A plain word, such as "mail", names queues too.
    if not re.search(r"\d", host):
        return sorted(set(queues))
    names_this_host = re.compile(rf"(?<![a-z0-9]){re.escape(host)}(?![a-z0-9])", re.IGNORECASE)
    return sorted({queue for queue in queues if not names_this_host.search(queue)})
