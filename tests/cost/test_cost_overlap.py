"""The cost of jobs that nest, or that share a process through threads, tasks or greenlets."""

from tests.support import job_scripts
from tests.support.job_scripts import MB, NOTHING, figures, used_cpu

run_jobs = job_scripts.run_jobs


def test_a_track_inside_another_does_not_disturb_the_outer_figures(run_jobs):
    jobs = run_jobs("""
        kept = []
        with track("outer"):
            print(resident())
            touch(100 * MB)
            kept.append(touch(MB))
            with track("inner"):
                burn(0.05)
            burn(0.05)
    """)

    outer, inner = jobs["outer"], jobs["inner"]
    assert outer.peak_memory_bytes > int(jobs.output) + 95 * MB
    assert 0.95 * MB < outer.heap_growth_bytes < 1.5 * MB  # with our first connection
    assert outer.mean_cpu_seconds >= 0.1
    assert used_cpu(inner, 0.05)
    assert (inner.peak_memory_bytes, inner.heap_growth_bytes) == (None, None)


def test_jobs_that_overlap_in_threads_keep_their_own_cpu_and_have_no_memory_figures(run_jobs):
    jobs = run_jobs("""
        both_running = threading.Barrier(2)

        def work(name, seconds):
            with track(name):
                both_running.wait()
                burn(seconds)
                both_running.wait()

        other = threading.Thread(target=work, args=("long", 0.2))
        other.start()
        work("short", 0.05)
        other.join()
        with track("alone afterwards"):
            pass
    """)

    assert used_cpu(jobs["short"], 0.05) and used_cpu(jobs["long"], 0.2)
    assert figures(jobs["short"])[1:] == figures(jobs["long"])[1:] == (None, None)
    assert None not in figures(jobs["alone afterwards"])


def test_a_decorated_coroutine_is_charged_only_for_its_own_steps(run_jobs):
    jobs = run_jobs("""
        async def work(seconds):
            for _ in range(5):
                burn(seconds / 5)
                await asyncio.sleep(0)

        async def main():
            await asyncio.gather(track("short")(work)(0.05), track("long")(work)(0.2), work(0.1))

        asyncio.run(main())
    """)

    assert used_cpu(jobs["short"], 0.05) and used_cpu(jobs["long"], 0.2)
    assert figures(jobs["short"])[1:] == figures(jobs["long"])[1:] == (None, None)


def test_a_block_has_no_cpu_figure_if_other_tasks_could_use_its_thread(run_jobs):
    jobs = run_jobs("""
        async def untracked():
            burn(0.1)

        async def main():
            neighbour = asyncio.create_task(untracked())
            with track("never yields"):
                burn(0.02)
            async with track("yields"):
                await neighbour

        asyncio.run(main())
        with track("owns the loop"):
            asyncio.run(untracked())
    """)

    assert (jobs["yields"].mean_cpu_seconds, jobs["yields"].cpu_share) == (None, None)
    assert used_cpu(jobs["never yields"], 0.02) and used_cpu(jobs["owns the loop"], 0.1)


def test_a_greenlet_is_not_charged_for_what_another_burns(run_jobs):
    jobs = run_jobs("""
        import gevent

        with track("gevent is only imported"):
            burn(0.02)
        sleeper = gevent.spawn(track("sleeps")(gevent.sleep), 0.01)
        with track("main greenlet"):
            gevent.joinall([sleeper, gevent.spawn(burn, 0.1)])
    """)

    assert used_cpu(jobs["gevent is only imported"], 0.02)
    assert figures(jobs["sleeps"]) == figures(jobs["main greenlet"]) == NOTHING


def test_an_exception_from_a_signal_during_the_readings_does_not_spoil_later_jobs(run_jobs):
    jobs = run_jobs("""
        import ctypes, functools, signal

        def time_limit(*_):
            raise TimeoutError

        signal.signal(signal.SIGUSR1, time_limit)
        send = ctypes.PyDLL(None).kill
        send.argtypes = [ctypes.c_int, ctypes.c_int]
        with track("warm-up"):
            pass

        class Garbage:
            # Sent from C during the opening reading's collection, and handled just after it.
            __del__ = staticmethod(functools.partial(send, os.getpid(), signal.SIGUSR1))

        gc.collect()
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        try:
            with track("interrupted"):
                print("ran")
        except TimeoutError:
            pass
        with track("later"):
            pass
    """)

    assert jobs.output == ""
    assert jobs["later"].peak_memory_bytes is not None
