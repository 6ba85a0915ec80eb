import os
import platform
import re
import signal
import threading
from collections import Counter

import psutil
import pytest

from histostore.fleet import deaths
from tests.fleet.conftest import IDLE, MB, in_job, wait_until_seen
from tests.support.now import now_when
from tests.support.waiting import wait_until

ON_SIGTERM = "signal.signal(15, lambda *_: (histostore.report_exit('shutdown'), sys.exit()))\n"
KILL_SELF = "os.kill(os.getpid(), 9)"
KERNEL_KEEPS_EXIT_STATUS = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (6, 15)


def end(pid, number=signal.SIGKILL):
    os.kill(pid, number)
    wait_until(lambda: not psutil.pid_exists(pid), f"worker {pid} to be reaped")


def test_each_reason_that_a_worker_gives_is_recorded_once(supervisor, watch, stored):
    reporter = watch(queues=" mail, default ,")
    reasons = ["memory", "max_jobs", "max_time", "timeout", "lost_connection"]
    supervisor.spawn(*(f"histostore.report_exit({reason!r})" for reason in reasons), IDLE)
    supervisor.wait_for_ready_workers(1)
    reporter.stop()

    counts = [(c.supervisor, c.queue_group, c.reason, c.count) for c in stored.restarts().counts]
    assert sorted(counts) == sorted(("pool", "default,mail", reason, 1) for reason in reasons)


def test_a_reason_survives_os_exit_and_comes_with_the_memory_at_exit(supervisor, watch, stored):
    watch()
    supervisor.spawn("kept = hold(120); histostore.report_exit('memory'); os._exit(1)")

    restart = stored.only_restart()
    assert (restart.reason, restart.job_class, restart.signal) == ("memory", None, None)
    assert 120 * MB < restart.memory_bytes < 180 * MB


def test_the_first_reason_stands(supervisor, watch, stored):
    watch()
    supervisor.spawn("histostore.report_exit('timeout'); histostore.report_exit('shutdown')")
    assert stored.only_restart().reason == "timeout"


def test_kill_9_in_a_job_names_the_job_and_the_memory_and_is_one_failure(supervisor, watch, stored):
    reporter = watch()
    code = in_job("earlier", "pass") + "\n" + in_job("resize 🖼", "kept = hold(100); idle()")
    worker = supervisor.spawn_ready(code, IDLE)
    wait_until_seen(stored, 1, 100 * MB)
    end(worker)

    restart = stored.only_restart()
    reporter.stop()
    assert (restart.reason, restart.job_class) == ("crashed", "resize 🖼")
    assert 100 * MB < restart.memory_bytes < 160 * MB
    assert restart.signal in (("SIGKILL",) if KERNEL_KEEPS_EXIT_STATUS else ("SIGKILL", None))
    assert [(k.job_class, k.count) for k in stored.restarts().killers] == [("resize 🖼", 1)]
    assert stored.failures() == {"resize 🖼": 1}
    assert stored.metrics.job("resize 🖼", queue="mail").executions == 1
    assert supervisor.files() == []


def test_a_silent_worker_lists_the_job_that_died_with_it(start_supervisor, watch, stored):
    supervisor = start_supervisor(HISTOSTORE_FLUSH_INTERVAL="0.2")
    watch(pid=supervisor.pid, crashes="abrupt")
    hold_signal = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])"
    listed = in_job("in its status", "signal.sigwait([signal.SIGUSR1])")
    worker = supervisor.spawn("\n".join([hold_signal, listed, in_job("fatal", KILL_SELF)]))
    now_when(lambda now: now.running, "its status")
    os.kill(worker, signal.SIGUSR1)
    assert stored.only_restart().job_class == "fatal"

    def last_jobs(now):
        return [run.job_class for worker in now.workers for run in worker.last_running or ()]

    now_when(lambda now: last_jobs(now) == ["fatal"], "the job that its journal names")


def test_the_signal_of_an_unreaped_worker_is_known_on_any_kernel(supervisor, watch, stored):
    watch(crashes="abrupt")
    worker = supervisor.spawn_ready(in_job("parse"))
    wait_until_seen(stored, 1)
    os.kill(supervisor.pid, signal.SIGSTOP)
    os.kill(worker, signal.SIGUSR1)
    assert stored.only_restart().signal == "SIGUSR1"


def test_a_worker_killed_between_jobs_blames_none(supervisor, watch, stored):
    watch()
    worker = supervisor.spawn_ready(in_job("innocent", "pass") + "\nidle()", IDLE)
    end(worker)

    restart = stored.only_restart()
    assert (restart.reason, restart.job_class) == ("crashed", None)
    assert stored.failures() == {}


def test_a_worker_that_never_ran_a_job_can_crash_too(supervisor, watch, stored):
    watch()
    worker = supervisor.spawn_ready(IDLE, IDLE)
    wait_until_seen(stored, 1)
    end(worker)
    assert stored.only_restart().reason == "crashed"


