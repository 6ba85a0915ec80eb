"""Python spells a path or a host name that is not UTF-8 with lone surrogates."""

import logging
import os
import socket
import threading

import pytest

import histostore
import webui
from histostore.alerting.checker import Checker
from tests.support.waiting import wait_until

TEXT = os.fsdecode(b"caf\xe9")
# It has no parent, since pytest cannot pass a captured line with this name between its processes.
LOGGER = logging.Logger(TEXT)
LOGGER.addHandler(logging.NullHandler())


def named_by_the_text(function):
    function.__code__ = function.__code__.replace(co_name=TEXT, co_filename=f"/app/{TEXT}.py")
    return function


@named_by_the_text
def fail():
    raise KeyError(TEXT) from OSError(TEXT)


@named_by_the_text
def hang(release):
    with histostore.track("hang", job_id=TEXT, tenant=TEXT):
        LOGGER.error("waiting")
        release.wait(120)


def test_it_hides_no_worker_and_stops_no_check_or_route(metrics_with, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: TEXT)
    metrics = metrics_with(error_messages=True, flush_interval=0.2, alerts="stuck:hang=100ms")
    for _ in range(30):
        with pytest.raises(KeyError), histostore.track("fail", job_id=TEXT, tenant=TEXT):
            fail()
    release = threading.Event()
    hanging = threading.Thread(target=hang, args=(release,))
    hanging.start()
    try:
        wait_until(
            lambda: any(run.stack and run.age_seconds > 0.1 for run in metrics.now().running),
            "the hung run's stack",
        )
        assert histostore.flush(30)
        Checker(metrics, 0).check()
        incidents = metrics.incidents().incidents
        assert {(each.kind, each.subject) for each in incidents} == {
            ("failing", "fail"),
            ("stuck", "hang"),
        }
        client = webui.create_app(authorize=lambda: True).test_client()
        assert client.get("/api/now").json["workers"][0]["host"] == "caf?"
        for rule in client.application.url_map.iter_rules():
            for query in ("", "job_class=fail", "format=csv", f"id={incidents[0].id}"):
                response = client.get(f"{rule.rule}?{query}")
                assert response.status_code < 500, response.request.url
                assert b"failed-parts" not in response.data, response.request.url
    finally:
        release.set()
        hanging.join()
