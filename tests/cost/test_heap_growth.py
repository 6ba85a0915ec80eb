"""Heap growth names the class that leaks, and no other. Each test runs a real worker."""

import random
import statistics
from collections import Counter

import pytest

import histostore
from histostore.cost.growth import Growth
from tests.support import job_scripts
from tests.support.job_scripts import MB

run_jobs = job_scripts.run_jobs

# Sampling as fast as it can, so that a second shows what would otherwise take minutes.
EAGER = {"heap_sampling": "1", "flush_interval": "1h"}

INNOCENTS = """
        import random
        kept, latest = [], {}

        def lists(text):
            rows = [{"id": (n, n + 0.5), "tags": [n]} for n in range(100)] + [0] * 20_000
            return [bytearray(900) for _ in range(10)] + rows

        def cycles(text):
            nodes = [[] for _ in range(10_000)]
            for node in nodes:
                node.append(node)

        def replaces_a_cycle(text):
            latest["cycle"] = cycle = [touch(20_000)]
            cycle.append(cycle)

        def takes_text(text):
            pass

        def fails(text):
            raise KeyError(touch(20_000))

        def run_mix(jobs, runs):
            chance = random.Random(1)
            tracked = [track(job.__name__)(job) for job in jobs]
            for _ in range(runs):
                job = chance.choice(tracked)
                latest["result"] = None
                try:
                    result = job(touch(50_000 if job.__name__ == "takes_text" else 10))
                except KeyError:
                    pass
                del job
                result = None
"""


def growth(job):
    return job.heap_growth_bytes


def obstacles():
    return " ".join(histostore.Metrics().restarts().heap_not_measured)


def test_a_known_allocation_is_measured(run_jobs):
    jobs = run_jobs("""
        with track("keeps"):
            kept = [touch(10 * MB), [touch(400) for _ in range(10_000)]]
    """)

    assert growth(jobs["keeps"]) == pytest.approx(10 * MB + 10_000 * 456, abs=MB / 2)


def test_a_worker_whose_heap_is_flat_has_no_leaker(run_jobs):
    jobs = run_jobs(
        """
        for _ in range(30):
            with track("allocates"):
                held = touch(5 * MB)
            for name in ("waits", "waits", "frees"):
                with track(name):
                    if name == "frees":
                        del held
        for _ in range(6):
            with track("waits"):
                pass
        """,
        **EAGER,
    )

    assert max(map(growth, jobs.values())) < MB / 2


@pytest.mark.parametrize(
    "leak", ["touch(1000)", "[{'id': (n, n + 0.5), 'tags': [n]} for n in range(3)]"]
)
def test_the_leaker_is_told_from_results_arguments_errors_and_cycles(run_jobs, leak):
    jobs = run_jobs(
        f"""{INNOCENTS}
        def leaks(text):
            kept.append({leak})

        run_mix([leaks, lists, cycles, takes_text, fails], 600)
        runs = len(kept)
        import tracemalloc
        tracemalloc.start()
        for _ in range(10_000):
            leaks("")
        print(tracemalloc.get_traced_memory()[0] * runs // 10_000)
        os._exit(not (sys.stdout.flush() or histostore.flush(60)))
        """,
        **EAGER,
    )

    true_bytes = int(jobs.output)
    assert growth(jobs.pop("leaks")) == pytest.approx(true_bytes, rel=0.25)
    assert max(map(growth, jobs.values())) < true_bytes / 10


def test_a_cycle_that_the_next_run_replaces_is_no_leak_and_does_not_pile_up(run_jobs):
    jobs = run_jobs(
        f"""{INNOCENTS}
        gc.set_threshold(700)  # with the 2,000 of Python 3.13, 40 MB pile up without us
        before = resident()
        run_mix([replaces_a_cycle], 3000)
        print(resident() - before)
        """,
        **EAGER,
    )

    assert growth(jobs["replaces_a_cycle"]) < 100_000
    assert int(jobs.output) < 3000 * 20_000 / 2


def test_a_job_that_does_nothing_is_charged_nothing_while_the_sender_works(run_jobs):
    jobs = run_jobs(
        """
        noop = track("noop")(lambda: None)
        for _ in range(40):
            noop()
            time.sleep(0.02)
        """,
        heap_sampling="1",
        flush_interval="0.2",
    )

    assert growth(jobs["noop"]) < 100_000


