from datetime import timedelta

import pytest
import redis

import histostore
from histostore import settings
from histostore.urls import read_url
from tests.support.programs import run_program


@pytest.mark.parametrize(
    ("text", "expected"),
    [(text, True) for text in ("true", "True", "1", "yes", "ON", " on ")]
    + [(text, False) for text in ("false", "FALSE", "0", "no", "off", "")],
)
def test_booleans_are_read_as_people_type_them(text, expected, monkeypatch):
    monkeypatch.setenv("HISTOSTORE_INSIGHTS", text)
    assert settings.load().insights is expected


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        ("8H", 28_800),
        (" 8 hours ", 28_800),
        ("1h30m", 5400),
        ("1.5h", 5400),
        ("250ms", 0.25),
        ("3d", 259_200),
        (2.5, 2.5),
        (timedelta(minutes=2), 120),
    ],
)
def test_durations_are_read_as_people_type_them(value, seconds):
    assert settings.parse_duration(value, "period") == seconds


@pytest.mark.parametrize(
    "value",
    ["", "soon", "-1h", "0", "1h30", "1,5h", "nan", "1e9", "9" * 999, True, float("inf"), 10**400],
)
def test_an_unreadable_duration_is_refused(value):
    with pytest.raises(ValueError, match="period must be"):
        settings.parse_duration(value, "period")


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("HISTOSTORE_INSIGHTS", "maybe"),
        ("HISTOSTORE_RETENTION", "8 parsecs"),
        ("HISTOSTORE_RETENTION", "9999d"),
        ("HISTOSTORE_HEAP_SAMPLING", "2"),
        ("HISTOSTORE_NAMESPACE", "a{b}"),
        ("HISTOSTORE_AUTH", "hunter2"),
        ("REDIS_URL", "amqp://user:hunter2@broker"),
    ],
)
def test_an_error_names_the_variable_and_no_secret(variable, text, monkeypatch):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=variable) as raised:
        settings.for_reader()
    assert "hunter2" not in str(raised.value)


def test_an_argument_beats_our_variable_which_beats_redis_url(monkeypatch):
    assert settings.load().url == "redis://localhost:6379/0"
    monkeypatch.setenv("REDIS_URL", "redis://shared")
    assert settings.load().url == "redis://shared"
    monkeypatch.setenv("HISTOSTORE_URL", "redis://ours")
    assert settings.load().url == "redis://ours"
    assert settings.load(url=" REDIS://given ").url == "redis://given"


def test_one_retention_makes_room_for_the_other():
    assert settings.load(retention="5d").trend_retention == 5 * 86_400
    assert settings.load(trend_retention="2h").retention == 7200
    with pytest.raises(ValueError, match="trend_retention must not be shorter"):
        settings.load(retention="8h", trend_retention="2h")


def test_a_misspelt_setting_is_refused():
    with pytest.raises(TypeError, match="unknown setting 'insight'"):
        settings.load(insight=True)


def test_a_client_that_decodes_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"decode_responses=True.*pass a client without"):
        settings.load(client=redis.Redis(decode_responses=True))


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("redis://user:hunter2@cache:6380/2", "redis://cache:6380/2"),
        ("rediss://:hun@ter?2@cache?ssl_cert_reqs=none", "rediss://cache"),
        ("unix:///run/redis.sock?db=1&password=a@hunter2", "unix:///run/redis.sock"),
        ("redis+sentinel://a:1,b:2/jobs?sentinel_password=x", "redis+sentinel://a:1,b:2/jobs"),
    ],
)
def test_the_address_has_no_password(url, address):
    chosen = settings.load(url=url)
    assert chosen.address == address
    assert "hunter2" not in repr(chosen)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("NAMESPACE", '"shop"', "wrapped in quotes"),
        ("URL", "'redis://cache'", "wrapped in quotes"),
        ("TREND_RETENTION", "72", "no unit; write 72h"),
        ("RETENTION", "8", "no unit; write 8h"),
        ("TREND_RETENTION", "3M", "months or minutes"),
        ("HISTORY_RETENTION", "12 M", "months or minutes"),
        ("EXPECTED_ERRORS", "[Timeout]", "names of exceptions"),
    ],
)
def test_a_value_that_would_be_misread_is_refused_with_the_cause(name, text, cause, monkeypatch):
    monkeypatch.setenv(f"HISTOSTORE_{name}", text)
    with pytest.raises(histostore.QueryError, match=f"HISTOSTORE_{name}.*{cause}"):
        histostore.Metrics()


@pytest.mark.parametrize("name", sorted(settings.VARIABLES.keys() - {"auth", "expected_errors"}))
def test_a_huge_value_gets_a_short_message_that_names_the_setting(name):
    with pytest.raises(histostore.QueryError, match=name) as raised:
        settings.load(**{name: "x" * 100_000})
    assert len(str(raised.value)) < 600


@pytest.mark.parametrize(
    ("given", "hours"),
    [
        ({}, (8, 72, 360)),
        ({"retention": "28800"}, (8, 72, 360)),
        ({"trend_retention": "24h"}, (8, 24, 24)),
        ({"history_retention": "6h"}, (6, 6, 6)),
        ({"retention": "20d"}, (480, 480, 480)),
        ({"trend_retention": "24h", "history_retention": "30d"}, (8, 24, 720)),
    ],
)
def test_retentions_that_are_not_set_follow_those_that_are(given, hours):
    own = settings.load(**given)
    retentions = own.retention, own.trend_retention, own.history_retention
    assert tuple(seconds / 3600 for seconds in retentions) == hours


@pytest.mark.parametrize("first_line", ["", "histostore.configure(insights=False)"])
def test_a_worker_records_despite_mistakes_and_logs_only_its_own(first_line, worker_env, metrics):
    mistakes = {"PUBLIC_URL": "jobs.example.org", "AUTH": "secret", "ALERTS": '"stuck=10m"'}
    mistakes |= {"FLUSH_INTERVAL": "soon"}
    env = worker_env | {f"HISTOSTORE_{name}": text for name, text in mistakes.items()}
    source = f"""
        import histostore
        {first_line}
        for _ in range(50):
            histostore.record("job", 1)
        histostore.mark_deploy("v1")
    """
    (line,) = run_program(source, env).stderr.splitlines()
    assert "HISTOSTORE_FLUSH_INTERVAL" in line
    assert metrics.job("job").successes == 50


def test_a_bad_variable_that_an_argument_replaces_is_no_mistake(monkeypatch):
    monkeypatch.setenv("REDIS_URL", "amqp://broker")
    assert settings.for_reader(url="redis://cache").url == "redis://cache"


@pytest.mark.parametrize(
    ("options", "is_checked"),
    [("", True), ("?ssl_check_hostname=false", False), ("?ssl_cert_reqs=none", False)],
)
@pytest.mark.parametrize("start", ["rediss://cache", "rediss+cluster://cache"])
def test_tls_checks_the_host_name_unless_the_url_says_otherwise(start, options, is_checked):
    assert read_url(start + options).options["ssl_check_hostname"] is is_checked
