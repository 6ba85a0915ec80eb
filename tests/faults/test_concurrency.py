"""Threads, forks and signals, all at once, with exact totals."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.programs import run_program


def counts(metrics):
    return {job.job_class: job.executions for job in metrics.jobs().jobs}


def test_8_processes_of_8_threads_record_while_forking_and_flushing(worker_env, metrics):
    source = """
        import multiprocessing, os, sys, threading, histostore
        sys.setswitchinterval(1e-4)

        def fork_and_record():
            if (child := os.fork()) == 0:
                histostore.record("forked", 0.1)
                os._exit(0 if histostore.flush(60) else 1)
            assert os.waitpid(child, 0)[1] == 0

        def work(number):
            for turn in range(3000):
                histostore.record(f"job{turn % 3}", 0.001 * turn)
                if turn % 1000 == number:
                    assert histostore.flush(60)
                if turn == 1500 and number % 2:
                    fork_and_record()

        def run_threads():
            threads = [threading.Thread(target=work, args=[number]) for number in range(8)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]

        histostore.record("parent", 0.1)
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=run_threads) for _ in range(8)]
        [process.start() for process in processes]
        [process.join() for process in processes]
        assert histostore.flush(60)  # for a child that could not wait for a busy Redis
    """
    stderr = run_program(source, worker_env).stderr
    assert "Traceback" not in stderr, stderr
    assert counts(metrics) == {
        "parent": 1,
        "forked": 32,
        **{f"job{number}": 64_000 for number in range(3)},
    }


def test_a_process_that_can_start_no_thread_writes_when_flushed(worker_env, metrics):
    source = """
        import threading, histostore

        def refuse(self):
            raise RuntimeError("can't start new thread")

        threading.Thread.start = refuse
        histostore.record("job", 0.1)
        assert histostore.flush(60)
    """
    assert "has no thread" in run_program(source, worker_env).stderr
    assert counts(metrics) == {"job": 1}


def test_a_signal_handler_records_and_flushes(worker_env, metrics):
    source = """
        import itertools, signal, histostore
        handled, flushes = itertools.count(1), []

        def handler(*_):
            histostore.record("job", 0.1)
            if next(handled) % 100 == 0:
                flushes.append(histostore.flush(30))
            signal.setitimer(signal.ITIMER_REAL, 0.0002)

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.00001)
        runs = 0
        while len(flushes) < 20:
            histostore.record("job", 0.1)
            runs += 1
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        assert any(flushes)  # one that finds its own thread writing the journal gives up
        print(runs + next(handled) - 1)
    """
    sent = int(run_program(source, worker_env).stdout)
    assert counts(metrics) == {"job": sent}


def test_a_time_limit_that_strikes_anywhere_costs_at_most_its_own_run(worker_env, metrics):
    source = """
        import signal, histostore

        def strike(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, strike)
        histostore.record("job", 0.1)
        finished, strikes = 1, 3000
        for _ in range(strikes):
            try:
                # It repeats, since Python drops an exception that strikes in a finalizer.
                signal.setitimer(signal.ITIMER_REAL, 0.0001, 5)
                while True:
                    histostore.record("job", 0.1, job_id="long enough to fill the ring often" * 3)
                    finished += 1
            except TimeoutError:
                pass
        signal.alarm(0)
        assert histostore.flush(60)
        print(finished, finished + strikes)
    """
    finished, begun = map(int, run_program(source, worker_env).stdout.split())
    assert finished <= counts(metrics)["job"] <= begun


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_child_loses_nothing(start_method, worker_env, metrics, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        textwrap.dedent(f"""
            import multiprocessing, threading, histostore

            def after_the_main_thread():
                threading.main_thread().join()
                histostore.record("late", 0.1)

            def work(is_process=False):
                histostore.record("child", 0.1)
                if is_process:
                    threading.Thread(target=after_the_main_thread).start()

            if __name__ == "__main__":
                histostore.record("parent", 0.1)
                context = multiprocessing.get_context("{start_method}")
                process = context.Process(target=work, args=[True])
                process.start()
                process.join()
                pool = context.Pool(2, maxtasksperchild=3)
                pool.map(work, [False] * 10, chunksize=1)
                pool.close()
                pool.join()
        """)
    )
    env = {**worker_env, "HISTOSTORE_FLUSH_INTERVAL": "1h"}
    subprocess.run([sys.executable, program], env=env, check=True, timeout=120)
    assert counts(metrics) == {"parent": 1, "child": 11, "late": 1}
