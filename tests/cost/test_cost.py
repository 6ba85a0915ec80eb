"""A job's CPU and peak memory, and when a figure is left out. Each test runs a real worker."""

import pytest

import histostore
from histostore import cost
from tests.support import job_scripts
from tests.support.job_scripts import MB, NOTHING, figures, used_cpu

run_jobs = job_scripts.run_jobs


def test_cpu_and_its_share_tell_a_class_that_waits_from_one_that_computes(run_jobs):
    jobs = run_jobs("""
        for seconds in (0.05, 0.15):
            with track("computes"):
                burn(seconds)
            with track("waits"):
                time.sleep(0.2)
    """)

    computes = jobs["computes"]
    assert used_cpu(computes, 0.1)
    assert abs(computes.cpu_share - computes.mean_cpu_seconds / computes.mean_seconds) < 0.001
    assert jobs["waits"].cpu_share < 0.02


def test_a_job_shorter_than_a_scheduler_tick_has_cpu_but_no_more_than_its_time(run_jobs):
    jobs = run_jobs("""
        with track("brief"):
            burn(0.0002)
        for _ in range(2000):
            with track("empty"):
                pass
    """)

    assert used_cpu(jobs["brief"], 0.0002)
    assert 0 < jobs["empty"].cpu_share <= 1


def test_the_peak_includes_the_baseline_is_reset_for_each_job_and_keeps_the_maximum(run_jobs):
    jobs = run_jobs("""
        baseline = touch(50 * MB)
        with track("first"):
            print(resident())
        for size in (20 * MB, 150 * MB, 40 * MB):
            with track("heavy"):
                touch(size)
        with track("light"):
            pass
    """)

    baseline = int(jobs.output)
    assert baseline > 50 * MB
    assert abs(jobs["heavy"].peak_memory_bytes - baseline - 150 * MB) < 8 * MB
    assert abs(jobs["light"].peak_memory_bytes - baseline) < 8 * MB


def test_the_peak_includes_what_the_jobs_helper_threads_hold(run_jobs):
    jobs = run_jobs("""
        with track("learns which reading to trust"):
            print(resident())
        with track("job"):
            helper = threading.Thread(target=touch, args=(60 * MB,))
            helper.start()
            helper.join()
    """)

    assert jobs["job"].peak_memory_bytes > int(jobs.output) + 55 * MB


def test_the_peak_of_the_program_that_exec_replaced_is_not_a_jobs_peak(run_jobs):
    jobs = run_jobs("""
        touch(150 * MB)
        os.execv(sys.executable, [sys.executable, "-c", '''if True:
            import histostore, resource
            for name, size in (("light", 0), ("above the floor", 200 << 20), ("light", 0)):
                with histostore.track(name):
                    b"x" * size
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
            histostore.flush(60)
        '''])
    """)

    assert min(map(int, jobs.output.split())) > 150 * MB
    assert jobs["light"].peak_memory_bytes < 100 * MB
    assert jobs["above the floor"].peak_memory_bytes > 200 * MB


def test_where_the_peak_cannot_be_reset_there_is_none_and_the_reason_is_given(run_jobs):
    jobs = run_jobs("""
        import ctypes
        from histostore import cost

        with track("loads what a job needs"):
            pass
        histostore.configure()
        # As after setuid: the files in /proc/self belong to root, and the worker is someone else.
        user = os.geteuid()
        os.seteuid(user or 65534)
        ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE
        with track("job"):
            burn(0.01)
        print(cost.measurable()["peak memory"])
        os.seteuid(user)
    """)

    assert jobs["job"].peak_memory_bytes is None
    assert used_cpu(jobs["job"], 0.01)
    assert "Permission denied" in jobs.output


def test_a_peak_above_the_frameworks_limit_is_left_for_it_to_see(run_jobs):
    jobs = run_jobs("""
        from histostore.process.runtime import restart

        restart(memory_limit_bytes=resident() + 100 * MB)
        for name, size in (("under", 50 * MB), ("reset", 0), ("over", 120 * MB), ("kept", 0)):
            with track(name):
                touch(size)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """)

    assert jobs["reset"].peak_memory_bytes < jobs["under"].peak_memory_bytes - 40 * MB
    assert jobs["kept"].peak_memory_bytes is None
    assert int(jobs.output) * 1024 > 120 * MB


