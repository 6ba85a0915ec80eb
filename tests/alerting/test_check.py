"""`histostore check`, with real HTTP and SMTP servers to notify."""

import contextlib
import email
import email.policy
import itertools
import json
import random
import time
from collections import Counter

import click
import pytest
from aiosmtpd.controller import Controller

import histostore
from histostore.alerting.checker import Checker
from histostore.alerting.notifier import Notifier
from histostore.alerting.targets import Webhook
from histostore.cli.checking import run_checks
from histostore.storage.schema.keys import identify
from tests.alerting.conftest import (
    SECRET,
    checking,
    fail_nightly_jobs,
    receiver,
    record,
    start_checking,
)
from tests.cli.support import error_line
from tests.integrations.harness import WorkerCommand
from tests.support.servers import RedisServer, free_port
from tests.support.waiting import wait_until


def test_the_exit_status_tells_none_from_some_from_cannot_tell(cli, metrics):
    assert "No recent data" in error_line(cli("check"))
    record("other")
    calm = cli("check")
    assert (calm.returncode, calm.stdout.startswith("No problems in 1 class")) == (0, True)
    fail_nightly_jobs(queue="mail")
    result = cli("check", "--json")
    (found,) = json.loads(result.stdout)["problems"]
    assert (result.returncode, found["subject"], found["queues"]) == (1, "nightly", ["mail"])
    assert [cli("check", "--queue", pattern).returncode for pattern in ("m*", "reports")] == [1, 0]


def test_two_checks_and_a_restart_tell_of_an_incident_once_with_its_evidence(
    cli, metrics, hook, worker_env, namespace
):
    histostore.mark_deploy("v42", at=time.time() - 300)
    fail_nightly_jobs()
    env = {**worker_env, "HISTOSTORE_PUBLIC_URL": "https://jobs.example.org/ui/"}
    with checking(env, "--notify", hook.url), checking({**env, "HISTOSTORE_NOTIFY": hook.url}):
        hook.wait_for(1)
        assert cli("check", "--notify", hook.url).returncode == 1
        record()
        hook.wait_for(2)
    (began, ended), [incident] = hook.messages, metrics.incidents().incidents
    assert began["title"] == f"histostore ({namespace}): Problem, nightly"
    lines = began["message"].splitlines()
    assert lines[1].startswith("Since ") and lines[2].startswith(
        "Error: KeyError at tests/alerting"
    )
    assert lines[3] == "After deploy: v42"
    assert lines[-1] == f"https://jobs.example.org/ui/incident?id={incident.id}"
    assert (ended["type"], ended["message"][:27]) == ("success", "Recovered: nightly: failing")
    assert incident.ending == "recovered" and incident.evidence.error.job_id == "j-1"
    assert "recovered" in cli("incidents").stdout


def test_a_mute_keeps_a_problem_listed_and_stored_but_silent(cli, metrics, hook):
    record("other")
    fail_nightly_jobs("billing.close")
    assert cli("mute", " Failing:billing.*", "--for", "2h", "--reason", "known").returncode == 0
    result = cli("check", "--webhook", hook.webhook)
    assert result.returncode == 0 and "(muted until" in result.stdout and not hook.messages
    assert cli("mute", "--list").stdout.startswith("failing:billing.*  until ")
    assert [each.ending for each in metrics.incidents().incidents] == [None]
    scrape = metrics.prometheus().decode()
    assert 'histostore_problem_muted{kind="failing",subject="billing.close"} 1' in scrape
    assert cli("unmute", "failing:billing.*").returncode == 0
    assert cli("check", "--webhook", hook.webhook).returncode == 1
    assert [(each["event"], each["subject"]) for each in hook.messages] == [
        ("began", "billing.close")
    ]


def test_a_mute_ends_and_a_mistake_in_one_is_named(metrics):
    fail_nightly_jobs()
    histostore.mute("*", "0.3s")
    wait_until(lambda: metrics.problems().problems[0].muted_until is None, "the mute to end")
    for pattern, duration, cause in (
        ("faling:x", "1h", "did you mean failing"),
        ("billing.*", "1h", "names no kind"),
        ("*", "2", "no unit"),
        ("*", "1000d", "at most 90d"),
    ):
        with pytest.raises(histostore.QueryError, match=cause):
            histostore.mute(pattern, duration)
    with pytest.raises(LookupError, match="is not muted"):
        histostore.unmute("slow")


