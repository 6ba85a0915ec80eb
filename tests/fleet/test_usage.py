import os
import shutil
import signal
import time
from types import SimpleNamespace

import psutil
import pytest

import histostore
from histostore.fleet import usage
from histostore.fleet.processes import ProcessTree
from histostore.query.fleet import latest_usage
from histostore.storage.schema.fleet_tables import FLEET
from histostore.storage.schema.tables import TREND_MINUTES
from tests.fleet.conftest import IDLE, MB
from tests.support.waiting import wait_until


@pytest.fixture
def clock(monkeypatch):
    """The reporter's wall clock, set to the start of a past minute so that a test fits one step."""
    clock = SimpleNamespace(offset=-1800 - time.time() % 60)
    clock.time = lambda: time.time() + clock.offset
    monkeypatch.setattr(usage, "time", clock)
    return clock


def booked(stored, field):
    assert histostore.flush(30)
    rows = stored.metrics._store.snapshot().read(
        FLEET, TREND_MINUTES, time.time() - 7200, time.time() + 7200
    )
    return int(rows.column(field).sum())


def wait_for_samples(stored, seconds):
    """Wait until that much more of a worker's time has been booked."""
    goal = booked(stored, "worker_ms") + seconds * 1000
    wait_until(lambda: booked(stored, "worker_ms") >= goal, f"{seconds} s of samples")


def resident(*pids):
    return sum(psutil.Process(pid).memory_info().rss for pid in pids)


def test_a_known_allocation_reads_as_itself_apart_from_the_supervisor(supervisor, watch, stored):
    plain = supervisor.spawn_ready()
    supervisor.spawn_ready("kept = hold(200); idle()")
    supervisor.run_here("leak = hold(100)")
    watch()
    wait_for_samples(stored, 1)

    for point in stored.points():
        assert point.memory_bytes == pytest.approx(200 * MB + 2 * resident(plain), abs=3 * MB)
        assert point.supervisor_memory_bytes == pytest.approx(resident(supervisor.pid), abs=MB)
        assert point.supervisor_memory_bytes > 100 * MB
        assert (point.workers, point.cpu_cores) == (2, 0)
    [usage] = latest_usage(stored.metrics._store.snapshot())
    assert usage.memory_bytes == pytest.approx(point.memory_bytes, abs=MB)


def test_one_busy_worker_reads_the_core_that_it_was_given(supervisor, watch, stored, clock):
    worker = psutil.Process(supervisor.spawn_ready("say('ready'); burn(600)"))
    reporter = watch()
    began, cpu_before = time.monotonic(), sum(worker.cpu_times()[:2])
    wait_for_samples(stored, 3)
    cores = (sum(worker.cpu_times()[:2]) - cpu_before) / (time.monotonic() - began)
    reporter.stop()

    # On an idle machine that is 1.0; on a busy one the worker gets less.
    assert 0.02 < cores < 1.05
    assert stored.points()[0].cpu_cores == pytest.approx(cores, rel=0.15, abs=0.02)


@pytest.mark.parametrize(
    "codes",
    [
        ["burn(0.04); os._exit(0)"] * 20,
        ["burn(0.4); os._exit(0)"] * 2,
        ["for _ in range(20): os.wait() if os.fork() else (burn(0.04), os._exit(0))\nos._exit(0)"],
    ],
    ids=["between samples", "across samples", "a worker's children"],
)
def test_the_cpu_of_workers_that_come_and_go_counts_once(supervisor, watch, stored, codes):
    reporter = watch()
    supervisor.spawn(*codes, IDLE)
    supervisor.wait_for_ready_workers(1)
    wait_for_samples(stored, 0.6)
    reporter.stop()

    spent = sum(psutil.Process(supervisor.pid).cpu_times()[2:4])
    assert spent > 0.75
    assert booked(stored, "cpu_us") / 1e6 == pytest.approx(spent, abs=0.1)


def test_cpu_from_before_the_watch_is_no_spike_when_the_worker_ends(supervisor, watch, stored):
    supervisor.spawn_ready()
    veteran = supervisor.spawn_ready("burn(0.6); idle()")
    reporter = watch()
    os.kill(veteran, signal.SIGKILL)
    supervisor.run_here("burn(0.3)")
    wait_for_samples(stored, 0.6)
    reporter.stop()
    assert booked(stored, "cpu_us") < 100_000


def test_a_worker_s_memory_includes_its_descendants(supervisor, watch, stored):
    worker = supervisor.spawn("if not os.fork(): kept = hold(100); idle()\ntime.sleep(600)")
    supervisor.wait_for_ready_workers(1)
    watch()
    wait_for_samples(stored, 0.3)

    [child] = psutil.Process(worker).children()
    assert stored.points()[-1].workers == 1
    assert stored.points()[-1].memory_bytes == pytest.approx(resident(worker, child.pid), abs=MB)


def test_a_listed_worker_counts_while_it_drains_and_an_unlisted_never(supervisor, watch, stored):
    listed = [supervisor.spawn_ready()]
    expected = resident(*listed)
    supervisor.spawn_ready("kept = hold(100); say('ready'); burn(600)")
    watch(workers=lambda: listed)
    listed.clear()
    wait_for_samples(stored, 0.5)

    assert stored.points()[-1].memory_bytes == pytest.approx(expected, abs=MB)
    assert booked(stored, "cpu_us") < 30_000


def test_a_process_that_is_its_own_worker_has_no_supervisor_memory(supervisor, watch, stored):
    watch(workers="self")
    wait_for_samples(stored, 0.3)
    point = stored.points()[-1]
    assert point.memory_bytes == pytest.approx(resident(supervisor.pid), abs=MB)
    assert point.supervisor_memory_bytes is None


def test_a_supervisor_without_workers_reads_zero_and_a_dead_one_nothing(supervisor, watch, stored):
    watch()
    assert wait_until(stored.points, "a sample")[0].memory_bytes == 0
    supervisor.kill_all()
    wait_until(lambda: not latest_usage(stored.metrics._store.snapshot()), "the samples to stop")


@pytest.mark.parametrize("jump_seconds", [-1, 600])
def test_a_clock_that_jumps_makes_no_spike(supervisor, watch, stored, clock, jump_seconds):
    held = resident(supervisor.spawn_ready())
    reporter = watch()
    wait_for_samples(stored, 1.5)
    clock.offset += jump_seconds
    wait_for_samples(stored, 0.5)
    reporter.stop()

    assert len(stored.points()) == (1 if jump_seconds < 0 else 2)
    assert max(point.memory_bytes for point in stored.points()) == pytest.approx(held, rel=0.02)


def test_a_reused_pid_is_a_new_worker_with_its_own_cpu(supervisor, tmp_path, monkeypatch):
    """No test can make the kernel reuse a pid, so copies of /proc files change places."""
    first = supervisor.spawn_ready("burn(0.5); idle()")
    second = supervisor.spawn_ready("burn(0.2); idle()")

    def show(pid, under):
        (tmp_path / str(under)).mkdir(exist_ok=True)
        for name in ("stat", "statm", "status", "cmdline"):
            shutil.copyfile(f"/proc/{pid}/{name}", tmp_path / str(under) / name)

    shutil.copyfile("/proc/stat", tmp_path / "stat")
    show(supervisor.pid, supervisor.pid)
    show(first, first)
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    tree = ProcessTree(psutil.Process(supervisor.pid), "children")
    before = tree.read()
    show(second, first)
    after = tree.read()

    assert len(after.workers) == 1
    assert before.workers.keys().isdisjoint(after.workers)
    assert after.cpu_seconds == pytest.approx(0.2, abs=0.05)
