import inspect
import logging
import smtplib
import subprocess
import sys
import time
from contextlib import suppress

import pytest

import histostore
from tests.support.programs import run_program

log = logging.getLogger("shop.mail")


class UpstreamError(Exception):
    pass


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return next(first + n for n, line in enumerate(lines) if text in line)


def errors_of(metrics):
    assert histostore.flush(30)
    return metrics.errors().errors


def test_each_line_of_one_function_has_its_count(metrics):
    @histostore.track
    def ship(order):
        order["address"]
        order["country"]

    for order in [{}] * 30 + [{"address": 1}] * 2:
        with suppress(KeyError):
            ship(order)

    [error] = errors_of(metrics)
    first, second = line_of(ship, "address"), line_of(ship, "country")
    assert [(each.line, each.count) for each in error.lines] == [(first, 30), (second, 2)]
    assert error.where.endswith(f"in ship, at the job's lines {first} (30×), {second} (2×)")


def test_a_shared_helper_s_errors_are_told_apart_by_cause_and_line(metrics):
    def call(cause):
        if cause:
            raise UpstreamError from cause

    def retried(function):
        return lambda *args, **kwargs: function(*args, **kwargs)

    def sync(at_login, at_fetch):
        call(at_login)
        call(at_fetch)

    for causes in [(PermissionError(), None), (None, ConnectionResetError())] * 3:
        with suppress(UpstreamError):
            histostore.track("sync")(retried(sync))(*causes)

    errors = errors_of(metrics)
    assert {e.cause_type: [(each.line, each.count) for each in e.lines] for e in errors} == {
        "PermissionError": [(line_of(sync, "call(at_login"), 3)],
        "ConnectionResetError": [(line_of(sync, "call(at_fetch"), 3)],
    }
    assert {(e.location.function, e.count) for e in errors} == {("call", 3)}


def test_equal_code_in_two_files_raises_two_errors(metrics):
    for name in ("stripe", "paypal") * 2:
        source = compile("def charge(): raise OSError", f"/srv/{name}.py", "exec")
        exec(source, module := {"__name__": name})
        with suppress(OSError), histostore.track("pay"):
            module["charge"]()

    counts = {each.location.file: each.count for each in errors_of(metrics)}
    assert counts == {"stripe.py": 2, "paypal.py": 2}


def test_a_gevent_time_limit_is_placed_at_the_task_s_line(metrics, worker_env, tmp_path):
    (script := tmp_path / "tasks.py").write_text(
        "from gevent import monkey; monkey.patch_all()\n"
        "import gevent, time, histostore\n"
        "def task():\n"
        "    with histostore.track('slow'), gevent.Timeout(0.01):\n"
        "        time.sleep(5)\n"
        "gevent.spawn(task).join()\n"
    )
    subprocess.run([sys.executable, script], env=worker_env, check=True, capture_output=True)

    [error] = metrics.errors().errors
    assert (error.location.file, error.location.line, error.lines[0].line) == ("tasks.py", 5, 5)


def test_the_cpu_of_a_child_process_is_the_job_s(metrics_with):
    metrics = metrics_with(insights=True, skip_first_job=False)
    burn = [sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"]
    with histostore.track("airflow"):
        subprocess.run(burn, check=True)
    subprocess.run(burn, check=True)
    with histostore.track("nap"):
        time.sleep(0.01)
    assert histostore.flush(30)

    assert 0.29 < metrics.job("airflow").mean_cpu_seconds < 0.6
    assert metrics.job("nap").mean_cpu_seconds < 0.1


def send_mail(recipients):
    for recipient in recipients:
        try:
            raise smtplib.SMTPRecipientsRefused({})
        except smtplib.SMTPException:
            log.exception("Failed to send to %s", recipient)


@pytest.mark.parametrize("has_messages", [False, True])
def test_a_success_that_logs_errors_counts_once_with_its_logger_and_place(
    metrics_with, has_messages
):
    metrics = metrics_with(error_messages=has_messages)
    for recipients in (["ann", "bo"], ["cy"], []):
        with histostore.track("mail"), histostore.track("step"):
            log.warning("a warning is no error")
            send_mail(recipients)
    with suppress(KeyError), histostore.track("mail"):
        log.error("about to fail")
        raise KeyError
    log.error("outside any job")

    [logged] = (each for each in errors_of(metrics) if each.logged and each.job_class == "mail")
    job = metrics.job("mail")
    assert (job.successes, job.failures, job.logged_errors) == (3, 1, 2)
    assert metrics.job("step").logged_errors == logged.count == 2
    assert (logged.error_type, logged.location.line) == ("shop.mail", line_of(send_mail, "log."))
    assert logged.example.message == ("Failed to send to cy" if has_messages else None)


@pytest.mark.parametrize("pattern", ["SMTPException", "shop.*"])
def test_an_expected_exception_or_logger_is_not_counted(metrics_with, pattern):
    metrics = metrics_with(expected_errors=pattern)
    histostore.track("mail")(send_mail)(["ann"])
    assert errors_of(metrics) == ()
    assert metrics.job("mail").logged_errors == 0


def test_an_expected_record_hides_no_other_of_its_run(metrics_with):
    metrics = metrics_with(expected_errors="chatty")
    with histostore.track("mail"):
        for name in ("chatty", "smtp", "chatty"):
            logging.getLogger(name).error("refused")
    assert [(each.error_type, each.count) for each in errors_of(metrics)] == [("smtp", 1)]


def test_logging_works_as_it_does_without_us(metrics, worker_env):
    source = """
        import logging, histostore
        earlier = logging.getLogRecordFactory()
        def with_host(*args, **kwargs):
            record = earlier(*args, **kwargs)
            record.host = "web-1"
            return record
        logging.setLogRecordFactory(with_host)
        with histostore.track("job"):
            logging.basicConfig(format="%(host)s %(funcName)s %(message)s")
            logging.makeLogRecord({"msg": "has no level"})
            logging.error("refused")
    """
    assert run_program(source, worker_env).stderr == "web-1 <module> refused\n"
    assert metrics.job("job").logged_errors == 1


def test_a_task_that_logs_every_refusal_and_returns_is_failing(metrics, monkeypatch):
    task, now = histostore.track("post_office.send_queued")(send_mail), time.time()
    for minutes_ago in range(60, -1, -1):
        monkeypatch.setattr("histostore.recording.run.time", lambda m=minutes_ago: now - 60 * m)
        for _ in range(12):
            task(["ann"] if minutes_ago < 10 else [])
    assert histostore.flush(30)

    [problem] = metrics.problems().problems
    assert (problem.kind, problem.subject) == ("failing", "post_office.send_queued")
    assert "successes that logged an error 0% → 100%" in problem.text
    assert problem.evidence.error.location.line == line_of(send_mail, "log.")


def test_a_record_factory_that_wraps_ours_is_not_the_place(metrics, worker_env):
    source = """
        import logging, histostore
        @histostore.track("job")
        def job():
            earlier = logging.getLogRecordFactory()
            logging.setLogRecordFactory(lambda *args: earlier(*args))
            logging.error("refused")
        job()
    """
    run_program(source, worker_env)
    assert [each.location.function for each in metrics.errors().errors] == ["job"]
