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
    """
    stderr = run_program(source, worker_env).stderr
    assert "Traceback" not in stderr, stderr
    assert counts(metrics) == {
        "parent": 1,
        "forked": 32,
        **{f"job{number}": 64_000 for number in range(3)},
    }


def test_flushes_while_another_thread_starts_the_runtime_share_one_sender(worker_env, metrics):
    source = """
        import threading, histostore
        from histostore.journal.handover import Handover
        from histostore.journal.delivery import Delivery
        is_starting, may_go_on, senders = threading.Event(), threading.Event(), set()
        Handover.sweep = lambda self: (is_starting.set(), may_go_on.wait())
        deliver = Delivery.deliver

        def noting_thread(*arguments, **options):
            senders.add(threading.current_thread())
            return deliver(*arguments, **options)

        Delivery.deliver = noting_thread
        first = threading.Thread(target=histostore.record, args=["job", 0.1])
        first.start()
        is_starting.wait()
        histostore.record("job", 0.1)
        is_flushed = histostore.flush(60)
        may_go_on.set()
        first.join()
        print(is_flushed, histostore.flush(60), *[each.name for each in senders])
    """
    assert run_program(source, worker_env).stdout.split() == ["True", "True", "histostore-sender"]
    assert counts(metrics) == {"job": 2}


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
        assert all(flushes)
        print(runs + next(handled) - 1)
    """
    sent = int(run_program(source, worker_env).stdout)
    assert counts(metrics) == {"job": sent}


def test_a_fold_may_be_interrupted_anywhere_by_another(worker_env):
    source = """
        import itertools, signal
        from histostore.journal.buffer import Series
        from histostore.journal.rows import count_runs
        series, runs = Series('job', False), itertools.count()

        def add_and_fold():
            series.times.extend((0.0, 0.1))
            next(runs)
            series.fold()

        def handler(*_):
            add_and_fold()
            signal.setitimer(signal.ITIMER_REAL, 0.00005)

        signal.signal(signal.SIGALRM, handler)
        handler()
        for _ in range(100_000):
            add_and_fold()
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(next(runs), sum(count_runs(row) for row in series.take_rows('').values()))
    """
    added, counted = run_program(source, worker_env).stdout.split()
    assert added == counted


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
