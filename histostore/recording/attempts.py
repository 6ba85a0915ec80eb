"""What every integration's jobs have in common: their names, and how their ends count."""

import fnmatch
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import time
from typing import Any

from histostore.errors import NotRegistered
from histostore.journal import reader
from histostore.journal.checks import LONGEST_SECONDS, check_job_id, check_tenant
from histostore.journal.errors import JOB_CODES, clean, note_function
from histostore.journal.records import details_of
from histostore.names import MAX_NAME_LENGTH, check_name
from histostore.process.runtime import PROCESS, runtime
from histostore.recording.extras import Extras
from histostore.recording.run import Run, UnrecordedRun, current
from histostore.storage.schema.job_tables import UNSTAMPED
from histostore.storage.schema.tables import Event

log = logging.getLogger("histostore")

# Stands for a job class or a queue that the framework does not tell.
UNKNOWN = reader.UNKNOWN

# The option ``name``: given a job's usual name, args and kwargs, another name or None.
Namer = Callable[[str, tuple[Any, ...], dict[str, Any]], str | None]
# The option ``tenant``: given the same, whom the job is for, or None.
TenantFinder = Callable[[str, tuple[Any, ...], dict[str, Any]], object]
Arguments = tuple[Sequence[Any] | None, Mapping[str, Any] | None]
# What a message says of its job, in the order in which ``Attempts`` takes it: the usual name, the
# queue, the id, when it was due, the schedule that sent it, and its args and kwargs, if known.
Facts = tuple[str, str | None, object, float | None, str | None, Arguments | None]