def test_what_the_sender_holds_in_mid_flush_is_no_jobs_growth(run_jobs):
    jobs = run_jobs(
        """
        import queue
        from histostore.journal.delivery import Delivery
        turns, replies, kept, deliver = queue.Queue(), queue.Queue(), [], Delivery.deliver

        def deliver_slowly(*arguments, **keywords):
            held = touch(300_000)
            replies.put("holds")
            turns.get()
            return deliver(*arguments, **keywords)

        Delivery.deliver = deliver_slowly
        for _ in range(40):
            with track("long"):
                histostore.flush(0)
                replies.get()
            with track("next"):
                turns.put("go on")
                while histostore.process.runtime.runtime().sender.is_working:
                    time.sleep(0.001)
            for _ in range(4):
                with track("leaks"):
                    kept.append(touch(20_000))
        Delivery.deliver = deliver
        """,
        **EAGER,
    )

    assert not growth(jobs["long"])
    assert growth(jobs["leaks"]) == pytest.approx(160 * 20_000, rel=0.2)


def test_what_the_framework_adds_to_every_run_is_no_part_of_a_leak():
    charged, heap_bytes = {"innocent": 0, "leaks": 0}, 0

    def charge(job_class, queue, size_bytes):
        charged[job_class] += size_bytes

    estimates = Growth(charge, lambda *largest: None, skip_first_runs=False)
    for name, kept_bytes in [("innocent", 300), ("leaks", 1300)] * 300:
        job = estimates.add_class(name, "default")
        job.runs += 1
        estimates.add_sample((job, False), heap_bytes, heap_bytes + kept_bytes, False)
        heap_bytes += kept_bytes

    assert charged == {"innocent": 0, "leaks": pytest.approx(300_000, rel=0.05)}


def test_a_leak_in_failing_runs_counts(run_jobs):
    jobs = run_jobs(
        """
        kept = []
        for _ in range(20):
            run = histostore.begin("fails")
            kept.append(touch(3 * MB))
            run.finish("failure")
        """,
        **EAGER,
    )

    assert growth(jobs["fails"]) == pytest.approx(60 * MB, rel=0.1)


def test_what_a_worker_frees_as_it_ends_undoes_no_leak(run_jobs):
    jobs = run_jobs(
        """
        state, kept = touch(50 * MB), []
        for _ in range(20):
            with track("leaks"):
                kept.append(touch(100_000))
        del state
        """,
        **EAGER,
    )

    assert growth(jobs["leaks"]) == pytest.approx(20 * 100_000, rel=0.2)


def test_a_leak_in_one_run_of_five_is_found(run_jobs):
    jobs = run_jobs(
        """
        kept = []
        for number in range(500):
            with track("sometimes"):
                if number % 5 == 0:
                    kept.append(touch(50_000))
        """,
        **EAGER,
    )

    assert growth(jobs["sometimes"]) == pytest.approx(100 * 50_000, rel=0.3)


def estimates_over_truth(seed, leaks):
    """Each class has the chance of a leak in a run, and its size. One run in ten is sampled."""
    chance, charged, kept = random.Random(seed), Counter(), Counter()
    estimates = Growth(
        lambda name, _, size: charged.update({name: size}), lambda *_: None, skip_first_runs=False
    )
    for name in chance.choices([*leaks, "innocent"], k=4000):
        job, before = estimates.add_class(name, "default"), kept.total()
        job.runs += 1
        share, size_bytes = leaks.get(name, (0, 0))
        kept[name] += size_bytes * (chance.random() < share)
        if job.needs_samples or chance.random() < 0.1:
            estimates.add_sample((job, False), before, kept.total(), False)
    assert charged["innocent"] == 0 and charged.total() <= kept.total() + len(leaks)
    return [charged[name] / kept[name] for name in leaks]


@pytest.mark.parametrize(
    "leaks",
    [
        {"rare": (0.05, 200_000)},
        {"some": (0.2, 50_000), "all": (1, 10_000)},
        {"some": (0.2, 50_000), "most": (0.7, 20_000)},
    ],
    ids="+".join,
)
def test_a_leak_in_only_some_runs_reads_neither_low_nor_high(leaks):
    by_class = zip(*(estimates_over_truth(seed, leaks) for seed in range(15)), strict=True)
    assert [*map(statistics.median, by_class)] == pytest.approx([1] * len(leaks), abs=0.15)


