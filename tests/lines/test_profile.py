import asyncio
import queue
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import pytest
from click.testing import CliRunner

import histostore
import webui
from benchmarks import shapes
from histostore.cli.main import commands
from histostore.process.places import place_of
from histostore.process.runtime import runtime
from tests.lines.test_errors import line_of
from tests.support.programs import run_program
from tests.support.waiting import wait_until


def test_brief_computing_is_not_charged_to_the_wait_after_it(metrics_with, request):
    # Brief is shorter than the switch interval. Both are stretched, beyond a busy machine's delays.
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1)
    metrics_with(profile_rate=50)
    error, samples = shapes.worst_error("job", shapes.run_for("job", 0.25, 6))
    # Charged to the wait, the error is 40 points.
    assert error < 20 and samples > 50


def test_a_shared_helper_has_its_callers_and_its_library(metrics_with):
    metrics = metrics_with(profile_rate=200)

    def fetch():
        with suppress(queue.Empty):
            queue.Queue().get(timeout=0.05)

    @histostore.track("export")
    def export():
        fetch()  # orders
        fetch()  # customers

    def places():
        export()
        return histostore.flush(30) and (p := metrics.profile("export")).samples > 60 and p.places

    first, second = wait_until(places, "samples")[:2]
    assert {first.via.line, second.via.line} == {line_of(export, t) for t in ("orders", "custom")}
    assert first.location == second.location and first.location.line == line_of(fetch, ".get")
    assert first.text.endswith(f"test_profile.py:{first.location.line}, inside queue")
    mean = metrics.job("export").mean_seconds
    assert first.seconds_per_run == pytest.approx(first.share * mean, rel=0.01)


def test_a_waiting_job_is_not_charged_with_its_neighbour_s_computing(metrics_with):
    metrics = metrics_with(profile_rate=200)

    @histostore.track("sleeper")
    async def sleep():
        await asyncio.sleep(1.5)

    async def both():
        await asyncio.gather(sleep(), shapes.run_coroutines_for("busy", 0.005, 1.5))

    thread = threading.Thread(target=histostore.track("thread")(time.sleep), args=[1.5])
    thread.start()
    asyncio.run(both())
    thread.join()
    assert histostore.flush(30)

    assert metrics.profile("sleeper").places[0].location.function == "sleep"
    assert metrics.profile("sleeper").places[0].share > 0.9
    assert metrics.profile("thread").places[0].share > 0.9


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who had the GIL")
def test_a_thread_that_ends_during_a_sample_crashes_nothing(worker_env):
    source = """
        import os, sys, threading, histostore
        from histostore.process.profiler import Profiler
        from histostore.process.runtime import runtime
        # The C library keeps no stack of this size, so the next thread's end unmaps it.
        threading.stack_size(64 << 20)
        has_begun, may_end = threading.Event(), threading.Event()
        work = histostore.track("job")(lambda: (has_begun.set(), may_end.wait()))
        (thread := threading.Thread(target=work)).start()
        has_begun.wait()
        runs, frames = [*runtime().journal.running.values()], sys._current_frames()
        may_end.set()
        (last := threading.Thread(target=thread.join)).start()
        while any(os.path.exists(f"/proc/self/task/{each.native_id}") for each in (thread, last)):
            os.sched_yield()
        assert Profiler(5, runtime().journal, int)._holder(runs, frames) is None
    """
    run_program(source, worker_env)


def test_sampling_rests_in_an_idle_worker_and_wakes_for_the_next_job(metrics_with):
    metrics = metrics_with(profile_rate=200)
    with histostore.track("first"):
        pass
    wait_until(lambda: not runtime().is_awake, "the profiler to rest")
    with histostore.track("second"):
        wait_until(lambda: histostore.flush(30) and metrics.profile("second").samples, "a sample")


def test_a_rate_of_zero_samples_nothing_and_too_few_samples_are_said_to_be_too_few(metrics_with):
    metrics = metrics_with(profile_rate="0")
    histostore.track("job")(time.sleep)(0.3)
    assert histostore.flush(30)
    report = metrics.profile("job")
    assert (report.samples, report.places, report.has_enough_samples) == (0, (), False)
    assert "Too few samples" in CliRunner().invoke(commands, "profile job").output


OLD = "def export(wait):\n    wait('orders')\n    wait('lines')\n    wait('upload')\n"
# Every line moves onto another's number.
NEW = "\n" + OLD.replace(":\n", ":\n    pass\n")


@pytest.mark.parametrize("new", [NEW, NEW.replace("'lines'", "'lines', 1")], ids=["same", "edited"])
def test_the_place_that_grew_is_named_although_a_deploy_moved_the_lines(metrics, tmp_path, new):
    now = time.time() // 60 * 60
    for source, minutes, lines_seconds in (
        (OLD, range(180, 35, -1), 0.1),
        (new, range(35, -1, -1), 2),
    ):
        (path := tmp_path / "reports.py").write_text(source)
        exec(compile(source, str(path), "exec"), module := {"__name__": "reports"})
        waits, tally = {"orders": 0.5, "lines": lines_seconds, "upload": 0.3}, {}

        def wait(what, *_, waits=waits, tally=tally):
            place = place_of([sys._getframe(1)], "reports.export")
            tally[place] = [round(waits[what] * 100), round(waits[what] * 20_000)]

        module["export"](wait)
        for at in (now - 60 * minute for minute in minutes):
            runtime().add_samples("reports.export", "default", at, tally)
            for number in range(20):
                histostore.record(
                    "reports.export", sum(waits.values()) * (0.9 + number / 95), at=at
                )
    assert histostore.flush(30)
    histostore.mark_deploy("v2", at=now - 35 * 60 - 10)

    [problem], [job] = metrics.problems().problems, metrics.compare().jobs
    for place in problem.evidence.place, job.changes[0].place:
        assert place.location.line == 5
        assert place.seconds_per_run_before == pytest.approx(0.1, abs=0.02)
        assert place.seconds_per_run == pytest.approx(2, abs=0.05)
    lines = [each.location.line for each in metrics.profile("reports.export", period="4h").places]
    assert {*lines[:3]} == {4, 5, 6}
    client = webui.create_app(authorize=lambda: True).test_client()
    for page in "/", "/deploys", "/job?job_class=reports.export":
        assert "s a run in reports.py:5" in client.get(page).text