def test_workers_too_short_lived_to_be_sampled_are_all_counted(supervisor, watch, stored):
    reporter = watch()
    supervisor.spawn(*[in_job("poison", KILL_SELF)] * 12, IDLE)
    supervisor.wait_for_ready_workers(1)
    reporter.stop()

    assert stored.reasons() == {"crashed": 12}
    assert stored.failures() == {"poison": 12}
    assert len(stored.restarts().recent) == 12


def test_workers_that_come_and_go_in_mid_reading_are_counted(
    supervisor, watch, stored, monkeypatch
):
    first = supervisor.spawn_ready(in_job("poison"), in_job("poison", KILL_SELF), IDLE)
    reporter, list_journals, pending = watch(), deaths.reader.journals_in, [first]

    def list_late(folder, **options):
        if pending and threading.current_thread().name == "histostore-reporter":
            end(pending.pop())
            supervisor.wait_for_ready_workers(2)
        return list_journals(folder, **options)

    monkeypatch.setattr(deaths.reader, "journals_in", list_late)
    supervisor.wait_for_ready_workers(2)
    reporter.stop()
    assert stored.reasons() == {"crashed": 2}


def test_jobs_in_several_threads_all_fail_and_none_is_blamed(supervisor, watch, stored):
    watch()
    code = (
        "import threading\n"
        "started = threading.Event()\n"
        "job = histostore.track('one')(lambda: (started.set(), time.sleep(600)))\n"
        "threading.Thread(target=job).start()\n"
        "started.wait()\n"
    )
    supervisor.spawn(code + in_job("two", KILL_SELF), IDLE)

    restart = stored.only_restart()
    assert (restart.job_class, restart.running) == (None, ("one", "two"))
    assert stored.failures() == {"one": 1, "two": 1}
    assert stored.restarts().killers == ()


def test_a_worker_behind_a_shell_is_one_worker(supervisor, watch, stored):
    reporter = watch()
    program = (
        "import histostore, os, time\n"
        "with histostore.track('wrapped'): open(os.environ['PID'], 'w').write(str(os.getpid()))"
        "; time.sleep(600)"
    )
    pid_file = supervisor.folder / "pid"
    supervisor.spawn(
        f"os.environ['PID'] = {str(pid_file)!r}\n"
        f"os.execvp('sh', ['sh', '-c', '\"$0\" -c \"$1\"; exit $?', sys.executable, {program!r}])",
        IDLE,
    )
    wait_until(lambda: pid_file.exists() and pid_file.read_text(), "the job to start")
    wait_until_seen(stored, 1)
    end(int(pid_file.read_text()))

    assert stored.only_restart().job_class == "wrapped"
    reporter.stop()
    assert stored.reasons() == {"crashed": 1}


def test_a_deploy_that_replaces_every_worker_records_nothing(supervisor, watch, stored):
    reporter = watch()
    workers = [supervisor.spawn_ready(ON_SIGTERM + IDLE, IDLE) for _ in range(3)]
    wait_until_seen(stored, 3)
    for worker in workers:
        end(worker, signal.SIGTERM)
    supervisor.wait_for_ready_workers(6)
    reporter.stop()
    assert stored.reasons() == {}


@pytest.mark.parametrize(("ending", "count"), [(KILL_SELF, 1), ("pass", 0)])
def test_a_job_fails_in_a_planned_stop_only_if_killed(supervisor, watch, stored, ending, count):
    reporter = watch()
    supervisor.spawn(in_job("draining", f"histostore.report_exit('shutdown'); {ending}"), IDLE)
    supervisor.wait_for_ready_workers(1)
    reporter.stop()
    assert stored.reasons() == Counter(stop_timeout=count)
    assert stored.failures().get("draining", 0) == count


def test_a_scale_down_is_no_crash_even_when_another_worker_is_recycled(supervisor, watch, stored):
    reporter = watch()
    recycle = "signal.signal(15, lambda *_: (histostore.report_exit('memory'), sys.exit()))\n"
    surplus = supervisor.spawn_ready()
    recycled = supervisor.spawn_ready(recycle + IDLE, IDLE)
    wait_until_seen(stored, 2)
    end(surplus, signal.SIGTERM)
    end(recycled, signal.SIGTERM)
    supervisor.wait_for_ready_workers(3)
    reporter.stop()
    assert stored.reasons() == {"memory": 1}


def test_a_scale_up_long_after_a_scale_down_is_no_crash(supervisor, watch, stored, monkeypatch):
    monkeypatch.setattr(deaths, "REPLACEMENT_SECONDS", 0.01)
    reporter = watch()
    worker = supervisor.spawn_ready()
    wait_until_seen(stored, 1)
    end(worker)
    wait_until_seen(stored, 0)
    supervisor.spawn_ready()
    reporter.stop()
    assert stored.reasons() == {}


