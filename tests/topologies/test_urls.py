"""A URL works, or is refused with its fault named; a failed connection gets fitting advice."""

import pytest

import histostore
from histostore.settings import Settings
from histostore.storage.connection import Connection
from histostore.urls import GarbledURL, read_url
from tests.support.servers import RedisServer
from tests.support.topologies import sentinel, tls


def ask(url, *command):
    connection = Connection(Settings(url=url))
    try:
        with connection.explaining_errors():
            return connection.client.execute_command(*command)
    finally:
        connection.close()


@pytest.fixture(scope="module")
def secure():
    with tls() as running:
        yield running.url.partition("?")[::2]


@pytest.fixture(scope="module")
def plain():
    with RedisServer() as running:
        yield running


@pytest.mark.parametrize(
    "options",
    ["ssl_cert_reqs=CERT_NONE", "ssl_cert_reqs=none", "ssl_cert_reqs=CERT_REQUIRED&{ca}", "{ca}"],
)
def test_celerys_spellings_and_redis_pys_reach_a_tls_server(secure, options):
    url, ca = secure
    assert ask(f"{url}?{options.format(ca=ca)}", "PING")
    assert ask(f"{url.replace('rediss', 'redis')}?ssl=true&{options.format(ca=ca)}", "PING")


@pytest.mark.parametrize("options", ["", "ssl_cert_reqs=CERT_REQUIRED"])
def test_a_self_signed_certificate_is_refused_with_the_way_to_trust_it(secure, options):
    with pytest.raises(histostore.StoreError, match="ssl_ca_certs"):
        ask(f"{secure[0]}?{options}", "PING")


def test_the_advice_fits_the_error(secure, plain):
    for url, advice in (
        (secure[0].replace("rediss", "redis"), "use rediss://"),
        (f"{secure[0]}?ssl_ca_certs=/missing.pem", "Check the paths"),
        (f"{plain.url.replace('redis', 'rediss')}?socket_timeout=0.3", "use redis://|firewall"),
        (plain.url.replace("/0", "/99"), "lower database number"),
        (plain.url.replace("redis", "redis+cluster"), r"Take \+cluster out"),
        (plain.url.replace("redis", "redis+sentinel").replace("/0", "/jobs"), "sentinels' addr"),
    ):
        with pytest.raises(histostore.StoreError, match=advice):
            ask(url, "PING")


def test_a_brokers_option_is_ignored_and_the_database_is_kept(plain):
    url = plain.url.replace("/0", "/3/?visibility_timeout=3600&client_name=ours")
    assert {"db": 3, "name": "ours"}.items() <= ask(url, "CLIENT INFO").items()


def test_a_sentinel_url_takes_options_too():
    with sentinel() as running:
        url = f"{running.url.removesuffix('/0')}?db=2&client_name=ours"
        assert {"db": 2, "name": "ours"}.items() <= ask(url, "CLIENT INFO").items()


@pytest.mark.parametrize(
    ("url", "fault"),
    [
        ("redis://h/3;redis://h/3", "several servers"),
        ("redis://:secret@h/3;redis://:secret@i/3", "several servers"),
        ("redis://h,i/3", "several hosts"),
        ("redis://cache..invalid", "host name with an empty part"),
        ("redis://h/db3", "not /db3"),
        ("redis://h/0?sokcet_timeout=1", "sokcet_timeout"),
        ("redis://h/0?socket_timeout=soon", "socket_timeout=soon"),
        ("redis://h/0?ssl_cert_reqs=none", "rediss://"),
        ("rediss://h/0?ssl=false", "ssl=false"),
        ("rediss://h/0?ssl_cert_reqs=maybe", "ssl_cert_reqs=maybe"),
        ("redis+cluster://h/2", "only database 0"),
        ("redis+sentinel://h", "SERVICE"),
        ("redis+sentinel://h/jobs/db3", "not /db3"),
        ("redis+sentinel://h/jobs?master_name=jobs", "master_name"),
    ],
)
def test_a_part_that_cannot_be_used_is_named(url, fault):
    with pytest.raises(ValueError, match=fault) as raised:
        read_url(url)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("user", [":#secret", ":?secret", "app:1234#secret", ":?a&secret", ":/x"])
@pytest.mark.parametrize("form", ["redis://{}@cache:6379/0", "redis+sentinel://{}@cache"])
def test_a_password_that_cuts_the_url_short_leads_to_no_other_server(form, user):
    with pytest.raises(GarbledURL):
        read_url(form.format(user))


def test_an_at_sign_may_stand_in_an_option_or_a_sockets_path():
    assert read_url("redis://cache?password=a@b").options == {"password": "a@b"}
    assert read_url("unix:///run/redis@1.sock").options["unix_socket_path"] == "/run/redis@1.sock"