def test_failed_and_retried_runs_have_only_heap_growth(run_jobs):
    jobs = run_jobs("""
        kept = []
        for outcome in ("failure", "retry"):
            with track(outcome) as run:
                kept.append(touch(10 * MB))
                run.outcome = outcome
    """)

    assert figures(jobs["failure"])[:2] == figures(jobs["retry"])[:2] == (None, None)
    assert jobs["failure"].heap_growth_bytes == pytest.approx(10 * MB, abs=MB / 2)


def test_with_insights_off_nothing_is_measured_and_the_peak_is_left_alone(run_jobs):
    jobs = run_jobs(
        """
        touch(200 * MB)
        with track("job"):
            pass
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        """,
        insights=None,
    )

    assert (jobs["job"].successes, figures(jobs["job"])) == (1, NOTHING)
    assert int(jobs.output) * 1024 > 200 * MB


FIRST_AND_SECOND = """
    with track("first"), track("inside the first"):
        time.sleep(0.01)
    with track("second"):
        pass
"""


def test_a_workers_first_job_is_counted_and_timed_but_not_measured(run_jobs):
    jobs = run_jobs(FIRST_AND_SECOND, skip_first_job=None)

    assert jobs["first"].total_seconds >= 0.01
    assert figures(jobs["first"]) == figures(jobs["inside the first"]) == NOTHING
    assert None not in figures(jobs["second"])


def test_the_first_job_is_measured_when_skipping_is_off(run_jobs):
    assert None not in figures(run_jobs(FIRST_AND_SECOND)["first"])


def test_a_forked_worker_skips_its_own_first_job_and_resets_its_own_peak(run_jobs):
    jobs = run_jobs(
        """
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def work():
            for name, size in (("child's first", 0), ("heavy", 150 * MB), ("light", 0)):
                with track(name):
                    touch(size)

        with track("parent's first"):
            pass
        with track("parent"):
            touch(80 * MB)
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
        print(resident())
        """,
        skip_first_job=None,
    )

    assert figures(jobs["child's first"]) == NOTHING
    assert jobs["heavy"].peak_memory_bytes > jobs["light"].peak_memory_bytes + 140 * MB
    assert jobs["parent"].peak_memory_bytes > int(jobs.output) + 70 * MB


def test_cost_travels_with_the_run_time_and_needs_no_subprocess(run_jobs):
    jobs = run_jobs("""
        import redis

        server = redis.Redis.from_url(os.environ["HISTOSTORE_URL"])
        launches = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"}
        sys.addaudithook(lambda event, _: event in launches and print(event))

        def script_calls_for_one_job():
            before = server.info("commandstats").get("cmdstat_evalsha", {"calls": 0})["calls"]
            with track("job"):
                pass
            histostore.flush(60)
            return server.info("commandstats")["cmdstat_evalsha"]["calls"] - before

        for insights in (False, True):
            histostore.configure(insights=insights)
            script_calls_for_one_job()  # connects
            print(script_calls_for_one_job())
    """)

    without_insights, with_insights = map(int, jobs.output.split())
    assert with_insights == without_insights > 0
    assert None not in figures(jobs["job"])


def test_a_spike_up_to_the_peak_inherited_over_exec_does_not_inflate_the_next_job(run_jobs):
    jobs = run_jobs(
        """
        touch(150 * MB)
        os.execv(sys.executable, [sys.executable, "-c", '''if True:
            import mmap, resource
            from histostore import track
            with track("spike"):
                floor = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
                resident = int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
                len(b"x" * (floor - resident - 500_000))
            with track("next"):
                pass
        '''])
        """,
        heap_sampling="0",
    )

    assert jobs["spike"].peak_memory_bytes > jobs["next"].peak_memory_bytes + 100 * MB


def test_cost_is_given_by_queue_too(run_jobs):
    run_jobs("""
        kept = []
        for name, queue, size in (("a", "big", 80 * MB), ("b", "big", 1000), ("a", "small", 0)):
            with track(name, queue=queue):
                touch(size)
                kept.append(touch(size // 8))
    """)

    queues = {queue.queue: queue for queue in histostore.Metrics().queues().queues}
    assert queues["big"].peak_memory_bytes > queues["small"].peak_memory_bytes + 50 * MB
    assert queues["big"].heap_growth_bytes == pytest.approx(10 * MB, abs=MB / 2)
    assert queues["small"].heap_growth_bytes < 1000


def test_every_figure_is_measurable_on_linux_with_glibc():
    assert cost.measurable() == {"CPU": None, "peak memory": None, "heap growth": None}