@pytest.mark.parametrize(("is_kept", "least", "most"), [(True, 100, 220), (False, 0, 1)])
def test_runs_too_large_to_collect_count_once_a_full_collection_confirms_them(
    run_jobs, is_kept, least, most
):
    jobs = run_jobs(
        f"""
        kept = []
        for number in range(25):
            with track("large"):
                nodes = [[] for _ in range(80_000)]
                for node in nodes:
                    node.append(node)
                if {is_kept}:
                    kept.append(nodes)
                del nodes, node
                if number % 4 == 0:
                    gc.collect()
        """,
        **EAGER,
    )

    assert least * MB <= (growth(jobs["large"]) or 0) < most * MB
    assert "too many objects" in obstacles()


def test_the_first_run_of_each_class_is_warm_up(run_jobs):
    jobs = run_jobs(
        """
        caches = {}
        for name in ["first", "second", "third"] * 12:
            with track(name):
                if name not in caches:
                    caches[name] = touch(5 * MB)
        """,
        skip_first_job="on",
        **EAGER,
    )

    assert max(map(growth, jobs.values())) < 50_000


def test_a_cache_that_stops_growing_is_charged_no_more_than_it_holds(run_jobs):
    jobs = run_jobs(
        """
        cache = []
        for _ in range(500):
            with track("job"):
                if len(cache) < 10:
                    cache.append(touch(100_000))
        """,
        **EAGER,
    )

    assert growth(jobs["job"]) < 1_500_000


def test_sampling_never_collects_the_old_generation_and_restores_the_thresholds(run_jobs):
    jobs = run_jobs(
        """
        heap = [[] for _ in range(200_000)]
        with track("starts up"):
            pass
        gc.collect()
        before, thresholds = gc.get_stats()[2], (900, 11, 12)
        gc.set_threshold(*thresholds)
        kept = []
        for _ in range(200):
            with track("leaks"):
                kept.append(touch(1000))
        histostore.configure()
        assert (gc.get_stats()[2], gc.get_threshold()) == (before, thresholds)
        """,
        **EAGER,
    )

    assert growth(jobs["leaks"]) > 100_000


@pytest.mark.parametrize(
    ("set_up", "reason"),
    [
        ("gc.disable()", "turned off"),
        ("gc.set_threshold(0)", "turned off"),
        ("gc.set_threshold(10**9); young = [[] for _ in range(100_000)]", "thresholds"),
        ("sys.modules['ctypes'] = None; gc.disable()", "ctypes"),
    ],
)
def test_where_it_cannot_sample_it_collects_nothing_and_says_why(run_jobs, set_up, reason):
    jobs = run_jobs(f"""
        {set_up}
        before = gc.get_stats()
        for _ in range(100):
            with track("job"):
                pass
        assert gc.get_stats() == before
    """)

    assert growth(jobs["job"]) is None
    assert jobs["job"].peak_memory_bytes is not None
    assert reason in obstacles()


@pytest.mark.parametrize("jobs_before", [0, 1, 2, 3])
def test_a_heap_that_is_slow_to_read_is_read_twice_and_then_left_alone(run_jobs, jobs_before):
    jobs = run_jobs(
        f"""
        import itertools
        from histostore.cost import heap
        for number in range(40):
            if number == {jobs_before}:
                heap.thread_time = itertools.count().__next__  # a second for each reading
            if number == 20:
                before = gc.get_stats()[1]["collections"]
            with track("job"):
                pass
        assert gc.get_stats()[1]["collections"] <= before + 1
        assert heap.thread_time() <= 4
        """,
        heap_sampling="1",
    )

    assert not growth(jobs["job"])
    assert "would pause the worker" in obstacles()


def test_sampling_keeps_to_its_share_of_the_time(run_jobs):
    jobs = run_jobs("""
        before, started = gc.get_stats()[1]["collections"], time.monotonic()
        for _ in range(20_000):
            with track("job"):
                pass
        print(gc.get_stats()[1]["collections"] - before, time.monotonic() - started)
    """)

    # Each sample collects the middle generation, and takes well over 100 µs of the allowance.
    samples, seconds = map(float, jobs.output.split())
    assert 3 <= samples < (0.1 + 0.01 * seconds) / 100e-6


def test_the_heap_is_read_when_python_uses_malloc_for_everything(run_jobs, worker_env):
    worker_env["PYTHONMALLOC"] = "malloc"
    jobs = run_jobs("""
        with track("keeps"):
            kept = [touch(400) for _ in range(10_000)]
    """)

    assert growth(jobs["keeps"]) == pytest.approx(10_000 * 456, abs=MB / 2)
