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


def test_without_a_guard_not_even_loopback_is_let_in_and_the_remedy_is_told(configure):
    configure()
    blueprint = host_app(webui.create_blueprint()), "/admin/jobs"
    for client, prefix in (blueprint, (webui.create_app().test_client(), "")):
        for path in GUARDED[:-1]:
            response = client.get(prefix + path)
            assert response.status_code == 403
            assert "HISTOSTORE_AUTH" in response.text and "authorize=" in response.text
        assert client.get(f"{prefix}/healthz").status_code == 200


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
