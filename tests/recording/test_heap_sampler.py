"""Heap growth names the class that leaks, and no other. Each test runs a real worker."""

import pytest

from tests.support import job_scripts
from tests.support.job_scripts import MB

run_jobs = job_scripts.run_jobs

# More samples than by default, so that a few seconds show what would otherwise take minutes.
EAGER = {"heap_sampling": "0.3"}


def growth(job):
    return job.heap_growth_bytes


def test_a_known_allocation_is_measured_and_so_is_its_release(run_jobs):
    jobs = run_jobs("""
        with track("keeps"):
            kept = [touch(10 * MB), [touch(400) for _ in range(10_000)]]
        with track("frees"):
            del kept
    """)

    assert growth(jobs["keeps"]) == pytest.approx(10 * MB + 10_000 * 456, rel=0.01)
    assert growth(jobs["frees"]) == pytest.approx(-growth(jobs["keeps"]), rel=0.01)


def test_a_kilobyte_on_each_of_many_runs_outranks_a_hundred_on_each_of_ten(run_jobs):
    jobs = run_jobs("""
        kept = []
        for name, size, runs in (("little and often", 1000, 10_000), ("rare", 100_000, 10)):
            for _ in range(runs):
                with track(name):
                    kept.append(touch(size))
    """)

    assert growth(jobs["little and often"]) == pytest.approx(10_000_000, rel=0.35)
    assert growth(jobs["rare"]) == pytest.approx(1_000_000, rel=0.35)


@pytest.mark.parametrize(
    "leak",
    [
        "touch(1000)",
        "bytearray(900)",
        "[{'id': (n, n + 0.5), 'tags': [n]} for n in range(3)]",
    ],
)
def test_the_leaker_comes_first_beside_large_lists_and_reference_cycles(run_jobs, leak):
    jobs = run_jobs(f"""
        import tracemalloc
        kept = []

        def leaks():
            kept.append({leak})

        def lists():
            rows = [{{"id": (n, n + 0.5), "tags": [n]}} for n in range(100)] + [0] * 20_000
            return len([bytearray(900) for _ in range(10)] + rows)

        def cycles():
            for _ in range(20):
                node = {{"payload": touch(500)}}
                node["self"] = node

        jobs = [track(job.__name__)(job) for job in (leaks, lists, cycles)]
        for _ in range(10_000):
            for job in jobs:
                job()

        tracemalloc.start()
        for _ in range(10_000):
            leaks()
        print(tracemalloc.get_traced_memory()[0])
    """)

    true_bytes = int(jobs.output)
    assert growth(jobs["leaks"]) == pytest.approx(true_bytes, rel=0.35)
    assert abs(growth(jobs["lists"])) < true_bytes / 20
    assert abs(growth(jobs["cycles"])) < true_bytes / 20


def test_holes_that_a_leak_leaves_in_malloc_are_not_charged_to_anyone(run_jobs):
    jobs = run_jobs(
        """
        # Holes just larger than what the leak takes, which malloc hands out whole.
        spaced = [bytearray(916) for _ in range(10_000)]
        del spaced[::2]
        kept = []
        for _ in range(1000):
            with track("leaks"):
                kept.append(bytearray(900))
            with track("innocent"):
                [bytearray(900) for _ in range(3)]
            time.sleep(0.0005)
        """,
        **EAGER,
    )

    assert growth(jobs["leaks"]) == pytest.approx(1000 * 1000, rel=0.15)
    assert abs(growth(jobs["innocent"])) < 50_000


def test_cycles_that_reach_the_old_generation_are_no_classs_growth(run_jobs):
    jobs = run_jobs(
        """
        @track("large")
        def large():
            nodes = [[] for _ in range(40_000)]
            for node in nodes:
                node.append(node)

        @track("collects them")
        def bystander():
            gc.collect()

        for _ in range(25):
            large()
            bystander()
        """,
        **EAGER,
    )

    # One run of "large" leaves more than 3 MB of garbage.
    assert abs(growth(jobs["large"])) < 0.1 * MB
    assert abs(growth(jobs["collects them"])) < 0.1 * MB


def test_a_leak_too_large_for_the_young_generations_is_measured(run_jobs):
    jobs = run_jobs(
        """
        kept = []
        for _ in range(12):
            with track("leaks"):
                kept.append([[] for _ in range(30_000)])
            time.sleep(0.1)
        """,
        heap_sampling="1",
    )

    assert growth(jobs["leaks"]) == pytest.approx(12 * 30_000 * 72, rel=0.35)


def test_replacing_a_cached_cyclic_object_is_not_a_leak(run_jobs):
    jobs = run_jobs(
        """
        @track("replaces")
        def replace():
            global latest
            latest = [touch(50_000)]
            latest.append(latest)

        for _ in range(500):
            replace()
            time.sleep(0.005)
        """,
        **EAGER,
    )

    assert abs(growth(jobs["replaces"])) < 500 * 50_000 / 20


def test_a_result_or_a_local_that_is_still_in_hand_at_the_end_is_not_growth(run_jobs):
    jobs = run_jobs(
        """
        kept = []

        @track("returns")
        def export():
            return [str(number) for number in range(2000)]

        def with_locals():
            with track("has locals"):
                rows = touch(100_000)

        @track("returns what it keeps")
        def cache():
            kept.append(touch(100_000))
            return kept[-1]

        for _ in range(100):
            export()
            with_locals()
            cache()
        """,
        **EAGER,
    )

    assert growth(jobs["returns what it keeps"]) == pytest.approx(10_000_000, rel=0.05)
    assert abs(growth(jobs["returns"])) < 50_000
    assert abs(growth(jobs["has locals"])) < 50_000


