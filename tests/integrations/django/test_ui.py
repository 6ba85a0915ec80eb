"""The UI inside a project, on real WSGI and ASGI servers."""

import contextlib
import re

import httpx
import pytest

import histostore
from tests.integrations.figures import documented
from tests.support.servers import free_port
from tests.support.waiting import wait_until

ODD_NAME = "mail/é 100%&x"
# By default one kills a slow worker, and the other closes a connection just as httpx reuses it.
SERVERS = {
    "wsgi": "gunicorn --bind 127.0.0.1:{} --timeout 0 django.core.wsgi:get_wsgi_application()",
    "asgi": "uvicorn --host 127.0.0.1 --port {} --timeout-keep-alive 600"
    " --factory django.core.asgi:get_asgi_application",
}


@pytest.fixture
def serve(project, figures):
    """Start a server, and return a function that makes a client for a user, or for nobody."""
    histostore.record(ODD_NAME, 0.1)
    assert histostore.flush(60)

    def start(kind):
        port = free_port()
        project.start(*SERVERS[kind].format(port).split(), HOME=str(project.folder))

        def client(user=None):
            made = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=90, trust_env=False)
            if user:
                made.cookies["sessionid"] = sessions[user]
            return project.commands.enter_context(made)

        def is_up():
            with contextlib.suppress(httpx.TransportError):
                return client().get("/admin/login/").status_code == 200

        sessions = dict(map(str.split, project.shell(LOG_IN).splitlines()))
        wait_until(is_up, "the server to start", timeout=90)
        return client

    return start


LOG_IN = """
from django.contrib.auth.models import User
from django.test import Client
for user in User.objects.all():
    client = Client()
    client.force_login(user)
    print(user.username, client.session.session_key)
"""


@pytest.mark.parametrize("kind", SERVERS)
def test_staff_and_scrapers_get_the_whole_ui_and_nobody_else_does(project, serve, kind):
    project.configure("HISTOSTORE_AUTH = 'scraper:secret'")
    client = serve(kind)
    staff, customer, nobody = client("staff"), client("customer"), client()

    home = staff.get("/jobs", follow_redirects=True)
    assert home.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert home.headers["Cache-Control"] == "no-store, private"
    links = set(re.findall(r'(?:href|src)="(/[^"&]*)"', home.text))
    assert len(links) > 10 and all(link.startswith("/jobs/") for link in links)
    assert {staff.get(link).status_code for link in links} == {200}
    assert staff.get("/jobs/api/job", params={"job_class": ODD_NAME}).json()["successes"] == 1
    assert staff.get("/jobs/?period=soon").status_code == 400
    assert staff.get("/jobs/é").status_code == 404
    assert staff.head("/jobs/now").status_code == 200

    assert {customer.get(link).status_code for link in {*links, "/jobs/metrics"}} == {403}
    assert {nobody.get(link).status_code for link in links if "/api/" not in link} == {302}
    assert nobody.get("/jobs/now").headers["Location"] == "/admin/login/?next=/jobs/now"
    assert nobody.get("/jobs/healthz").text == "ok\n"
    for path in ("/jobs/metrics", "/jobs/api/jobs"):
        assert nobody.get(path, auth=("scraper", "secret")).status_code == 200
        refused = nobody.get(path, auth=("scraper", "wrong"))
        assert (refused.status_code, refused.headers["WWW-Authenticate"][:5]) == (401, "Basic")
    # A proxy in front may ask for a password of its own.
    assert staff.get("/jobs/", auth=("proxy", "other")).status_code == 200


@pytest.mark.parametrize("kind", SERVERS)
def test_authorize_gets_djangos_request_and_replaces_the_staff_rule(project, serve, kind):
    project.configure(documented("django.rst", "django-authorize") + "LOGIN_URL = '/sign-in/'")
    client = serve(kind)

    assert client("operator").get("/jobs/").status_code == 200
    assert client("staff").get("/jobs/").status_code == 403
    assert client().get("/jobs/metrics").headers["Location"] == "/sign-in/?next=/jobs/metrics"


def test_authorize_may_be_async_or_respond_and_only_true_lets_anyone_in(project, serve):
    (project.folder / "rules.py").write_text(
        "from django.http import HttpResponse\n"
        "async def authorize(request):\n"
        "    verdicts = {'staff': True, 'customer': HttpResponse(status=418), 'operator': 'no'}\n"
        "    return verdicts[(await request.auser()).username]\n"
    )
    project.configure("HISTOSTORE_AUTHORIZE = 'rules.authorize'")
    client = serve("asgi")

    users = "staff", "customer", "operator"
    assert [client(user).get("/jobs/").status_code for user in users] == [200, 418, 500]


def test_links_keep_the_script_name_and_a_cache_keeps_no_answer(project):
    project.configure("""
        HISTOSTORE_AUTH = "scraper:secret"
        ALLOWED_HOSTS = ["testserver"]
        MIDDLEWARE.insert(0, "django.middleware.cache.UpdateCacheMiddleware")
        MIDDLEWARE.append("django.middleware.cache.FetchFromCacheMiddleware")
    """)
    project.shell("""
        from django.test import Client
        from django.urls import reverse
        assert reverse("histostore:home") == "/jobs/"
        client, password = Client(), {"Authorization": "Basic c2NyYXBlcjpzZWNyZXQ="}
        page = client.get("/jobs/", headers=password, SCRIPT_NAME="/shop")
        assert 'href="/shop/jobs/now"' in page.text
        assert client.get("/jobs/metrics", headers=password).status_code == 200
        assert client.get("/jobs/metrics").status_code == 401
    """)


def test_the_urls_cost_a_worker_none_of_the_uis_libraries(project):
    project.shell("""
        import sys
        from django.core.management import call_command
        call_command("check")
        assert "webui.django" in sys.modules
        assert not {"flask", "numpy", "plotly"} & {*sys.modules}
    """)


def test_a_project_with_no_logins_asks_for_the_password(project):
    project.configure("MIDDLEWARE, ALLOWED_HOSTS = [], ['testserver']")
    project.shell("""
        from django.test import Client, override_settings
        assert Client().get("/jobs/").status_code == 403
        with override_settings(HISTOSTORE_AUTH="scraper:secret"):
            assert Client().get("/jobs/").status_code == 401
    """)
