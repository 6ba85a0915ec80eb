from tests.support import job_scripts

run_jobs = job_scripts.run_jobs


def test_a_cpu_clock_that_ticks_every_ten_milliseconds_gives_a_true_mean(run_jobs):
    jobs = run_jobs(
        """
        from histostore.cost import meter
        meter.thread_time = lambda: time.thread_time() // 0.01 * 0.01  # as under gVisor
        for _ in range(500):
            with track("short"):
                burn(0.001)
        """,
        heap_sampling="0",
    )

    assert 0.0006 < jobs["short"].mean_cpu_seconds < 0.0015
