"""The jobs and worker classes that the RQ tests run."""

import asyncio
import os
import signal
import sys
import time

import rq

import histostore
from histostore.integrations import rq as integration
from histostore.process.runtime import runtime
from tests.integrations import workloads


def nap(seconds=0.0):
    time.sleep(seconds)


async def nap_async():
    await asyncio.sleep(0)


def fail():
    raise RuntimeError("as the test asked")


def fail_every_time():
    fail()


def ask_for_retry():
    return rq.Retry(max=2)


def leave():
    sys.exit(3)


def overrun():
    time.sleep(60)


def succeed_before_bad_callback():
    pass


def succeed_before_slow_callback():
    pass


def bad_callback(*_):
    fail()


def slow_callback(*_):
    time.sleep(1)


def die(number):
    os.kill(os.getpid(), number)


def vanish():
    os._exit(0)


def burn(cpu_seconds):
    workloads.burn(cpu_seconds)


def spike(megabytes):
    workloads.spike(megabytes)


def leak(kilobytes):
    workloads.leak(kilobytes)


def hold(folder):
    workloads.hold(folder)


def hold_through_timeout(folder):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    workloads.hold(folder)


def spike_before_inner_step():
    workloads.spike(100)
    with histostore.track("inner step"):
        pass


def reuse_descriptors(path):
    """Do as code that daemonises does: put files of its own under the numbers it inherited."""
    own = os.open(path, os.O_WRONLY | os.O_CREAT)
    for name in os.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{name}"
        if int(name) > 2 and os.path.islink(link) and os.readlink(link).startswith("pipe:"):
            os.dup2(own, int(name))


def list_environment():
    return sorted(os.environ)


class Invoice:
    def send(self):
        pass

    @classmethod
    def purge(cls):
        pass


class Newsletter:
    def send(self):
        pass

    def __call__(self):
        pass


class Unreadable:
    def __reduce__(self):
        return fail, ()


class Billing(integration.Worker):
    supervisor = "billing"
    ignore = ("*.nap", "*.Invoice.*")


class SimpleBilling(integration.SimpleWorker):
    supervisor, ignore = Billing.supervisor, Billing.ignore


class IgnoresHold(integration.Worker):
    ignore = "*.hold"


class SimpleIgnoresHold(integration.SimpleWorker):
    ignore = "*.hold"


class SlowToUnsubscribe(integration.Worker):
    """Gives the pub/sub thread time to go back to sleep."""

    def subscribe(self):
        super().subscribe()
        unsubscribe = self.pubsub.unsubscribe
        self.pubsub.unsubscribe = lambda: (unsubscribe(), time.sleep(0.5))


class MixedTwice(integration.Worker, integration.WorkerMixin):
    pass


class Mixed(integration.WorkerMixin, rq.Worker):
    pass


class OnlyRecording(integration.Worker):
    """Reads no queues and no schedules, which a worker begins after its first second."""

    def work(self, **options):
        from unittest.mock import patch

        with (
            patch("histostore.process.queue_sampler.QueueSampler.start"),
            patch("histostore.integrations.rq.schedules.RqSchedules.start"),
        ):
            return super().work(**options)


class Faulty(integration.Worker):
    """Meets a fault in the integration on every job."""

    def work(self, **options):
        sys.modules["histostore.integrations.rq.horses"].Lender.lend = bad_record
        return super().work(**options)


def bad_record(*_):
    fail()


def name_by_profile_rate(job_class, args, kwargs):
    return f"{job_class} at {runtime().settings.profile_rate:g}"


class Naming:
    def name(self, job_class, args, kwargs):
        return f"{job_class} {kwargs['seconds']}" if kwargs else None


class NamingWorker(Naming, integration.Worker):
    pass


class NamingSimpleWorker(Naming, integration.SimpleWorker):
    pass


class NamingSpawnWorker(Naming, integration.SpawnWorker):
    pass


def fail_to_report(*_):
    raise ConnectionError("nobody to tell")