def test_turning_a_problem_off_is_no_recovery_and_readers_follow_the_checker(cli, metrics, hook):
    record("other")
    fail_nightly_jobs()
    cli("check", "--notify", hook.url)
    assert cli("check", "--notify", hook.url, HISTOSTORE_ALERTS="failing=off").returncode == 0
    assert [each["type"] for each in hook.messages] == ["failure", "warning"]
    assert "may not have recovered" in hook.messages[1]["message"]
    assert not metrics.problems().problems
    assert cli("check", HISTOSTORE_ALERTS="default").returncode == 1
    assert metrics.problems().problems


def test_a_failed_delivery_is_logged_without_secrets_and_sent_later(cli, metrics, hook):
    fail_nightly_jobs("<!channel> @everyone [a](https://b)\n")
    hook.status = 500
    refused = cli("check", "--notify", hook.url)
    assert "URL number 1 (json) was not delivered" in refused.stderr
    assert SECRET not in refused.stdout + refused.stderr
    hook.status = 200
    cli("check", "--notify", hook.url)
    (message,) = hook.messages
    assert "channel" in message["message"]
    assert not set("<>@[") & set(message["title"] + message["message"])


def test_a_target_that_hangs_delays_no_other_and_a_heartbeat_is_rare(metrics, hook, worker_env):
    fail_nightly_jobs()
    record("other")
    with receiver() as hanging, receiver() as heart:
        hanging.gate.clear()
        urls = [f"{hanging.url}{n}" for n in range(3)] + [
            f"json://127.0.0.1:{free_port()}",
            hook.url,
        ]
        env = worker_env | {
            "HISTOSTORE_NOTIFY": ",".join(urls),
            "HISTOSTORE_HEARTBEAT": heart.webhook,
        }
        with checking(env, "--remind", "0.5s"):
            hook.wait_for(3)
            wait_until(lambda: hanging.requests[2:] and heart.requests, "the other requests")
            assert len(hanging.requests) == 3 and not hanging.messages
            hanging.gate.set()
        assert len(heart.requests) == 1
    assert hook.messages[1]["message"].startswith("Still a problem: nightly")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--notify", f"nothing://{SECRET}"],
        [f"json://h/{SECRET}"],
        ["--webhook", SECRET],
        ["--heartbeat", SECRET],
    ],
)
def test_a_wrong_url_is_not_repeated(cli, arguments):
    assert SECRET not in error_line(cli("check", *arguments))


@pytest.mark.parametrize("source", ["raise ImportError", "__version__ = '1.9.4'"])
def test_without_a_recent_apprise_the_error_names_the_package(cli, tmp_path, source):
    (tmp_path / "apprise.py").write_text(source)
    assert "pip install" in error_line(cli("check", "--notify", "json://h", cwd=tmp_path))


def test_a_trial_message_goes_by_mail(cli):
    mails = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    smtp = Controller(
        Handler(), "127.0.0.1", free_port(), server_hostname="localhost", ready_timeout=60
    )
    smtp.start()
    try:
        url = f"mailto://127.0.0.1:{smtp.port}?from=jobs@example.org&to=ops@example.org"
        assert cli("check", "--test", "--notify", url).returncode == 0
    finally:
        smtp.stop()
    assert [mail["Subject"].rpartition(", ")[2] for mail in mails] == ["Test"]


@pytest.mark.parametrize("trouble", ["memory", "away"])
def test_trouble_with_redis_is_told_at_once_and_stored_later(
    server, configure, hook, worker_env, trouble
):
    configure(url=server.url)
    metrics = histostore.Metrics()
    env = worker_env | {"HISTOSTORE_URL": server.url, "HISTOSTORE_ALERTS": "store=0.5s"}
    with checking(env, "--webhook", hook.webhook):
        wait_until(lambda: metrics.incidents().last_check_at, "a first check", timeout=90)
        server.client.config_set("maxmemory", 1) if trouble == "memory" else server.stop()
        hook.wait_for(1)
        server.client.config_set("maxmemory", 0) if trouble == "memory" else server.start()
        hook.wait_for(2)
    began, ended = hook.messages
    assert (began["kind"], ended["event"], ended["id"]) == ("store", "ended", began["id"])
    assert ("maxmemory" in began["text"]) == (trouble == "memory")
    assert [(each.id, each.ending) for each in metrics.incidents().incidents] == [
        (began["id"], "recovered")
    ]


