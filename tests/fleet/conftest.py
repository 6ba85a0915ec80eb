import json
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import histostore
from histostore.fleet import Reporter
from histostore.query.fleet import latest_usage
from tests.support.waiting import wait_until

MB = 1 << 20
IDLE = "idle()"


def in_job(job_class, code=IDLE):
    return f"with histostore.track({job_class!r}, queue='mail'): {code}"


def wait_until_seen(stored, workers, memory_bytes=0):
    def is_seen():
        usages = latest_usage(stored.metrics._store.snapshot())
        return any(u.workers == workers and u.memory_bytes >= memory_bytes for u in usages)

    wait_until(is_seen, f"a sample with {workers} workers")


class Supervisor:
    """A real supervisor process, whose workers run the code that a test gives them."""

    def __init__(self, env, mailboxes):
        self.folder = Path(env["TMPDIR"])
        self._mailboxes = mailboxes
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("supervisor_program.py"), mailboxes],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.pid = self.process.pid
        self.run_here("pass")

    def spawn(self, code, *replacements):
        """Start a worker. When it ends, the next of the replacements takes its place."""
        return self._order({"codes": [code, *replacements]})

    def spawn_ready(self, code=IDLE, *replacements):
        pid = self.spawn(code, *replacements)
        self.word_from(pid)
        return pid

    def run_here(self, code):
        self._order({"here": code})

    def word_from(self, pid, number=0):
        """Wait for what a worker passes to say()."""
        mailbox = self._mailboxes / str(pid)
        wait_until(
            lambda: mailbox.exists() and mailbox.read_text().count("\n") > number,
            f"word from worker {pid}",
        )
        return json.loads(mailbox.read_text().splitlines()[number])

    def wait_for_ready_workers(self, count):
        wait_until(lambda: len(list(self._mailboxes.iterdir())) >= count, f"{count} workers")

    def files(self, kind=""):
        return [path for path in self.folder.iterdir() if kind in path.name]

    def kill_all(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self):
        self.kill_all()
        self.process.communicate()

    def _order(self, order):
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())


class Stored:
    """What has reached Redis."""

    def __init__(self, metrics):
        self.metrics = metrics

    def restarts(self):
        assert histostore.flush(30)
        return self.metrics.restarts(period="1h")

    def reasons(self):
        counts = Counter()
        for each in self.restarts().counts:
            counts[each.reason] += each.count
        return counts

    def only_restart(self):
        wait_until(lambda: self.restarts().recent, "a restart")
        [restart] = self.restarts().recent
        return restart

    def failures(self):
        assert histostore.flush(30)
        return {job.job_class: job.failures for job in self.metrics.jobs().jobs if job.failures}

    def points(self):
        assert histostore.flush(30)
        return [p for p in self.metrics.fleet(period="1h").points if p.memory_bytes is not None]


@pytest.fixture
def stored(configure):
    configure(insights=True, sample_interval=0.1, flush_interval=0.2)
    return Stored(histostore.Metrics())


@pytest.fixture
def start_supervisor(worker_env, tmp_path_factory):
    with ExitStack() as stack:

        def start(**env):
            env = {**worker_env, "HISTOSTORE_INSIGHTS": "true", **env}
            supervisor = Supervisor(env, tmp_path_factory.mktemp("mailboxes"))
            stack.callback(supervisor.close)
            return supervisor

        yield start


@pytest.fixture
def supervisor(start_supervisor):
    return start_supervisor()


@pytest.fixture
def watch(stored, supervisor, tmp_path, monkeypatch):
    """Start a reporter for the supervisor, from a process with another TMPDIR than it has."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with ExitStack() as stack:

        def start(**options):
            options = {"pid": supervisor.pid, "queues": ["mail"], **options}
            return stack.enter_context(Reporter("pool", **options))

        yield start
