import gc
import json
import sys
import time
import weakref

import pytest

import histostore
from histostore.process.runtime import runtime
from histostore.storage.schema.tables import JOBS
from tests.webui.scenes import flush, minutes_ago, raised

THIS_FILE = "tests/query/test_errors.py"


def fail(error, job_class="Sync", **facts):
    histostore.record(job_class, 2.0, **{"outcome": "failure", "error": error, **facts})


def parse_badly():
    try:
        json.loads("{")
    except ValueError as error:
        return error


def error_from(source, path, module):
    try:
        exec(compile(source, path, "exec"), {"__name__": module})
    except Exception as error:
        return error


def test_an_error_has_its_type_own_frame_exact_times_and_latest_example(metrics):
    first, last = minutes_ago(25) - 7, minutes_ago(2) + 11
    fail(parse_badly(), at=last, job_id=42, queue="crm", outcome="retry")
    flush()
    fail(parse_badly(), at=first, job_id="older")
    fail(raised(KeyError, "someone@example.org"), at=first)
    flush()

    for period in ("1h", "24h"):
        parsing, key = metrics.errors(period=period).errors
        assert (parsing.error_type, parsing.count) == ("json.decoder.JSONDecodeError", 2)
        assert (parsing.first_at.timestamp(), parsing.last_at.timestamp()) == (first, last)
        assert [step.count for step in parsing.series] == [1, 1]
    line = parse_badly.__code__.co_firstlineno + 2
    assert parsing.location.to_dict() == {
        "file": THIS_FILE,
        "line": line,
        "function": "parse_badly",
    }
    assert parsing.example.job_id == "42" and parsing.example.worker
    assert [frame.file for frame in parsing.example.stack[:2]] == [THIS_FILE, "json/__init__.py"]
    assert (key.error_type, key.example.message) == ("KeyError", None)
    assert [each.count for each in metrics.errors("Sync", queue="crm").errors] == [1]
    job = metrics.job("Sync")
    assert (job.failed_seconds, job.last_failure_at.timestamp(), job.last_success_at) == (
        6,
        first,
        None,
    )


def test_neither_a_moved_line_nor_another_folder_makes_a_new_error(metrics):
    fail(error_from("1 / 0", "/srv/release-1/shop/tasks.py", "shop.tasks"), at=minutes_ago(2))
    fail(error_from("\n\n1 / 0", "/srv/release-2/shop/tasks.py", "shop.tasks"))
    flush()
    [error] = metrics.errors().errors
    assert (error.count, error.location.file, error.location.line) == (2, "shop/tasks.py", 3)


def test_an_application_installed_like_a_library_is_still_its_own_code(metrics):
    path = "/venv/site-packages/shop/tasks.py"
    fail(error_from("import json; json.loads('{')", path, "shop.tasks"), "shop.tasks.sync")
    flush()
    assert metrics.errors().errors[0].location.file == "shop/tasks.py"


def test_failures_of_older_workers_count_as_unknown_and_are_not_timed(metrics):
    runtime().add_row(JOBS, ("Sync", "default"), minutes_ago(1), {"failures": 3, "retries": 1})
    flush()
    assert metrics.job("Sync").failed_seconds is None
    fail(None, at=minutes_ago(1))
    fail(KeyError(), at=minutes_ago(1))
    flush()
    found = [(each.error_type, each.location, each.count) for each in metrics.errors().errors]
    assert found == [(None, None, 5), ("KeyError", None, 1)]


def test_awkward_exceptions_are_recorded(metrics_with):
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    def recurse():
        recurse()

    metrics = metrics_with(error_messages=True)
    looping = raised(ValueError, "\ud800" + "x" * 10_000)
    looping.__cause__ = looping.__context__ = looping
    with pytest.raises(RecursionError) as deep:
        recurse()
    for name, error in (("mute", raised(Mute)), ("looping", looping), ("deep", deep.value)):
        fail(error, name, job_id="\udfff")
    flush()
    examples = {each.job_class: each.example for each in metrics.errors().errors}
    assert examples["mute"].message == "(its __str__ raised)"
    assert examples["looping"].message == "?" + "x" * 499
    assert [frame.function for frame in examples["deep"].stack] == ["recurse"] * 40


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with 3.11")
def test_a_group_of_one_error_is_that_error(metrics):
    group = __builtins__["ExceptionGroup"]
    fail(raised(group, "", [group("", [parse_badly()])]), "one")
    fail(raised(group, "", [KeyError(), OSError()]), "two")
    flush()
    types = {each.job_class: each.error_type for each in metrics.errors().errors}
    assert types == {"one": "json.decoder.JSONDecodeError", "two": "ExceptionGroup"}


def test_no_local_stays_alive(metrics):
    class Secret:
        pass

    references = []

    @histostore.track("Sync")
    def job():
        secret = Secret()
        references.append(weakref.ref(secret))
        raise KeyError(secret)

    with pytest.raises(KeyError):
        job()
    gc.collect()
    assert references[0]() is None
    flush()
    assert metrics.errors().errors[0].location.function == "job"


def test_generated_types_take_bounded_room_however_many_processes_make_them(server, configure):
    for process in range(4):
        configure(url=server.url)
        for number in range(500):
            fail(type(f"Error{process}_{number}", (Exception,), {})())
        flush()
    errors = histostore.Metrics().errors().errors
    assert (len(errors), errors[0].error_type, errors[0].count) == (21, "(other)", 1980)
    assert len(server.client.keys("*:example:*")) == 21


def test_prometheus_counts_errors_by_type_and_waits_by_queue(metrics):
    for error in (raised(ValueError), error_from("int('x')", "a.py", "a"), None):
        fail(error, wait_seconds=0.025)
    flush()
    body = metrics.prometheus().decode()
    assert 'errors_total{error_type="ValueError",job_class="Sync",queue="default"} 2.0' in body
    assert 'errors_total{error_type="(unknown)",job_class="Sync",queue="default"} 1.0' in body
    assert 'queue_wait_seconds_bucket{le="0.02",queue="default"} 0.0' in body
    assert 'queue_wait_seconds_bucket{le="0.03",queue="default"} 3.0' in body


def test_the_last_success_outlives_the_rows(metrics):
    long_ago = int(time.time()) - 34 * 86_400
    for at in (long_ago, long_ago - 60):
        histostore.record("Monthly", 1, at=at)
        flush()
    assert metrics.job("Monthly").last_success_at.timestamp() == long_ago