def test_a_mute_holds_while_redis_is_away(server, configure):
    configure(url=server.url, alerts="store=0.1s")
    histostore.mute("*", "1h")
    checker = Checker(histostore.Metrics(), 30)
    checker.check()
    server.stop()

    def incidents():
        with pytest.raises(histostore.StoreError):
            checker.check()
        return [*checker.state.incidents.values()]

    [tracked] = wait_until(incidents, "the incident", 60)
    assert (tracked.incident.kind, tracked.is_muted) == ("store", True)


def test_a_broker_that_is_down_is_a_problem_until_it_is_back(configure, worker_env, tmp_path):
    configure(alerts="broker=1s")
    metrics = histostore.Metrics()
    with RedisServer() as broker:
        source = f"import celery; app = celery.Celery(broker={broker.url!r})\n"
        source += "from histostore.integrations.celery import instrument; instrument(app)"
        (tmp_path / "shop.py").write_text(source)
        with WorkerCommand(
            ["-m", "celery", "-A", "shop", "worker", "-P", "solo", "--without-mingle"],
            worker_env,
            tmp_path,
        ) as worker:
            readings = metrics._store.live.readings
            wait_until(lambda: any(each.trend[2:] for each in readings()), "three readings", 60)
            broker.stop()
            [found] = wait_until(lambda: metrics.problems().problems, "the problem", 60)
            assert (found.key, found.queues) == ("broker:celery", ("celery",))
            wait_until(
                lambda: b"histostore_queue_depth" not in metrics.prometheus(), "the depth to go"
            )
            broker.start()
            back_at = time.time()
            wait_until(lambda: not metrics.problems().problems, "its end", 60)
            # The gaps between the last five readings say how soon the last one is stale.
            wait_until(lambda: sum(at > back_at for at, _ in readings()[0].trend) >= 5, "readings")
            worker.stop()
            wait_until(lambda: not metrics.problems().has_recent_data, "the loss of sight", 60)
    assert metrics.problems().text == "No worker runs; queues are not measured."


def test_checkers_that_are_killed_store_each_incident_once_and_tell_every_target(
    metrics, worker_env
):
    chance, names, kills = random.Random(27), [f"job{n}" for n in range(6)], 0
    with contextlib.ExitStack() as stack:
        hooks = [stack.enter_context(receiver()) for _ in range(2)]

        def start():
            process = stack.enter_context(
                start_checking(worker_env, *(f"--webhook={each.webhook}" for each in hooks))
            )
            stack.callback(process.kill)
            return process

        def heard(hook, event):
            return Counter(each["subject"] for each in hook.messages if each["event"] == event)

        checkers = [start() for _ in range(3)]
        wait_until(lambda: metrics.incidents().last_check_at, "a first check", timeout=90)
        for name in names:
            fail_nightly_jobs(name)
            time.sleep(chance.uniform(0, 0.3))
            checkers.pop(0).kill()
            checkers.append(start())
            kills += 1
            wait_until(
                lambda name=name: name in str(metrics.incidents().incidents), "its incident", 90
            )
            record(name)
        wait_until(
            lambda: all(len(heard(each, "ended")) == len(names) for each in hooks),
            "the endings",
            120,
        )
    stored = metrics.incidents().incidents
    assert sorted((each.subject, each.ending) for each in stored) == [
        (name, "recovered") for name in names
    ]
    for each in hooks:
        assert set(heard(each, "began")) == set(names)
        assert {message["id"] for message in each.messages} == {incident.id for incident in stored}
        assert len(each.messages) <= 2 * len(names) + kills