def test_freeing_a_jobs_large_arguments_does_not_hide_its_leak(run_jobs):
    jobs = run_jobs("""
        kept = []

        @track("leaks")
        def handle(message):
            kept.append(touch(5000))
            return {"ok": True}

        for _ in range(200):
            handle(touch(100_000))
            with track("next"):
                pass
    """)

    assert growth(jobs["leaks"]) == pytest.approx(200 * 5000, rel=0.15)


def test_warm_up_is_charged_once_and_not_multiplied(run_jobs):
    jobs = run_jobs("""
        caches = []
        for number in range(5000):
            with track("job"):
                if number < 2:
                    caches.append(touch(MB))
    """)

    assert growth(jobs["job"]) == pytest.approx(2 * MB, rel=0.1)


def test_a_cache_that_fills_during_the_first_samples_is_soon_sampled_again(run_jobs):
    jobs = run_jobs("""
        cache = []
        for _ in range(5000):
            with track("job"):
                if len(cache) < 10:
                    cache.append(touch(100_000))
    """)

    assert 300_000 < growth(jobs["job"]) < 3_000_000


def test_histostores_own_objects_and_heartbeat_are_no_jobs_growth(run_jobs):
    jobs = run_jobs(
        """
        @track("inner")
        def inner():
            pass

        @track("decorated")
        def decorated():
            time.sleep(0.002)

        @track("coroutine")
        async def coroutine():
            await asyncio.sleep(0)

        async def main():
            for _ in range(500):
                await coroutine()
                with track("records a lot"):
                    for _ in range(30):
                        inner()
                decorated()

        inner()
        histostore.flush(60)
        asyncio.run(main())
        """,
        flush_interval="0.2",
        **EAGER,
    )

    # The runs that "records a lot" buffers take 5 KB each time.
    assert abs(growth(jobs["records a lot"])) / 500 < 500
    assert abs(growth(jobs["decorated"])) / 500 < 50
    assert abs(growth(jobs["coroutine"])) / 500 < 50


def test_a_job_that_outlasts_the_heartbeat_is_still_measured(run_jobs):
    jobs = run_jobs(
        """
        kept = []
        with track("connects"):
            pass
        histostore.flush(60)
        for _ in range(6):
            with track("slow"):
                kept.append(touch(MB))
                time.sleep(0.45)
        """,
        flush_interval="0.2",
        **EAGER,
    )

    assert growth(jobs["slow"]) == pytest.approx(6 * MB, rel=0.2)


def test_a_long_job_is_not_charged_for_the_heartbeats_first_connection(run_jobs):
    jobs = run_jobs(
        """
        for _ in range(5):
            with track("slow"):
                time.sleep(0.45)
        """,
        flush_interval="0.2",
        **EAGER,
    )

    assert abs(growth(jobs["slow"])) < 50_000


def test_the_first_connection_does_not_hide_that_a_result_was_let_go(run_jobs):
    jobs = run_jobs("""
        @track("returns")
        def returns():
            return [touch(100) for _ in range(700)]

        returns()
        histostore.flush(60)
        with track("next"):
            pass
    """)

    assert abs(growth(jobs["returns"])) < 1000


def test_rebinding_the_handle_in_a_loop_frees_nothing_in_the_next_job(run_jobs):
    jobs = run_jobs(
        """
        kept = []
        for number in range(2000):
            name = ("idle", "leaks")[number % 2].upper()
            with track(name, wait_seconds=number / 7) as run:
                if number % 2:
                    kept.append(touch(960))
            time.sleep(0.001)
        """,
        **EAGER,
    )

    assert abs(growth(jobs["IDLE"])) / 1000 < 50
    assert growth(jobs["LEAKS"]) / 1000 == pytest.approx(1016, rel=0.35)


@pytest.mark.parametrize(
    ("set_up", "settings"),
    [
        ("gc.disable()", {}),
        ("gc.set_threshold(0)", {}),
        ("gc.set_threshold(10**9)", {"heap_sampling": "0"}),
    ],
)
def test_switched_off_it_collects_nothing_and_gives_no_figure(run_jobs, set_up, settings):
    jobs = run_jobs(
        f"""
        {set_up}
        before = gc.get_stats()
        for _ in range(100):
            with track("job"):
                pass
        assert gc.get_stats() == before
        """,
        **settings,
    )

    assert growth(jobs["job"]) is None
    assert jobs["job"].peak_memory_bytes is not None


def test_most_runs_of_a_busy_class_are_not_sampled(run_jobs):
    jobs = run_jobs("""
        before, started = gc.get_stats()[1]["collections"], time.monotonic()
        for _ in range(100_000):
            with track("job"):
                pass
        print(gc.get_stats()[1]["collections"] - before, time.monotonic() - started)
    """)

    # Each reading is one collection, and takes well over 20 µs of the 1% that it may use.
    readings, seconds = map(float, jobs.output.split())
    assert 6 <= readings < (0.04 + 0.01 * seconds) / 20e-6


def test_where_the_heap_cannot_be_read_there_is_no_figure_and_the_reason_is_given(run_jobs):
    jobs = run_jobs("""
        sys.modules["ctypes"] = None  # as in a Python that was built without it
        with track("job"):
            kept = touch(MB)
        print(histostore.recording.cost.measurable()["heap growth"])
    """)

    assert growth(jobs["job"]) is None
    assert "needs CPython with ctypes" in jobs.output


def test_the_heap_is_read_when_python_uses_malloc_for_everything(run_jobs, worker_env):
    worker_env["PYTHONMALLOC"] = "malloc"
    jobs = run_jobs("""
        with track("keeps"):
            kept = [touch(400) for _ in range(10_000)]
    """)

    assert growth(jobs["keeps"]) == pytest.approx(10_000 * 456, rel=0.05)