class Attempts:
    """The options of one ``instrument`` call, and the way in for its jobs.

    An ignored job is never counted, however it ends. It still occupies its process: other jobs
    overlap it, a ``track`` inside it is a step of it, and a crash during it names it.
    """

    def __init__(self) -> None:
        self.supervisor: str | None = None
        self._ignored: re.Pattern[str] | None = None
        self.namer: Namer | None = None
        self._find_tenant: TenantFinder | None = None
        self._warned_of: set[str] = set()
        # A minute, and the classes noted in it.
        self._unstamped: tuple[float, set[str]] = 0, set()

    def set_options(
        self,
        supervisor: str | None,
        ignore: str | Iterable[str] | None,
        name: Namer | None = None,
        tenant: TenantFinder | None = None,
    ) -> None:
        """Change the options that are given. ``ignore`` is shell-style patterns, or just one."""
        if supervisor is not None:
            self.supervisor = check_name(supervisor, "supervisor")
        for option, given in ("name", name), ("tenant", tenant):
            if given is not None and not callable(given):
                message = f"{option} takes a function of (job_class, args, kwargs), not {given!r}"
                raise TypeError(message)
        self.namer, self._find_tenant = name or self.namer, tenant or self._find_tenant
        if ignore is not None:
            patterns = [ignore] if isinstance(ignore, str) else list(ignore)
            for pattern in patterns:
                if not isinstance(pattern, str):
                    raise TypeError(
                        f"ignore takes name patterns such as 'reports.*', not {pattern!r}"
                    )
            # A name such as "sync[eu]" is meant literally too.
            forms = [form(each) for each in patterns for form in (re.escape, fnmatch.translate)]
            self._ignored = re.compile("|".join(forms)) if forms else None

    def is_ignored(self, job_class: str) -> bool:
        return self._ignored is not None and self._ignored.fullmatch(job_class) is not None

    def name_of(self, job_class: str, arguments: Arguments | None) -> str:
        """Apply the option ``name``."""
        return self._ask("name", self.namer, _check_name, job_class, arguments) or job_class

    def _name_and_tenant(self, job_class: str, arguments: Arguments | None) -> tuple[str, Any]:
        tenant = self._ask("tenant", self._find_tenant, check_tenant, job_class, arguments)
        return self.name_of(job_class, arguments), tenant

    def _ask(
        self,
        option: str,
        function: TenantFinder | None,
        check: Callable[[object], str | None],
        job_class: str,
        arguments: Arguments | None,
    ) -> str | None:
        if function is None or arguments is None or self.is_ignored(job_class):
            return None
        try:
            # Copies, so that a pop() in there does not take an argument from the job.
            answer = function(job_class, tuple(arguments[0] or ()), dict(arguments[1] or {}))
            return None if answer is None else check(answer)
        except Exception:
            if option not in self._warned_of:
                self._warned_of.add(option)
                message = "histostore's %s option failed for %r; such jobs are counted without it"
                log.warning(message, option, job_class, exc_info=True)
            return None

    def begin(
        self,
        job_class: str,
        queue: str | None,
        job_id: object,
        due_at: float | None,
        schedule: str | None = None,
        arguments: Arguments | None = None,
        function: object = None,
    ) -> Run:
        """Start a job's run.

        A `due_at` of None tells ``doctor`` that the producer did not stamp the job; NaN is a wait
        that is unknown for another reason. A ``track`` that has the job's name, or is on its
        `function`, is this run too.
        """
        tenant = None
        if self.namer is not None or self._find_tenant is not None:
            job_class, tenant = self._name_and_tenant(job_class, arguments)
        if due_at is None:
            self._note_unstamped(job_class)
        run, job_id = Run(), None if job_id is None else check_job_id(job_id)
        run.job_class, run.queue = job_class[:MAX_NAME_LENGTH], (queue or UNKNOWN)[:MAX_NAME_LENGTH]
        run._starts, wait = 0, _wait_seconds(due_at, time())
        if self._ignored is not None and self.is_ignored(job_class):
            run._extras = Extras(wait, job_id, tenant, ())
            run._start().ignore()
            return run
        if function is not None and job_class not in JOB_CODES:
            note_function(run.job_class, function)
        run._extras = Extras(wait, job_id, tenant, (job_class, function), schedule)
        return run._start()

    def begin_inline(
        self, job_class: str, queue: str | None, arguments: Arguments | None
    ) -> Run | None:
        """For a job that is called in place, or with recording off. Only ``capture()`` sees it.

        Elsewhere it gets a run that records nothing, so that ``current()`` works inside it.
        """
        if (own := PROCESS.get("runtime")) and own.on_run:
            return self.begin(job_class, queue, None, math.nan, None, arguments)
        return None if current() else UnrecordedRun(self.name_of(job_class, arguments), queue)

    def _note_unstamped(self, job_class: str) -> None:
        now = time()
        minute, noted = self._unstamped
        if now // 60 != minute:
            self._unstamped = minute, noted = now // 60, set[str]()
        if job_class not in noted and len(noted) < UNSTAMPED.cap_per_hour:
            noted.add(job_class)
            if not self.is_ignored(job_class):
                runtime().add_item(Event(UNSTAMPED, now, clean(job_class, MAX_NAME_LENGTH)))

    def record_ended(
        self,
        job_class: str,
        queue: str | None,
        job_id: object = None,
        due_at: float | None = None,
        schedule: str | None = None,
        arguments: Arguments | None = None,
        *,
        outcome: str = "failure",
        error: BaseException | None = None,
        seconds: float = 0.0,
    ) -> None:
        """Record an attempt that had no run here: it ended in another process, or never began.

        One that was dropped, because it had expired or was revoked or locked out, is ``skipped``.
        """
        job = self.job(job_class, queue, job_id, due_at, schedule, arguments)
        if not job.is_ignored:
            own, seconds = runtime(), min(max(seconds, 0.0), LONGEST_SECONDS)
            wait = _wait_seconds(due_at, time() - seconds)
            failure = own.describe(job.job_class, outcome, error)
            details = details_of(wait, job.job_id, job.tenant, failure)
            own.add_run(job.job_class, job.queue, outcome, 0.0, seconds, time(), details, schedule)

    def record_unregistered(
        self,
        job_class: object,
        queue: str | None,
        job_id: object,
        due_at: float | None = None,
        schedule: str | None = None,
        arguments: object = None,
    ) -> None:
        """Count a failure for a message that names no job of this worker's, or none at all."""
        name = job_class if isinstance(job_class, str) and job_class.strip() else UNKNOWN
        self.record_ended(name, queue, job_id, due_at, schedule, error=NotRegistered())

    def job(
        self,
        job_class: str,
        queue: str | None,
        job_id: object,
        due_at: float | None = None,
        schedule: str | None = None,
        arguments: Arguments | None = None,
    ) -> reader.Job:
        """Describe a job that another process was given."""
        name, tenant = self._name_and_tenant(job_class, arguments)
        names = clean(name, MAX_NAME_LENGTH), clean(queue or UNKNOWN, MAX_NAME_LENGTH)
        job_id = None if job_id is None else check_job_id(job_id)
        return reader.Job(*names, self.is_ignored(name), job_id=job_id, tenant=tenant)


def _check_name(name: object) -> str:
    return check_name(name[:MAX_NAME_LENGTH] if isinstance(name, str) else name, "a name")


def outcome_of(*, failed: bool, runs_again: bool) -> str:
    """An attempt that the framework repeats is a retry, whether or not it raised."""
    return "retry" if runs_again else "failure" if failed else "success"


def finish_attempt(run: Run, outcome: str, error: BaseException | None, signals: Any) -> None:
    """A job raises one of a framework's `signals` to be run again, or not at all.

    It stands for the error that was being handled. Where there was none, a retry is expected.
    """
    if error is not None and isinstance(error, signals):
        error = error.__context__ or error
    run.extras.is_expected |= outcome == "retry" and isinstance(error, signals)
    run.finish(outcome, error=error)


def _wait_seconds(due_at: float | None, started_at: float) -> float | None:
    """An absurd stamp costs a run only its wait."""
    if (
        due_at is None
        or not -LONGEST_SECONDS <= (seconds := started_at - due_at) <= LONGEST_SECONDS
    ):
        return None
    return seconds if seconds > 0.0 else 0.0
