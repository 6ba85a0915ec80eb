"""One day in the life of a real worker, the same for every pool.

What all integrations promise is asserted. What differs is noted, and must be the pool's row in
docs/frameworks.rst.
"""

import re
import time
from importlib.metadata import distributions

import pytest
from docutils import core, nodes

import histostore
from tests.integrations.conformance.jobs import QUEUE
from tests.integrations.conformance.pools import POOLS
from tests.integrations.figures import DOCS
from tests.support.now import functions_of, now_when, queue_in
from tests.support.waiting import wait_until


def documented_rows():
    page = core.publish_doctree((DOCS / "frameworks.rst").read_text())
    table = next(t for t in page.findall(nodes.table) if "figures-by-pool" in t["ids"])
    head, *rows = ([cell.astext() for cell in row] for row in table.findall(nodes.row))
    return {row[0]: dict(zip(head[1:], row[1:], strict=True)) for row in rows}


def last_word(name):
    return re.split("[.:]", name)[-1]


class Day:
    def __init__(self, pool, deployment):
        self.pool = pool
        self.deployment = deployment
        self.metrics = histostore.Metrics()
        self.row = {}
        # Successes, failures, retries and skips, of all that has been sent so far.
        self.expected = {}
        self.produce = deployment.producer(pool.app, IS_BARE="true")

    def expect(self, name, *counts):
        before = self.expected.get(name, (0, 0, 0, 0))
        self.expected[name] = tuple(map(sum, zip(before, counts, strict=True)))

    def send(self, name, *args):
        return self.produce(f"send(*{(name, *args)})")

    def send_success(self, name, *args):
        self.expect(name, 1, 0, 0, 0)
        return self.send(name, *args)

    def send_if_possible(self, kind):
        is_possible = self.produce(f"'send_{kind}' in globals()")
        if is_possible:
            self.produce(f"send_{kind}()")
        return is_possible

    def jobs(self):
        jobs = self.metrics.jobs(queue=QUEUE).jobs
        assert len({last_word(job.job_class) for job in jobs}) == len(jobs), jobs
        return {last_word(job.job_class): job for job in jobs}

    def counts(self):
        jobs = self.jobs().items()
        return {name: (j.successes, j.failures, j.retries, j.skipped or 0) for name, j in jobs}

    def wait_for_counts(self):
        total = sum(map(sum, self.expected.values()))
        try:
            wait_until(lambda: sum(map(sum, self.counts().values())) >= total, "the runs", 90)
        finally:
            assert self.counts() == self.expected

    def errors(self):
        return {last_word(error.job_class): error for error in self.metrics.errors().errors}

    def start_worker(self):
        self.worker = self.deployment.worker(self.pool.command)

    def count_each_kind_of_job_once(self):
        self.send_success("unstamped")
        self.produce("instrument_app()")
        sent_at = time.time()
        self.send_success("succeed")
        self.send_success("tracked")
        self.send("ignored")
        self.send("wrapper", "mail")
        self.expect("mail", 1, 0, 0, 0)
        failed_id = self.send("fail")
        self.expect("fail", 0, 1, 0, 0)
        self.produce("send_unregistered()")
        self.expect("removed", 0, 1, 0, 0)
        if retries := self.send_if_possible("retried"):
            self.expect("flaky", 0, 1, 1, 0)
        if skips := self.send_if_possible("dropped"):
            self.expect("dropped", 0, 0, 0, 1)
        self.schedules = self.send_if_possible("later")
        least_wait_seconds = time.time() - sent_at

        self.start_worker()
        self.wait_for_counts()

        assert [(t.tenant, t.executions) for t in self.metrics.tenants().tenants] == [
            ("mail ltd", 1)
        ]
        jobs, errors = self.jobs(), self.errors()
        assert least_wait_seconds < jobs["succeed"].mean_wait_seconds < time.time() - sent_at
        assert (errors["fail"].error_type, errors["fail"].location.function) == (
            "ValueError",
            "fail",
        )
        logged = {name: job.logged_errors for name, job in jobs.items() if job.logged_errors}
        assert (logged, errors["unstamped"].location.function) == ({"unstamped": 1}, "unstamped")
        assert errors["fail"].example.job_id == failed_id
        assert errors["removed"].error_type == "histostore.errors.NotRegistered"
        if retries:
            assert (errors["flaky"].error_type, errors["flaky"].count) == ("KeyError", 2)
        deploys = wait_until(lambda: self.metrics.deploys().deploys, "the release", 90)
        assert [deploy.label for deploy in deploys] == ["v1"]
        self.row["Wait"] = "yes" if jobs["unstamped"].mean_wait_seconds else "stamped"
        self.row["Retry"] = "yes" if retries else "no"
        self.row["Skipped"] = "yes" if skips else "no"

    def count_failures_outside_the_jobs_function(self):
        for kind in ("unstorable", "unreadable"):
            if error_type := self.produce(f"globals().get('send_{kind}', str)()"):
                self.expect(kind, 0, 1, 0, 0)
                self.wait_for_counts()
                assert last_word(self.errors()[kind].error_type) == error_type

    def measure_jobs_that_run_alone(self, has_heap):
        # A sample takes three runs in one of two processes, and is dropped if it meets a flush.
        for _ in range(100 if has_heap else 6):
            self.send_success("costly")
            self.wait_for_counts()
            if self.jobs()["costly"].heap_growth_bytes is not None:
                break

    def hold_a_slot(self, name):
        job_id = self.send("hold", name)
        wait_until((self.deployment.folder / name).exists, "the job to start", 90)
        return job_id

    def show_what_is_running_and_waiting(self):
        held_ids = [self.hold_a_slot("first")]
        if self.pool.slots > 1:
            for _ in range(2):  # one may be its process's first job, whose cost is left out
                self.send_success("overlapping")
                self.wait_for_counts()
            held_ids.append(self.hold_a_slot("second"))
        for _ in range(3):
            self.send("succeed")

        def is_complete(now):
            queue, stacks = queue_in(now, QUEUE), [functions_of(run) for run in now.running]
            has_stacks = len(stacks) == len(held_ids) and all("hold" in each for each in stacks)
            is_scheduled = not self.schedules or queue.scheduled == 1
            return has_stacks and is_scheduled and queue.depth == 3 and queue.oldest_age_seconds

        now = now_when(is_complete, "the held jobs and those behind them")
        [worker] = now.workers
        assert (worker.state, worker.pid, worker.queues) == ("alive", self.worker.pid, (QUEUE,))
        assert worker.slots == worker.busy == self.pool.slots
        assert [run.job_id for run in now.running] == held_ids
        assert queue_in(now, QUEUE).workers == 1
        self.row["Scheduled"] = "no" if queue_in(now, QUEUE).scheduled is None else "yes"

        def sampled_functions():
            places = self.metrics.profile(now.running[0].job_class).places
            return [place.via.function for place in places if place.via]

        wait_until(lambda: sampled_functions()[:1] == ["hold"], "most samples to be in hold", 90)
        (self.deployment.folder / "go").touch()
        self.expect("hold", len(held_ids), 0, 0, 0)
        self.expect("succeed", 3, 0, 0, 0)
        self.wait_for_counts()
        runs = sum(sum(counts[:3]) for counts in self.expected.values())
        now_when(lambda now: now.workers[0].executions == runs, "the worker's own count")

    def note_the_cost(self):
        jobs = self.jobs()
        alone, beside = jobs["costly"], jobs.get("overlapping", jobs["costly"])
        if alone.mean_cpu_seconds is not None:
            assert alone.mean_cpu_seconds >= 0.015
        memory = "yes" if beside.peak_memory_bytes else "alone"
        self.row["CPU"] = "yes" if alone.mean_cpu_seconds else "no"
        self.row["Peak"] = memory if alone.peak_memory_bytes else "no"
        self.row["Heap"] = "no" if alone.heap_growth_bytes is None else memory

    def record_a_crash(self):
        def restarts():
            return self.metrics.restarts().recent

        self.send("die")
        self.expect("die", 0, 1, 0, 0)
        wait_until(lambda: restarts() or self.worker.process.poll() is not None, "the crash", 90)
        self.row["Crash"] = "yes" if self.worker.process.poll() != -9 else "successor"
        if self.pool.framework == "dramatiq":
            self.worker.wait()  # it stops when one of its processes dies
        if self.worker.process.poll() is not None:
            self.start_worker()
        self.send_success("succeed")
        self.wait_for_counts()
        [restart] = wait_until(restarts, "the restart", 90)
        assert (restart.reason, last_word(restart.job_class)) == ("crashed", "die")
        assert self.errors()["die"].error_type == "histostore.errors.WorkerLost"

    def stop_in_good_order(self):
        pid = self.worker.pid
        now_when(lambda now: pid in [worker.pid for worker in now.workers], "the worker")
        wait_until(lambda: self.metrics.fleet().supervisors, "a fleet sample", 90)
        self.worker.stop()
        now_when(lambda now: pid not in [worker.pid for worker in now.workers], "it to leave")
        assert self.counts() == self.expected
        assert [each.queue for each in self.metrics.queues().queues] == [QUEUE]
        assert [each.supervisor for each in self.metrics.fleet().supervisors] == ["workers"]
        assert len(self.metrics.restarts().recent) == 1
        assert "histostore's" not in self.worker.log


