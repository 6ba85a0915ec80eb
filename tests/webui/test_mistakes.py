"""A caller's mistake is told to the caller, and a fault of ours is not."""

import pytest

import histostore
from histostore.cli.main import main
from tests.webui import scenes
from webui.pages import queues


@pytest.fixture
def broken(monkeypatch):
    def break_method(name, error):
        def fail(*args, **kwargs):
            raise error

        monkeypatch.setattr(histostore.Metrics, name, fail)

    return break_method


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/api/series?job_class=X", "no parameter 'job_class'; it takes queue, period"),
        ("/api/now?period=1h", "it takes none"),
        ("/api/jobs?queue=a&queue=b", "queue may be given only once"),
        ("/api/job", "job_class must not be empty"),
        ("/api/compare?deploy=", "deploy must not be empty"),
        ("/api/jobs?end=2027-01-01%2B01:00", "offset but no time"),
        ("/api/deploys?period=all&start=99999999999999999999", "start must be from 1970"),
        ("/api/jobs?period=1M", "months or minutes"),
    ],
)
def test_what_a_route_cannot_honour_is_refused(client, path, cause):
    response = client.get(path)
    assert response.status_code == 400 and cause in response.json["error"]


def test_one_name_is_not_taken_for_a_list_of_letters(metrics):
    with pytest.raises(histostore.QueryError, match="list of names"):
        metrics.timelines("job_class", "abc")


@pytest.mark.parametrize("error", [ValueError("oops"), KeyError("oops"), LookupError("oops")])
def test_our_fault_is_logged_and_answered_with_500(client, broken, caplog, error):
    broken("jobs", error)
    response = client.get("/api/jobs")
    assert response.status_code == 500 and "fault in histostore" in response.json["error"]
    assert "oops" not in response.text and "oops" in caplog.text


@pytest.mark.parametrize(
    ("method", "title"),
    [("problems", "Problems"), ("verdicts", "Deploys"), ("restarts", "Crashes")],
)
def test_a_part_that_fails_leaves_the_rest_of_the_page(
    insights_client, broken, caplog, method, title
):
    histostore.record("mail.send", 0.1)
    scenes.flush()
    broken(method, ValueError("oops"))
    for path in ("/", "/job?job_class=mail.send"):
        response = insights_client.get(path)
        assert response.status_code == 200 and "mail.send" in response.text
        assert f"log has: {title}." in response.text
    assert "oops" in caplog.text


@pytest.mark.parametrize("method", ["tenants", "profile", "errors"])
def test_a_card_that_fails_leaves_the_rest_of_a_classs_page(client, broken, method):
    histostore.record("mail.send", 0.1, outcome="failure", tenant="acme")
    scenes.flush()
    broken(method, ValueError("oops"))
    response = client.get("/job?job_class=mail.send")
    assert 'id="stats"' in response.text and f"log has: {method.title()}." in response.text


def test_a_chart_that_fails_leaves_the_table_of_queues(client, monkeypatch):
    histostore.record("mail.send", 0.1, queue="outbox")
    histostore.record_queue("outbox", 5)
    scenes.flush()
    monkeypatch.setattr(queues, "dataset", lambda *_: 1 / 0)
    response = client.get("/queues")
    assert response.status_code == 200 and "outbox" in response.text
    assert "log has: Slots, Backlog." in response.text


def test_our_fault_in_a_command_is_shown_as_ours(metrics, broken, capsys):
    broken("now", KeyError("oops"))
    with pytest.raises(SystemExit, match="2"):
        main(["now"])
    printed = capsys.readouterr().err
    assert "Traceback" in printed and "fault in histostore" in printed


def test_a_command_reads_through_the_configured_client(configure, server, capsys):
    configure(client=server.client)
    histostore.record("only.there", 1)
    scenes.flush()
    for arguments in (["mark-deploy", "v1"], ["top"]):
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        assert not ended.value.code
    assert "only.there" in capsys.readouterr().out
    assert [mark.label for mark in histostore.Metrics().deploys().deploys] == ["v1"]
