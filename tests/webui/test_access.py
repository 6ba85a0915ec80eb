"""These go through Flask's test client, so no address named here is ever connected to."""

import flask
import pytest

import webui

GUARDED = ("/", "/api/jobs", "/metrics", "/fleet", "/assets/any/main.js", "/nowhere")


def host_app(blueprint):
    app = flask.Flask("host")
    app.add_url_rule("/", "index", lambda: "the host's own page")
    app.register_blueprint(blueprint, url_prefix="/admin/jobs")
    return app.test_client()


def test_a_password_guards_every_route_but_health(configure, monkeypatch):
    monkeypatch.setenv("HISTOSTORE_AUTH", "ops:pä:ss")
    configure()
    client = webui.create_app().test_client()
    for path in GUARDED:
        for wrong in (None, ("ops", "pä"), ("other", "pä:ss")):
            response = client.get(path, auth=wrong)
            assert response.status_code == 401
            assert response.headers["WWW-Authenticate"].startswith("Basic")
        assert client.get(path, headers={"Authorization": "Bearer x"}).status_code == 401
        response = client.get(path, auth=("ops", "pä:ss"), headers={"Host": "jobs.example"})
        assert response.status_code == (404 if path == "/nowhere" else 200)
    assert client.get("/healthz").status_code == 200


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.1:1", "[::1]:8000"])
def test_without_a_password_loopback_is_let_in(client, host):
    assert client.get("/", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["jobs.example", "localhost.example", "127.0.0.1.example", "[x"])
def test_without_a_password_a_foreign_host_is_refused(client, host):
    for path in GUARDED:
        assert client.get(path, headers={"Host": host}).status_code in (400, 403)


def test_without_a_password_another_machine_is_refused_and_told_the_remedy(client):
    response = client.get("/", environ_base={"REMOTE_ADDR": "192.0.2.1"})
    assert response.status_code == 403
    assert "HISTOSTORE_AUTH" in response.text


def test_no_auth_lifts_the_host_check(configure, monkeypatch):
    monkeypatch.setenv("HISTOSTORE_WEB_ANY_HOST", "1")
    configure()
    client = webui.create_app().test_client()
    assert client.get("/", headers={"Host": "jobs.example"}).status_code == 200


@pytest.mark.parametrize(
    "authorize",
    [lambda: "X-Staff" in flask.request.headers, lambda request: "X-Staff" in request.headers],
)
def test_authorize_decides_for_the_blueprint_alone(configure, authorize):
    configure()
    client = host_app(webui.create_blueprint(authorize=authorize))
    assert client.get("/admin/jobs/api/jobs").status_code == 403
    staff = {"X-Staff": "1", "Host": "jobs.example"}
    assert client.get("/admin/jobs/api/jobs", headers=staff).status_code == 200
    assert client.get("/admin/jobs/healthz").status_code == 200
    own = client.get("/")
    assert own.status_code == 200
    assert "Content-Security-Policy" not in own.headers


def test_authorize_may_redirect_to_a_login_page(configure):
    configure()
    client = host_app(webui.create_blueprint(authorize=lambda: flask.redirect("/login")))
    assert client.get("/admin/jobs/").location == "/login"


@pytest.mark.parametrize("authorize", [lambda: ("No", 403), lambda: int("private detail")])
def test_a_faulty_authorize_lets_nobody_in_and_shows_nothing(configure, authorize):
    configure()
    response = host_app(webui.create_blueprint(authorize=authorize)).get("/admin/jobs/api/jobs")
    assert response.status_code == 500
    assert "private detail" not in response.text


def test_a_blueprint_without_authorize_is_closed_outside_loopback(configure):
    configure()
    client = host_app(webui.create_blueprint())
    assert client.get("/admin/jobs/").status_code == 200
    assert client.get("/admin/jobs/", headers={"Host": "jobs.example"}).status_code == 403