def test_the_end_of_the_supervisor_ends_the_wait_and_is_no_restart(supervisor, watch, stored):
    reporter = watch()
    worker = supervisor.spawn_ready(in_job("cut short"))
    wait_until_seen(stored, 1)
    assert not reporter.wait(0.05)
    supervisor.kill_all()

    assert reporter.wait(30)
    wait_until(stored.failures, f"the job of worker {worker} to count as failed")
    reporter.stop()
    assert stored.reasons() == {}
    assert stored.failures() == {"cut short": 1}
    assert supervisor.files() == []


def test_a_script_s_sleep_commands_are_not_crashing_workers(supervisor, watch, stored):
    supervisor.run_here("import subprocess; subprocess.Popen(['sleep', '600'])")
    reporter = watch()
    supervisor.run_here("for _ in range(4): subprocess.run(['sleep', '0.3'])")
    reporter.stop()
    assert max(point.workers for point in stored.points()) > 1
    assert stored.reasons() == {}


def test_a_death_from_before_the_watch_is_a_lost_job_and_no_restart(supervisor, watch, stored):
    end(supervisor.spawn_ready(in_job("long ago")))
    reporter = watch()
    supervisor.spawn_ready()
    reporter.stop()
    assert (stored.reasons(), stored.failures(), supervisor.files()) == ({}, {"long ago": 1}, [])


def test_abrupt_counts_the_unreplaced_dead_but_not_siblings_that_stop(supervisor, watch, stored):
    orderly = "signal.signal(15, lambda *_: sys.exit())\n" + in_job("fine", "pass") + "\nidle()"
    sibling = supervisor.spawn_ready(orderly)
    end(supervisor.spawn_ready(in_job("fatal")))
    reporter = watch(crashes="abrupt")
    end(sibling, signal.SIGTERM)
    reporter.stop()

    assert stored.only_restart().job_class == "fatal"
    assert stored.reasons() == {"crashed": 1}


def test_a_framework_s_word_is_recorded_once_and_leaves_it_the_failure(supervisor, watch, stored):
    reporter = watch(crashes="told", count_failures=False)
    worker = supervisor.spawn_ready(in_job("fatal", "kept = hold(80); idle()"), IDLE)
    wait_until_seen(stored, 1, 80 * MB)
    end(worker)
    supervisor.wait_for_ready_workers(2)
    assert stored.reasons() == {}

    for _ in range(2):
        reporter.worker_ended("crashed", pid=worker, signal=signal.SIGKILL)
    restart = stored.only_restart()
    assert (restart.job_class, restart.signal) == ("fatal", "SIGKILL")
    assert restart.memory_bytes > 80 * MB
    assert stored.failures() == {}


@pytest.mark.parametrize(("own", "expected"), [("max_jobs", {"max_jobs": 1}), ("shutdown", {})])
def test_a_worker_s_own_reason_beats_the_framework_s(supervisor, watch, stored, own, expected):
    reporter = watch(crashes="told")
    worker = supervisor.spawn(f"histostore.report_exit({own!r})")
    wait_until(lambda: not psutil.pid_exists(worker), "the worker to end")
    reporter.worker_ended("crashed", pid=worker)
    assert stored.reasons() == expected


def test_a_stop_told_of_a_worker_not_yet_seen_stays_planned(supervisor, watch, stored):
    listed = []
    reporter = watch(crashes="told", workers=lambda: listed)
    recycle = "signal.signal(15, lambda *_: (histostore.report_exit('max_jobs'), sys.exit()))\n"
    worker = supervisor.spawn_ready(recycle + IDLE)
    reporter.worker_ended("shutdown", pid=worker)
    listed.append(worker)
    wait_until(lambda: any(point.workers for point in stored.points()), "the worker to be seen")
    end(worker, signal.SIGTERM)
    reporter.stop()
    assert stored.reasons() == {}


OWN_REPORTER = (
    "from histostore.fleet import Reporter\n"
    "Reporter({name!r}, queues='mail', workers='self').start()\n"
)


def test_a_worker_that_reports_on_itself_is_recorded_by_its_replacement(supervisor, stored):
    solo = OWN_REPORTER.format(name="solo")
    end(supervisor.spawn_ready(solo + in_job("fatal")))
    for _ in range(2):
        supervisor.spawn_ready(solo + "histostore.flush(30); idle()")
    restart = stored.only_restart()
    assert (restart.supervisor, restart.reason, restart.job_class) == ("solo", "crashed", "fatal")
    assert restart.memory_bytes > 5 * MB
    assert stored.failures() == {"fatal": 1}


def test_a_worker_that_reports_on_itself_records_its_own_reason(supervisor, stored):
    solo = OWN_REPORTER.format(name="solo")
    recycled = solo + "histostore.report_exit('max_jobs'); os._exit(0)"
    supervisor.spawn(recycled, solo, solo + "histostore.flush(30); idle()")
    supervisor.wait_for_ready_workers(1)
    assert stored.reasons() == {"max_jobs": 1}