def test_a_new_target_hears_of_an_incident_that_came_and_went_while_its_lock_was_held(
    metrics, hook
):
    checker = Checker(metrics, 0)

    def check_in_a_new_process():
        target = Webhook(hook.webhook, 1, metrics.settings)
        pace = {"every_seconds": 0, "remind_seconds": 3600}
        notifier = Notifier(target, checker.store, is_wanted=lambda _: True, scope="", **pace)
        checker.check()
        notifier.offer(checker.state, checker.now())
        notifier.wait()

    with checker.store.lock(f"told:{identify(f'{hook.webhook} ').digest}"):
        fail_nightly_jobs()
        check_in_a_new_process()
        record()
        check_in_a_new_process()
    [incident] = metrics.incidents().incidents
    assert incident.ending == "recovered" and not hook.messages
    wait_until(lambda: time.time() > incident.ended_at.timestamp() + 1, "the next second")
    check_in_a_new_process()
    assert [each["event"] for each in hook.messages] == ["began", "ended"]


@pytest.mark.parametrize("trouble", ["memory", "away"])
def test_checks_from_cron_tell_of_trouble_with_redis_once_and_close_it(
    server, configure, cli, hook, trouble
):
    configure(url=server.url)

    def events_after_a_check():
        variables = {"HISTOSTORE_URL": server.url, "HISTOSTORE_ALERTS": "store=0.01s"}
        cli("check", "--webhook", hook.webhook, **variables)
        return [each["event"] for each in hook.messages]

    assert events_after_a_check() == []
    server.client.config_set("maxmemory", 1) if trouble == "memory" else server.stop()
    events_after_a_check()
    assert events_after_a_check() == events_after_a_check() == ["began"]
    server.client.config_set("maxmemory", 0) if trouble == "memory" else server.start()
    assert events_after_a_check() == events_after_a_check() == ["began", "ended"]
    [incident] = histostore.Metrics().incidents().incidents
    assert {each["id"] for each in hook.messages} == {incident.id}
    assert (incident.kind, incident.ending) == ("store", "recovered")


def test_a_restarted_check_closes_a_page_that_redis_has_forgotten(
    server, configure, hook, monkeypatch, tmp_path
):
    configure(url=server.url)
    monkeypatch.setattr("histostore.alerting.notifier._UNKNOWN_SECONDS", -60)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fail_nightly_jobs()
    for _ in range(2):
        with contextlib.suppress(click.exceptions.Exit, click.ClickException):
            run_checks(histostore.Metrics(), None, (), (), (hook.webhook,), (), "24h", False, False)
        server.client.flushall()
    assert [(each["event"], each["ending"]) for each in hook.messages] == [
        ("began", None),
        ("ended", "removed"),
    ]


@pytest.mark.parametrize("damage", [None, "{", '{"incidents": 3}'])
def test_open_incidents_go_on_and_end_after_the_state_is_lost(metrics, damage):
    def check():
        Checker(metrics, 0).check()
        return {(each.id, each.subject): each.ending for each in metrics.incidents().incidents}

    fail_nightly_jobs("mended", "broken")
    first = check()
    assert [*first.values()] == [None, None]
    client, key = metrics._store.client, metrics._store.snapshot().keys.check("state")
    client.set(key, damage) if damage else client.delete(key)
    record("mended")
    assert check() == {key: "recovered" if key[1] == "mended" else None for key in first}


def test_two_checkers_give_one_outage_one_id_and_the_next_another(server, configure, monkeypatch):
    configure(url=server.url, alerts="store=0.01s")
    checkers, ids = [Checker(histostore.Metrics(), 0) for _ in range(2)], []
    clock = itertools.count(time.time() // 3600 * 3600)
    monkeypatch.setattr(Checker, "now", lambda _: next(clock))
    for checker in checkers:
        checker.check()
    for _ in range(2):
        server.stop()
        for checker in checkers * 2:
            with pytest.raises(histostore.StoreError):
                checker.check()
        tracked = (each for checker in checkers for each in checker.state.incidents.values())
        ids += {each.incident.id for each in tracked if not each.incident.ending}
        server.start()
        for checker in checkers:
            checker.check()
    assert len(ids) == len(set(ids)) == 2
