"""What paging and chat services are sent. Apprise is pointed at a server of the test's own."""

import importlib
from dataclasses import replace

import pytest

from histostore.alerting.checker import Checker
from histostore.alerting.notifier import Notifier
from histostore.alerting.targets import AppriseTarget, Webhook, split_urls
from tests.alerting.conftest import fail_nightly_jobs, record
from tests.alerting.test_tracking import MISSED, NO_WORKERS, Story

LONG_NAMES = [f"shop.__main__.{'x' * 480}{n}" for n in range(10)]


@pytest.fixture
def tell(metrics_with, hook, monkeypatch):
    """Return a function that checks, and delivers to the given URL."""
    metrics, local = metrics_with(public_url="https://jobs.example.org"), f"http://{hook.address}"
    plugins = {
        name: importlib.import_module(f"apprise.plugins.{name}")
        for name in ("pagerduty", "opsgenie", "jira", "splunk", "discord")
    }
    for name in ("pagerduty", "opsgenie", "jira"):
        lookup = getattr(plugins[name], f"{name.upper()}_API_LOOKUP")
        for region in lookup:
            monkeypatch.setitem(lookup, region, local)
    monkeypatch.setattr(plugins["splunk"].NotifySplunk, "notify_url", local)
    monkeypatch.setattr(plugins["discord"].NotifyDiscord, "notify_url", local)

    def check_and_tell(url):
        checker, target = Checker(metrics, 0), AppriseTarget(url, 1, metrics.settings)
        checker.check()
        notifier = Notifier(
            target, checker.store, is_wanted=bool, scope="", every_seconds=0, remind_seconds=3600
        )
        notifier.offer(checker.state, checker.now())
        notifier.wait()
        return {each.subject: each.id for each in metrics.incidents().incidents}

    return check_and_tell


def test_pagerduty_gets_a_page_for_each_incident_and_only_the_right_one_resolves(tell, hook):
    fail_nightly_jobs(*LONG_NAMES[:6])
    ids = tell("pagerduty://key@token")
    assert sorted(each["dedup_key"] for each in hook.messages) == sorted(ids.values())
    for each in hook.messages:
        summary = each["payload"]["summary"]
        assert len(summary) <= 1024 and summary.endswith(f"incident?id={each['dedup_key']}")
    record(LONG_NAMES[2])
    tell("pagerduty://key@token")
    assert [(each["event_action"], each["dedup_key"]) for each in hook.messages[6:]] == [
        ("resolve", ids[LONG_NAMES[2]])
    ]


def test_splunk_on_call_recovers_only_that_incident(tell, hook):
    fail_nightly_jobs(*LONG_NAMES[:2])
    ids = tell("splunk://route@key")
    record(LONG_NAMES[1])
    tell("splunk://route@key")
    assert [each["message_type"] for each in hook.messages] == ["CRITICAL", "CRITICAL", "RECOVERY"]
    assert hook.messages[2]["entity_id"] == ids[LONG_NAMES[1]]
    assert max(len(each["state_message"]) for each in hook.messages) <= 400


@pytest.mark.parametrize("url", ["opsgenie://key", "jira://key"])
def test_opsgenie_is_closed_by_alias_from_another_process(tell, hook, url):
    fail_nightly_jobs()
    [alias] = tell(url).values()
    record()
    tell(url)
    assert hook.messages[0]["alias"] == alias
    assert hook.requests[1:] == [f"/{alias}/close?identifierType=alias"]


def test_ten_problems_fit_one_discord_message(tell, hook):
    fail_nightly_jobs(*LONG_NAMES)
    tell(f"discord://{'1' * 18}/{'t' * 60}")
    [message] = hook.messages
    assert len(message["content"]) <= 2000 and message["content"].endswith(" more.")


def test_mattermost_shows_underscores_as_they_are(tell, hook):
    fail_nightly_jobs("shop.__main__.send_mail")
    tell(f"mmost://{hook.address}/token")
    assert r"Problem: shop.\_\_main\_\_.send\_mail: " in hook.messages[0]["text"]


def test_a_storm_is_one_incident_and_one_page(tell, hook):
    fail_nightly_jobs(*(f"job{n}" for n in range(2000)))
    assert list(tell("pagerduty://key@token")) == ["(many)"]
    fail_nightly_jobs("late")
    tell("pagerduty://key@token")
    [message] = hook.messages
    assert "2,000 are failing at once" in message["payload"]["summary"]


def test_a_message_that_may_have_arrived_gets_few_tries_but_a_page_never_stops(tell, hook):
    fail_nightly_jobs()
    hook.status = 500
    for url, tries in ((hook.url, 5), ("pagerduty://key@token", 8)):
        hook.requests.clear()
        for _ in range(8):
            tell(url)
        assert len(hook.requests) == tries


def test_urls_are_parted_by_commas_but_their_recipients_are_not():
    assert split_urls(["mailto://h?to=a@b,c@d, json://h,", "json://h"]) == [
        "mailto://h?to=a@b,c@d",
        "json://h",
    ]


def test_a_page_that_cannot_be_closed_holds_up_no_later_page(tell, hook, monkeypatch):
    monkeypatch.setattr(AppriseTarget, "_close_by_alias", lambda *_: False)
    fail_nightly_jobs("first")
    tell("opsgenie://key")
    record("first")
    tell("opsgenie://key")
    fail_nightly_jobs("second")
    ids = tell("opsgenie://key")
    assert [each["alias"] for each in hook.messages] == [ids["first"], ids["second"]]


def test_a_reminder_says_what_is_left_of_an_incident(metrics, hook):
    story, target = Story(), Webhook(hook.webhook, 1, metrics.settings)
    pace = {"every_seconds": 60, "remind_seconds": 600}
    notifier = Notifier(target, metrics._store.checks, is_wanted=bool, scope="", **pace)
    for problem in (replace(NO_WORKERS, _explains=(MISSED,)), NO_WORKERS, MISSED):
        story.check(10, problem)
        notifier.offer(story.state, story.now)
        notifier.wait()
    assert [each["text"] for each in hook.messages] == [
        *[NO_WORKERS.text] * 2,
        "nightly: missed (it began with mail: no workers)",
    ]
