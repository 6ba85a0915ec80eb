"""However a process ends, the next one on its host stores what it had finished."""

import time

import pytest

from tests.support.now import now_when

ENDINGS = {
    "SIGKILL": "os.kill(os.getpid(), signal.SIGKILL)",
    "SIGTERM": "os.kill(os.getpid(), signal.SIGTERM)",
    "segfault": "os.kill(os.getpid(), signal.SIGSEGV)",
    "os._exit": "os._exit(0)",
    "exec": "os.execlp('true', 'true')",
}
WORKER = """
from histostore.integrations.life_cycle import LifeCycle
from histostore.process.live import WorkerInfo
from histostore.recording.attempts import Attempts
life = LifeCycle("loop", Attempts())
life.start(WorkerInfo({!r}, lambda: ["mail"], lambda: 1))
"""


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_finished_run_is_stored_with_its_cost_error_and_id(ending, host):
    source = f"""
        began = time.perf_counter()
        for number in range(880):
            with histostore.track("job", job_id=f"id-{{number}}", wait_seconds=2):
                time.sleep(time.perf_counter() - began) if number == 879 else sum(range(1000))
        try:
            with histostore.track("job", job_id="bad"):
                raise KeyError("gone")
        except KeyError:
            pass
        with histostore.track("fatal", job_id="last"):
            {ENDINGS[ending]}
    """
    host.run(source, insights="true")
    assert host.counts() == {}
    host.collect()

    assert (host.counts(), host.files()) == ({"job": (880, 1), "fatal": (0, 1)}, [])
    job = host.metrics.job("job")
    assert job.mean_wait_seconds == 2 and job.mean_cpu_seconds > 0 and job.peak_memory_bytes > 0
    errors = {(e.error_type, e.example.job_id) for e in host.metrics.errors().errors}
    assert errors == {("KeyError", "bad"), ("histostore.errors.WorkerLost", "last")}
    assert job.slowest[0].job_id == "id-879"


def test_a_burst_far_larger_than_the_ring_survives(host):
    host.run("for _ in range(50_000): histostore.record('job', 0.1)\nos._exit(0)")
    host.collect()
    assert host.runs_and_drops() == (50_000, 0)


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_a_script_that_records_nothing_delivers_the_runs_of_its_pool(start_method, host, tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, histostore\n"
        "@histostore.track('job')\n"
        "def work(number): pass\n"
        "if __name__ == '__main__':\n"
        f"    with multiprocessing.get_context({start_method!r}).Pool(3) as pool:\n"
        "        pool.map(work, range(300))\n"
    )
    host.run(f"os.execv(sys.executable, [sys.executable, {str(tmp_path / 'script.py')!r}])")
    assert (host.counts(), host.files()) == ({"job": (300, 0)}, [])


def test_each_dead_worker_s_crash_and_job_are_its_own_and_dated_when_it_died(host):
    four_minutes_ago = "now = time.time; time.time = lambda: now() - 240\n"
    for name in ("web-a", "web-b"):
        job = f"with histostore.track('for {name}'): os.kill(os.getpid(), 9)"
        # It collects nothing, as if the two had died at once.
        alone = "histostore.journal.collector.Collector.has_work = lambda *_, **__: False\n"
        host.run(four_minutes_ago + alone + WORKER.format(name) + job)
    host.run(WORKER.format("web-b"))

    crashes, errors = host.metrics.restarts().recent, host.metrics.errors().errors
    expected = {("web-a", "for web-a"), ("web-b", "for web-b")}
    assert {(crash.worker, crash.job_class) for crash in crashes} == expected
    assert {(error.example.worker, error.job_class) for error in errors} == expected
    # The host's clock was behind then, and is right for the process that sends them.
    for each in (*crashes, *(error.example for error in errors)):
        assert 235 < time.time() - each.at.timestamp() < 300


def test_a_dead_worker_was_last_seen_in_the_job_that_its_journal_names(host):
    source = """
import histostore.storage.write.live
histostore.storage.write.live._MISSING_BEATS = 0  # so that it is soon silent
with histostore.track("before", job_id=1):
    assert histostore.flush(30)
with histostore.track("fatal", job_id=2):
    os.kill(os.getpid(), 9)
    """
    host.run(WORKER.format("web") + source)
    host.collect()

    [worker] = now_when(lambda now: now.workers[0].state == "silent", "silence").workers
    assert [(run.job_class, run.job_id) for run in worker.last_running] == [("fatal", "2")]


def test_a_kill_after_a_request_to_stop_is_no_crash_and_names_the_job(host):
    job = "with histostore.track('long', job_id=7): life.stopping(); os.kill(os.getpid(), 9)"
    host.run(WORKER.format("web") + job)
    host.collect()

    restarts, [error] = host.metrics.restarts(), host.metrics.errors().errors
    assert [(each.reason, each.job_class) for each in restarts.recent] == [("stop_timeout", "long")]
    assert restarts.killers == restarts.vanished == ()
    assert (error.error_type, error.example.job_id) == ("histostore.errors.StopTimedOut", "7")


def test_a_fork_neither_ends_its_parent_s_job_nor_keeps_its_journal_locked(host):
    host.run("""
        with histostore.track("outer") as run:
            reading, writing = os.pipe()
            if os.fork():
                os.read(reading, 1)
                os.kill(os.getpid(), signal.SIGKILL)
            run.discard()
            parent = os.getppid()
        os.write(writing, b".")
        while os.getppid() == parent:
            time.sleep(0.01)
        assert histostore.flush(30)
    """)
    assert host.counts() == {"outer": (0, 1)}


def test_a_block_in_a_job_s_fork_is_the_current_run_there(host):
    host.run("""
        run = histostore.begin("parent")
        if not os.fork():
            with histostore.track("child"):
                histostore.current().outcome = "failure"
            os._exit(0)
        os.wait()
        run.finish()
    """)
    host.collect()
    assert host.counts() == {"parent": (1, 0), "child": (0, 1)}


def test_any_name_of_a_lost_job_comes_back_whole_and_its_steps_are_not_lost_too(host):
    name = 'line\nbreak "\\ \x00 \u2028' + "🙂" * 490
    host.run(f"with histostore.track({name!a}), histostore.track('step'): os._exit(0)")
    host.collect()
    assert host.counts() == {name: (0, 1)}


def test_a_process_with_no_free_descriptor_exits_cleanly(host):
    finished = host.run("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        files = []
        try:
            while True:
                files.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            pass
        with histostore.track("job"):
            pass
    """)
    assert finished.returncode == 0, finished.stderr
    assert "1 runs unconfirmed" in finished.stderr


def test_an_error_whose_text_cannot_be_had_stays_the_job_s_own(host):
    source = """
        class Odd(Exception):
            def __str__(self):
                sys.exit(3)
        try:
            with histostore.track("job"):
                raise Odd
        except Odd:
            pass
    """
    assert host.run(source, error_messages="true").returncode == 0
    assert host.counts() == {"job": (0, 1)}
