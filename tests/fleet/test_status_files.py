import os
import signal
import stat

import psutil
import pytest

from histostore.journal import status_layout, status_reader
from histostore.journal.status_reader import Job
from tests.fleet.conftest import in_job
from tests.support.waiting import wait_until

OPEN = "from histostore.process.runtime import runtime; status = runtime().open_status_file()\n"


def wait_for_end(pid):
    wait_until(lambda: not psutil.pid_exists(pid), f"worker {pid} to end")


def status_after_kill(supervisor, code):
    worker = supervisor.spawn_ready(code)
    os.kill(worker, signal.SIGKILL)
    wait_for_end(worker)
    [status] = status_reader.read_all(str(supervisor.folder))
    return status


def test_a_status_file_is_private_to_the_user_whatever_the_umask(supervisor):
    supervisor.spawn_ready("os.umask(0)\n" + in_job("secret"))
    [path] = supervisor.files()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("ending", ["pass", "histostore.report_exit('memory'); os._exit(0)"])
def test_an_orderly_exit_leaves_no_file(supervisor, ending):
    worker = supervisor.spawn(
        in_job("job", "say(os.listdir(os.environ['TMPDIR']))") + "\n" + ending
    )
    assert len(supervisor.word_from(worker)) == 1
    wait_for_end(worker)
    assert supervisor.files() == []


def test_with_insights_off_there_is_no_file(start_supervisor):
    supervisor = start_supervisor(HISTOSTORE_INSIGHTS="false")
    supervisor.spawn_ready(in_job("job"))
    assert supervisor.files() == []


def test_the_next_worker_removes_what_killed_processes_left(supervisor):
    watching = "from histostore.fleet import Reporter; Reporter('x', pid=os.getppid()).start()\n"
    status_after_kill(supervisor, watching + in_job("job"))
    assert len(supervisor.files()) == 3
    [owner] = supervisor.files("owner")
    os.utime(owner, (0, 0))  # no successor has come in time
    worker = supervisor.spawn_ready(in_job("job"))
    assert supervisor.files() == supervisor.files(f"slot-{worker}-") != []


def test_a_forked_child_neither_clears_the_job_nor_keeps_the_status_alive(supervisor):
    code = (
        "entry = status.begin('parent', 'q')\n"
        "if not os.fork():\n"
        "    status.end(entry); status.begin('child', 'q'); idle()\n"
        "idle()"
    )
    worker = supervisor.spawn(OPEN + code)
    supervisor.wait_for_ready_workers(2)
    os.kill(worker, signal.SIGKILL)
    wait_for_end(worker)

    [status] = status_reader.read_all(str(supervisor.folder))
    assert (status.is_alive, status.jobs) == (False, (Job("parent", "q"),))


def test_a_nested_track_leaves_the_outer_job_named(supervisor):
    code = "with histostore.track('outer'):\n    " + in_job("inner")
    assert status_after_kill(supervisor, code).jobs == (Job("outer", "default"),)


def test_any_name_comes_back_whole(supervisor):
    name = 'line\nbreak "\\ \x00 \u2028' + "🙂" * 490
    code = f"status.begin({name!r}, {name!r}); idle()"
    assert status_after_kill(supervisor, OPEN + code).jobs == (Job(name, name),)


def test_endless_names_fall_under_other_and_the_file_stops_growing(supervisor):
    code = (
        "for n in range(50_000): status.end(status.begin(f'job-{n}', 'q'))\n"
        "status.begin('job-7', 'q'); status.begin('one more', 'q'); idle()"
    )
    status = status_after_kill(supervisor, OPEN + code)
    assert status.jobs == (Job("job-7", "q"), Job("(other)", "(other)"))
    assert os.path.getsize(status.path) < status_layout.MAPPED_BYTES + 60_000


def test_more_jobs_at_once_than_entries_do_no_harm(supervisor):
    code = (
        "entries = [status.begin('many', 'q') for _ in range(5000)]\n"
        "for entry in entries: status.end(entry)\n"
        "status.begin('last', 'q'); idle()"
    )
    assert status_after_kill(supervisor, OPEN + code).jobs == (Job("last", "q"),)


def test_a_status_file_that_cannot_be_written_costs_one_warning_and_no_job(supervisor):
    code = (
        "import logging, resource\n"
        "warnings = []\n"
        "logging.getLogger('histostore').addFilter(lambda r: warnings.append(r.getMessage()))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "for _ in range(3):\n"
        "    with histostore.track('job'): pass\n"
        "say(warnings)"
    )
    [warning] = supervisor.word_from(supervisor.spawn(code))
    assert "set TMPDIR" in warning
    assert supervisor.files() == []
