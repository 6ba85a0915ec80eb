"""Translates the hooks of an RQ worker, which are its own methods."""

import contextlib
import inspect
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import redis
import rq.worker
from rq.job import Job

from histostore.integrations.common import between_jobs, call_around, guarded
from histostore.integrations.life_cycle import LifeCycle, stop_child
from histostore.integrations.rq.broker import RqBroker
from histostore.integrations.rq.horses import Horses
from histostore.integrations.rq.jobs import Attempt
from histostore.integrations.rq.schedules import RqSchedules
from histostore.process.live import WorkerInfo
from histostore.process.runtime import runtime
from histostore.reasons import CRASHED, SHUTDOWN
from histostore.recording.attempts import UNKNOWN, Attempts, TenantFinder
from histostore.recording.run import UnrecordedRun, watch_logged_errors

if TYPE_CHECKING:
    _Base = rq.worker.Worker
else:
    _Base = object


class WorkerMixin(_Base):
    """Adds recording to an RQ worker class: ``class Mine(WorkerMixin, rq.Worker)``.

    The options are class attributes, for the command line, and keywords of the constructor.

    Attributes:
        supervisor: The name on the fleet charts. By default, ``rq:`` and the queues.
        ignore: Shell-style patterns of job names that are not recorded.
        name: Given a job's usual name, args and kwargs, returns another name or None. A text
            is the worker's own name, as always in RQ.
        tenant: Given the same, returns the customer or account that the work is for, or None.
    """

    supervisor: str | None = None
    ignore: str | Iterable[str] | None = None
    tenant: TenantFinder | None = None

    def __init__(
        self,
        *args: Any,
        supervisor: str | None = None,
        ignore: str | Iterable[str] | None = None,
        tenant: TenantFinder | None = None,
        **kwargs: Any,
    ) -> None:
        namer: Any = kwargs.pop("name") if callable(kwargs.get("name")) else None
        # Read now, before RQ puts the worker's name in its place.
        own: Any = getattr(self, "name", None)
        # Mangled names, since this object also belongs to RQ and to the application's subclass.
        self.__attempts = attempts = Attempts()
        attempts.set_options(
            self.supervisor, self.ignore, own if callable(own) else None, self.tenant
        )
        attempts.set_options(supervisor, ignore, namer, tenant)
        self.__attempt: Attempt | None = None
        self.__life = LifeCycle("rq", attempts)
        self.__horses = Horses(self, attempts, self.__life)
        self.__horses.options = ignore, namer, tenant
        self.__schedules = RqSchedules(self, attempts)
        self.__is_recording = self.__has_lost_connection = False
        self.__jobs_left = math.inf
        super().__init__(*args, **kwargs)
        for method in ("dequeue_job_and_maintain_ttl", "heartbeat", "execute_job"):
            call_around(self, method, self.__notice_lost_connection)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        ahead = cls.__mro__[: cls.__mro__.index(WorkerMixin)]
        if any(base.__module__.startswith("rq.") for base in ahead):
            raise TypeError(
                f"{cls.__name__} would record nothing: list WorkerMixin before RQ's worker class"
            )

    def work(self, *args: Any, **kwargs: Any) -> bool:
        self.__start(args, kwargs)
        try:
            return super().work(*args, **kwargs)
        finally:
            self.__finish()  # RQ skips teardown when it fails to start

    def teardown(self) -> None:
        self.__finish()  # first, because RQ's own teardown can block on Redis
        super().teardown()  # type: ignore[no-untyped-call]

    def unsubscribe(self) -> None:
        # RQ wakes its pub/sub thread and then tells it to stop. A thread that is quicker than that
        # sleeps for another minute, which redis-py 8.2 waits out. Earlier ones take no timeout.
        if self.pubsub_thread is not None:
            with contextlib.suppress(TypeError):
                self.pubsub_thread.stop(timeout=0)
        super().unsubscribe()  # type: ignore[no-untyped-call]

    def handle_warm_shutdown_request(self) -> None:
        self.__life.stopping()
        super().handle_warm_shutdown_request()  # type: ignore[no-untyped-call]

    def execute_job(self, *args: Any, **kwargs: Any) -> None:
        super().execute_job(*args, **kwargs)
        self.__jobs_left -= 1

    def fork_work_horse(self, *args: Any, **kwargs: Any) -> None:
        if self.__is_recording:
            self.__schedules.refresh()
            self.__horses.expect()
        super().fork_work_horse(*args, **kwargs)

    def monitor_work_horse(self, job: Job, *args: Any, **kwargs: Any) -> None:
        try:
            super().monitor_work_horse(job, *args, **kwargs)
        finally:  # a cold shutdown leaves through here
            if self.__is_recording:
                self.__horses.settle(job)

    def wait_for_horse(self) -> Any:
        pid, status, usage = ending = super().wait_for_horse()
        if pid := pid or self.horse_pid:
            self.__horses.ending = pid, status or 0, usage
        return ending

    def handle_work_horse_killed(self, job: Job, retpid: Any, *args: Any, **kwargs: Any) -> None:
        # RQ passes no pid when it has killed the horse itself, for outliving the job's timeout.
        self.__horses.killed_reason = "timeout" if retpid is None else CRASHED
        super().handle_work_horse_killed(job, retpid, *args, **kwargs)  # type: ignore[no-untyped-call]

    def perform_job(self, job: Job, *args: Any, **kwargs: Any) -> bool:
        if not (self.__horses.become_horse() if self.is_horse else self.__is_recording):
            unrecorded = UnrecordedRun(UNKNOWN, job.origin)
            try:
                return super().perform_job(job, *args, **kwargs)
            finally:
                unrecorded.discard()
        if not self.is_horse:
            self.__schedules.refresh()
            between_jobs()  # RQ's time limit has not started yet
        attempt = self.__attempt = Attempt(job, self.__attempts, self.__schedules.schedule_of(job))
        went_well = None
        try:
            return (went_well := super().perform_job(job, *args, **kwargs))
        except BaseException as error:
            attempt.error = attempt.error or error
            raise
        finally:
            self.__attempt = None
            attempt.finish(went_well)
            if self.is_horse:
                stop_child()

    def handle_exception(self, job: Job, *exc_info: Any) -> None:
        if self.__attempt is not None:
            self.__attempt.error = self.__attempt.error or exc_info[1]
        super().handle_exception(job, *exc_info)

    def __notice_lost_connection(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """RQ's loop logs such an error and quits as if all were well, unless it gets over it."""
        self.__has_lost_connection = False
        try:
            return method(*args, **kwargs)
        except (redis.ConnectionError, redis.TimeoutError):
            self.__has_lost_connection = True
            raise

    @guarded
    def __start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not runtime().settings.enabled:
            return
        self.__is_recording, self.__has_lost_connection = True, False
        broker = RqBroker(self.connection, self.queue_names, self.queue_class, self.job_class)
        info = WorkerInfo(self.name, self.queue_names, lambda: 1, broker=broker)
        self.__life.start(replace(info, children=self.__horses.pids, has_pool=False))
        watch_logged_errors()  # or each horse would have to
        self.__schedules.start(broker.redis)
        given = inspect.signature(rq.worker.BaseWorker.work).bind(self, *args, **kwargs)
        self.__jobs_left = given.arguments.get("max_jobs") or math.inf

    def __finish(self) -> None:
        if self.__is_recording and not self.is_horse:
            self.__is_recording = False
            reason = "max_jobs" if self.__jobs_left <= 0 else SHUTDOWN
            self.__life.stop("lost_connection" if self.__has_lost_connection else reason)
