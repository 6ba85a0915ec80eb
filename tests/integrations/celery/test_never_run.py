"""Tasks that never run, and those whose control flow only looks like a failure or a success."""

from datetime import datetime, timedelta, timezone

import pytest
from celery import chain, chord, group
from celery.backends.redis import ResultConsumer

from tests.integrations.figures import errors_of
from tests.support.brokers import IS_RABBITMQ, only_on_redis


def skipped(site, queue=None):
    jobs = site.metrics.jobs(queue=queue).jobs
    return {job.job_class: job.skipped for job in jobs if job.skipped}


@pytest.fixture
def start_with(site, tmp_path, monkeypatch):
    """Redis joins a chord itself. With files, ``celery.chord_unlock`` polls for it."""
    # Or a result would try to unsubscribe when it is collected, long after its Redis has gone.
    monkeypatch.setattr(ResultConsumer, "consume_from", lambda *_: None)

    def start(backend):
        url = site.env["EVENTS_URL"] if backend == "redis" else f"file://{tmp_path}"
        settings = {"result_backend": url, "result_chord_retry_interval": 0.1}
        settings["task_routes"] = {"leak": {"queue": "mail"}}
        site.producer.conf.update(settings)
        return site.start(size=2, settings=settings)

    return start


@pytest.fixture
def step(site):
    return lambda name, *args, **options: site.producer.signature(
        name, args, immutable=True, **options
    )


def test_unknown_expired_and_revoked_tasks_are_counted(site):
    worker = site.start()
    running, _ = site.begin("nap", 600)
    waiting = site.send("ok", queue="mail", shadow="shown")
    worker.wait_for_log("Task shown[")
    unknown = site.send("removed", queue="mail")
    if not IS_RABBITMQ:  # which drops it unless a worker has room
        site.send("burn", 0, expires=datetime.now(timezone.utc) - timedelta(hours=1))
    with site.producer.producer_or_acquire() as producer:
        producer.publish({"not": "a task"}, routing_key="mail", serializer="json")
    site.control().revoke(waiting, reply=True, limit=1, timeout=60)
    site.control().revoke(running, terminate=True)
    site.wait_for("the revoked task's turn", lambda: "shown" in skipped(site))
    site.send("ok")
    site.wait_for_executions(4)
    worker.stop()

    assert skipped(site, "mail") == {"shown": 1}
    assert skipped(site, "celery") == ({} if IS_RABBITMQ else {"burn": 1})
    assert site.counts("mail") == {"removed": (0, 1, 0), "(unknown)": (0, 1, 0), "shown": (0, 0, 0)}
    assert site.counts()["nap"] == (0, 1, 0)
    error = errors_of(site.metrics)["removed", "histostore.errors.NotRegistered"]
    assert error == (1, None, unknown)


@pytest.mark.parametrize("backend", ["redis", "files"])
def test_the_body_of_a_failed_chord_is_skipped_and_polling_is_no_retry(
    site, start_with, step, backend
):
    worker = start_with(backend)
    chord([step("nap", 1), step("ok")], step("burn", 0)).delay()
    chord([step("fail"), step("fail"), step("ok")], step("leak", 0)).delay()
    site.wait_for("both chords", lambda: "burn" in site.counts() and skipped(site))
    worker.stop()

    assert skipped(site) == skipped(site, "mail") == {"leak": 1}
    assert site.counts().get("celery.chord_unlock") == (None if backend == "redis" else (2, 0, 0))
    assert "histostore's" not in worker.log


@only_on_redis
def test_the_steps_behind_one_that_ends_for_good_are_skipped_once(site, start_with, step):
    worker = start_with("redis")
    hour_ago = datetime.now(timezone.utc) - timedelta(hours=1)
    firsts = [step("segfault"), step("stuck", time_limit=0.5), step("fail"), step("removed")]
    firsts += [step("flaky", 9), step("ok", expires=hour_ago), step("give_up", "FAILURE")]
    firsts.append(group(step("ok"), step("fail")))
    for count, first in enumerate(firsts, 1):
        rest = group(step("nap", 0), step("nap", 0)) | step("burn", 0, shadow="last")
        chain(first, step("leak", 0), rest).delay()
        site.wait_for(first.task, lambda count=count: skipped(site).get("last", 0) >= count)
    worker.stop()

    assert skipped(site) == {"ok": 1, "leak": 8, "nap": 16, "last": 8}
    assert "histostore's" not in worker.log


def test_a_state_that_a_task_stores_before_ignore_is_its_outcome(site, start_with):
    worker = start_with("redis")
    for how in ("FAILURE", "backend", "REVOKED", "PROGRESS"):
        site.send("give_up", how, shadow=how)
    site.wait_for_ends(4)
    worker.stop()

    failed = dict.fromkeys(["FAILURE", "backend"], (0, 1, 0))
    assert site.counts() == {**failed, "REVOKED": (0, 0, 0), "PROGRESS": (1, 0, 0)}
    assert skipped(site) == {"REVOKED": 1}
    assert {error.error_type for error in site.metrics.errors().errors} == {"KeyError"}
