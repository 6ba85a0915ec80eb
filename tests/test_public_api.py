"""Programs written against a release keep working: these names may only be added to."""

import inspect

import pytest

import histostore
import webui
from histostore.fleet import Reporter
from histostore.integrations import celery, dramatiq, huey, rq, taskiq

PARAMETERS = {
    histostore.configure: "url",
    histostore.record: "job_class seconds * queue outcome wait_seconds cpu_seconds "
    "peak_memory_bytes heap_growth_bytes at",
    histostore.track: "job_class * queue wait_seconds",
    histostore.schedule: "job_class cron * timezone",
    histostore.flush: "timeout",
    histostore.mark_deploy: "label * at",
    histostore.report_exit: "reason",
    histostore.Metrics: "url * client namespace",
    histostore.Metrics.jobs: "self * period end q queue",
    histostore.Metrics.queues: "self * period end",
    histostore.Metrics.job: "self job_class * queue period end",
    histostore.Metrics.series: "self * queue period end",
    histostore.Metrics.deploys: "self * period end",
    histostore.Metrics.compare: "self deploy * at",
    histostore.Metrics.fleet: "self * period end",
    histostore.Metrics.restarts: "self * period end",
    Reporter: "supervisor * pid queues workers crashes count_failures",
    Reporter.start: "self",
    Reporter.stop: "self",
    Reporter.wait: "self timeout",
    Reporter.worker_ended: "self reason * pid job_class signal memory_bytes",
    celery.instrument: "app * supervisor ignore",
    dramatiq.instrument: "broker * supervisor ignore",
    huey.instrument: "huey * supervisor ignore name",
    taskiq.instrument: "broker * supervisor ignore name",
    **dict.fromkeys(
        (rq.Worker, rq.SimpleWorker, rq.SpawnWorker, rq.WorkerMixin), "* supervisor ignore"
    ),
    webui.create_app: "",
    webui.create_blueprint: "* authorize",
}


@pytest.mark.parametrize("function", PARAMETERS, ids=lambda function: function.__qualname__)
def test_a_released_call_still_fits(function):
    positional, _, keywords = (part.split() for part in PARAMETERS[function].partition("*"))
    signature = inspect.signature(function)
    assert list(signature.parameters)[: len(positional)] == positional
    assert set(keywords) <= signature.parameters.keys()
    signature.bind(*positional, **dict.fromkeys(keywords))


def test_the_package_exports_only_the_contract():
    assert sorted(histostore.__all__) == [
        "Metrics",
        "QueryError",
        "StoreError",
        "begin",
        "configure",
        "current",
        "flush",
        "mark_deploy",
        "mute",
        "record",
        "record_queue",
        "report_exit",
        "schedule",
        "track",
        "unmute",
    ]
