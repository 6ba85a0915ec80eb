import json

import pytest

import histostore
from tests.cli.support import error_line


def test_now_lists_queues_runs_and_workers_with_names_as_text(cli, configure):
    configure(flush_interval="1h")
    histostore.record_queue("mail", 4120, oldest_age_seconds=840)
    with histostore.track("reports\x1b[31m", queue="mail", job_id="id-7"):
        assert histostore.flush(30)
        text, document = cli("now").stdout, json.loads(cli("now", "--json").stdout)

    assert text.splitlines()[1].split()[:4] == ["mail", "4,120", "14", "min"]
    assert "reports\\x1b[31m" in text and "id-7" in text and "alive" in text
    assert [run["job_id"] for run in document["running"]] == ["id-7"]


def test_now_says_when_there_is_no_worker(cli):
    assert cli("now").stdout.startswith("No worker is running in namespace")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("shop", "MODULE:OBJECT"),
        ("no_such_module:app", "No module named 'no_such_module'"),
        ("json:missing", "no attribute 'missing'"),
        ("json:dumps", "is a function; name a Celery app"),
    ],
)
def test_probe_names_what_is_wrong_with_its_target(cli, target, cause):
    assert cause in error_line(cli("probe", target))
