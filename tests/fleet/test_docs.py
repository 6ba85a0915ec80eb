import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from histostore.storage.schema.fleet_tables import FLEET, SUSPECTS
from tests.conftest import PROJECT_ROOT
from tests.fleet.conftest import IDLE, wait_until_seen
from tests.support.waiting import wait_until

PAGE = (Path(__file__).parents[2] / "docs" / "fleet.rst").read_text()
LOOP, INSIDE = map(textwrap.dedent, re.findall(r"code-block:: python\n((?:\n| {4}.*\n)+)", PAGE))


def loop_over(job):
    return (
        "from types import SimpleNamespace\n"
        f"next_job = lambda: SimpleNamespace(name='send', queue='mail', run=lambda: {job})\n{LOOP}"
    )


def test_the_custom_loop_under_watch_tells_deploy_recycling_and_kill_apart(
    supervisor, stored, worker_env
):
    options = ["--pid", str(supervisor.pid), "--supervisor", "mailers", "--queues", "mail,default"]
    watch = subprocess.Popen(
        [sys.executable, "-m", "histostore", "watch", *options],
        env={**worker_env, "HISTOSTORE_INSIGHTS": "true"},
    )
    try:
        wait_until(stored.points, "the first sample", timeout=60)
        deployed = supervisor.spawn_ready(loop_over("(say('ready'), time.sleep(0.1))"), IDLE)
        os.kill(deployed, signal.SIGTERM)
        supervisor.wait_for_ready_workers(2)
        supervisor.spawn(loop_over("None"), loop_over("os.kill(os.getpid(), 9)"), IDLE)
        wait_until(lambda: stored.reasons()["crashed"], "the crash")
        supervisor.kill_all()
        assert watch.wait(30) == 0
    finally:
        watch.kill()
        watch.wait()

    assert stored.reasons() == {"max_jobs": 1, "crashed": 1}
    assert stored.failures() == {"send": 1}
    assert supervisor.files() == []


def test_the_reporter_inside_a_supervisor_samples_its_children(supervisor, stored):
    supervisor.spawn(
        "import subprocess; supervise_workers = lambda: subprocess.run(['sleep', '600'])\n" + INSIDE
    )
    wait_until_seen(stored, 1)


def test_the_stored_fields_are_as_documented():
    page = (PROJECT_ROOT / "docs" / "storage.rst").read_text()
    documented = re.findall(r"^(\w) +``(\w+)`` +(\d+) +(\d+) +(sum|max)", page, re.MULTILINE)
    assert documented == [
        (table.code, field.name, str(offset), str(field.bits // 8), field.merge)
        for table in (FLEET, SUSPECTS)
        for field, offset in zip(table.fields, table.byte_offsets, strict=False)
    ]
