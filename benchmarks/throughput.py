"""No-op jobs a second in each framework's real worker, with histostore and without."""

import compileall
import contextlib
import functools
import os
import signal
import sqlite3
import statistics
import subprocess
import sys
import tempfile

import psutil
import redis

import histostore
from benchmarks.measuring import Figure
from histostore.journal.files import directory
from tests.support.waiting import wait_until

APP = "benchmarks.no_op_app"
# Each has one process for jobs, and logs none of them.
COMMANDS = {
    "celery": f"celery -A {APP} worker -c 1 -l ERROR --without-mingle --without-gossip",
    "rq": "rq.cli worker --quiet",
    "dramatiq": f"dramatiq {APP} --processes 1 --threads 1",
    "huey": f"huey.bin.huey_consumer {APP}.app --quiet",
    "arq": f"arq {APP}.app --custom-log-dict {APP}.LOGGING_OFF",
    "taskiq": f"taskiq worker {APP}:app --workers 1 --log-level ERROR",
    "django": "django db_worker --verbosity 0 --interval 0.25 --no-startup-delay --no-reload",
}
# Short, so that both sides of a round meet the same load on the machine.
JOBS_PER_BURST = dict.fromkeys(COMMANDS, 200) | {"rq": 10, "django": 30}
ROUNDS = 20
# Two processes of the same program differ by a few percent, so each side has several.
WORKERS_PER_SIDE = 3
SIDES = {"bare": None, "default settings": {}, "insights on": {"HISTOSTORE_INSIGHTS": "true"}}


class Worker(contextlib.ExitStack):
    """A worker with a Redis database of its own, and a saved burst that can be replayed to it."""

    def __init__(self, server, number, framework, settings):
        super().__init__()
        url = f"redis://127.0.0.1:{server.port}/{number}"
        self._client = redis.Redis.from_url(url)
        self._database = None
        env = {"BENCHMARK_FRAMEWORK": framework, "BENCHMARK_BROKER_URL": url, "RQ_REDIS_URL": url}
        if framework == "django":
            self._database = f"{self.enter_context(tempfile.TemporaryDirectory())}/tasks.sqlite"
            env |= {"BENCHMARK_DATABASE": self._database, "DJANGO_SETTINGS_MODULE": APP}
        if settings is not None:
            env |= settings | {"HISTOSTORE_URL": server.url}
            # A killed worker leaves its journal, which a later server on this port would be sent.
            env["TMPDIR"] = self.enter_context(tempfile.TemporaryDirectory(dir=directory()))
            env["RQ_WORKER_CLASS"] = "histostore.integrations.rq.Worker"
        env = os.environ | env
        python = [env.get(f"BENCHMARK_{framework.upper()}_PYTHON", sys.executable), "-W", "ignore"]
        send = f"from {APP} import send_burst; send_burst({JOBS_PER_BURST[framework]})"
        subprocess.run([*python, "-c", send], env=env, check=True)
        self._keys = self._client.keys()
        for key in self._keys:
            self._client.copy(key, b"saved:" + key)
        self._log = log = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [*python, "-m", *COMMANDS[framework].split()]
        self._process = psutil.Popen(
            command, env=env, stdout=log, stderr=log, start_new_session=True
        )
        self.callback(self._process.wait)
        self.callback(os.killpg, self._process.pid, signal.SIGKILL)

    def run_burst(self):
        """Return its seconds by the clock, and the CPU time that the worker spent meanwhile."""
        cpu_before = self._cpu_seconds()
        self._replay()
        return self.wait_for_burst(), self._cpu_seconds() - cpu_before

    def _replay(self):
        """The whole burst arrives at once, so no producer competes for the cores."""
        if self._database is not None:
            with contextlib.closing(sqlite3.connect(self._database, timeout=60)) as tasks, tasks:
                tasks.execute(
                    "UPDATE django_tasks_database_dbtaskresult SET status='READY', worker_ids='[]'"
                )
        with self._client.pipeline() as pipeline:
            for key in self._keys:
                pipeline.copy(b"saved:" + key, key, replace=True)
            pipeline.execute()

    def wait_for_burst(self):
        """Return the seconds from its first job to its last, without an idle worker's polling."""
        times = []
        while len(times) < 2:
            if popped := self._client.blpop("times", timeout=2):
                times.append(float(popped[1]))
            elif self._process.poll() is not None:
                self._log.seek(0)
                raise RuntimeError(f"the worker ended:\n{self._log.read()}")
        return times[1] - times[0]

    def _cpu_seconds(self):
        """With that of the children that have ended, such as RQ's horses."""
        seconds = 0.0
        for process in (self._process, *self._process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
        return seconds


def no_op_jobs(framework, server):
    # As pip does. Compiling at import leaves holes in the heap, for which each fork then pays.
    compileall.compile_dir(os.path.dirname(histostore.__file__), quiet=1)
    size, sides = JOBS_PER_BURST[framework], list(SIDES) * WORKERS_PER_SIDE
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(server, number, framework, SIDES[side]))
            for number, side in enumerate(sides, 1)
        ]

        for worker in workers:
            worker.wait_for_burst()  # the one that was saved
        rounds = [[worker.run_burst() for worker in workers] for _ in range(1 + ROUNDS)]
        executions = (len(workers) - WORKERS_PER_SIDE) * (2 + ROUNDS) * size
        metrics = histostore.Metrics(server.url)
        wait_until(
            lambda: sum(queue.successes for queue in metrics.queues().queues) == executions,
            f"{executions:,} runs to be stored",
        )

    count = len(SIDES)
    bursts, cpu_seconds = zip(*(burst for each in rounds[1:] for burst in each), strict=True)
    cpu_us = [seconds / size * 1e6 for seconds in cpu_seconds]
    bare = bursts[::count]
    bare_rate = (size - 1) / statistics.median(bare)
    for position, side in list(enumerate(SIDES))[1:]:
        # Each burst against its bare neighbour: a slow spell of the machine slows both.
        ratios = [b / ours for b, ours in zip(bare, bursts[position::count], strict=True)]
        rate = bare_rate * statistics.median(ratios)
        is_default = side == "default settings"
        target = (0.92 if framework == "rq" else 0.95) if is_default else None
        yield Figure(f"no-op jobs, {side}", rate, "a second", bare_rate, at_least=target)
        ours_cpu, bare_cpu = (statistics.mean(cpu_us[start::count]) for start in (position, 0))
        most = 1.1 if is_default and framework == "rq" else None
        yield Figure(f"CPU of the worker for each job, {side}", ours_cpu, "µs", bare_cpu, most)


celery, rq, dramatiq, huey, arq, taskiq, django = (
    functools.partial(no_op_jobs, framework) for framework in COMMANDS
)
