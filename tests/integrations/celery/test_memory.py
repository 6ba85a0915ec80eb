"""Which task is named when children are recycled for their memory."""

import os
import signal
import subprocess
import sys

import pytest

from tests.conftest import PROJECT_ROOT

MB = 1 << 20
APP = "tests.integrations.celery.memory_app"


def start(site, limit_bytes=150 * MB):
    limit = f"--max-memory-per-child={limit_bytes // 1024}"
    return site.start(limit, app=APP, HISTOSTORE_HEAP_SAMPLING="1")


def only_suspect(site):
    [suspect] = site.wait_for("a suspect", lambda: site.metrics.restarts().suspects)
    return suspect


def test_the_heap_is_read_outside_a_tasks_time_limit(site, tmp_path):
    start(site)
    notes = tmp_path / "readings"
    site.send("note_readings", str(notes))
    site.send("innocent", times=5)
    site.wait_for("five tasks", lambda: site.counts().get("innocent") == (5, 0, 0))

    assert set(notes.read_text().split()) == {"outside"}


def test_a_brief_spike_is_named_with_its_peak(site):
    start(site)
    site.send("innocent", times=3)
    site.send("spikes")
    site.wait_for_restarts(1)

    [restart], suspect = site.metrics.restarts().recent, only_suspect(site)
    assert (restart.reason, restart.job_class) == ("memory", "spikes")
    assert 200 * MB < restart.memory_bytes < 300 * MB
    assert (suspect.job_class, suspect.cause) == ("spikes", "peak")
    assert suspect.memory_bytes == restart.memory_bytes


def test_a_task_that_leaks_and_raises_is_named_whichever_task_came_last(site):
    start(site)
    for _ in range(45):
        site.send("leaks", 3, True)
        site.send("innocent")
    site.wait_for_restarts(1)

    suspect = only_suspect(site)
    assert (suspect.job_class, suspect.cause) == ("leaks", "leak")
    assert 50 * MB < suspect.memory_bytes < 150 * MB
    assert site.job("leaks").heap_growth_bytes > 50 * MB


@pytest.mark.parametrize("brief_megabytes", [40, 25])
def test_a_slow_leak_is_named_before_the_task_that_tips_the_child_over(site, brief_megabytes):
    site.start("--max-memory-per-child=105000", app=APP)
    for _ in range(25):
        site.send("leaks", 0.4, times=8)
        site.send("takes", brief_megabytes)
    site.wait_for_restarts(2)
    site.wait_for("a restart in takes", lambda: ("memory", "takes", None) in site.restarts())

    restarts = site.metrics.restarts().recent
    # glibc keeps a freed block of under 32 MB. Then any allocation may be the one that tips.
    assert brief_megabytes < 32 or {each.job_class for each in restarts} == {"takes"}
    assert {(each.suspect.job_class, each.suspect.cause) for each in restarts} == {
        ("leaks", "leak")
    }


def test_a_leak_in_a_childs_first_task_is_named(site):
    start(site)
    site.send("leaks", 140)
    site.wait_for_restarts(1)

    suspect = only_suspect(site)
    assert (suspect.job_class, suspect.cause) == ("leaks", "leak")
    assert suspect.memory_bytes == pytest.approx(140 * MB, rel=0.05)


def test_a_limit_below_a_childs_own_size_names_nobody(site):
    start(site, limit_bytes=5 * MB)
    site.send("innocent", times=2)
    site.wait_for_restarts(2)

    assert site.restarts() == [("memory", None, None)] * 2
    assert site.metrics.restarts().suspects == ()


def test_a_child_that_is_killed_after_a_leak_names_the_leaker(site):
    worker = start(site, limit_bytes=1000 * MB)
    site.send("leaks", 10, times=10)
    site.send("innocent", times=3)
    site.wait_for_executions(13)
    os.kill(worker.children()[0].pid, signal.SIGKILL)

    suspect = only_suspect(site)
    assert (suspect.job_class, suspect.cause) == ("leaks", "leak")


def test_on_django_a_query_and_a_traceback_are_no_leak(worker_env):
    options = ["--celery", "--no-leak", "--leaker-runs=20", "--speed-up=50"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.leak_ranking", *options],
        cwd=PROJECT_ROOT,
        env=worker_env,
        capture_output=True,
        text=True,
        check=True,
    )

    # A connection takes 170 kB, and a traceback 480 kB, on each of about 20 runs.
    assert int(result.stdout.split()[-2].replace(",", "")) < 500_000