def marks_of(name):
    is_old_spawn = name == "RQ SpawnWorker" and any(
        d.version < "3" for d in distributions(name="rq")
    )
    skip = pytest.mark.skipif(is_old_spawn, reason="RQ 2 spawns its own class, as rq.rst says")
    return [skip, pytest.mark.arq] if name == "arq" else [skip]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in POOLS])
def test_a_pool_keeps_the_common_promises_and_gives_the_figures_of_its_row(name, deployment):
    pool = POOLS[name]
    deployment.env |= pool.env | {
        "RQ_REDIS_URL": deployment.env["BROKER_URL"],
        "HISTOSTORE_FLUSH_INTERVAL": "0.1",
        "HISTOSTORE_HEAP_SAMPLING": "0.5",
        "HISTOSTORE_PROFILE_RATE": "50",
        "HISTOSTORE_RELEASE": "v1",
    }
    day = Day(pool, deployment)
    day.count_each_kind_of_job_once()
    day.measure_jobs_that_run_alone(has_heap=documented_rows()[name]["Heap"] != "no")
    day.show_what_is_running_and_waiting()
    day.note_the_cost()
    day.record_a_crash()
    day.count_failures_outside_the_jobs_function()
    day.stop_in_good_order()
    assert day.row == documented_rows()[name]


def test_the_table_has_no_other_rows():
    assert list(documented_rows()) == list(POOLS)
