from datetime import timedelta

import pytest
import redis

from histostore import settings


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
        settings.load()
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
