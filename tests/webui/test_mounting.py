"""Runs the examples of docs/web-ui.rst, each in a process of its own."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import histostore
from tests.webui import scenes

DOCS = Path(__file__).parents[2] / "docs" / "web-ui.rst"

# Each defines get(path, signed_in) for the application that the example built.
CLIENTS = {
    "Flask": """
        app.secret_key = "test"
        def get(path, signed_in):
            client = app.test_client()
            with client.session_transaction() as visitor:
                visitor["role"] = "admin" if signed_in else "guest"
            return client.get(path)
    """,
    "FastAPI": """
        from fastapi.testclient import TestClient
        def get(path, signed_in):
            return TestClient(app).get(path, auth=("ops", "secret") if signed_in else None)
    """,
}
VISIT = """
    import re
    assert get("/jobs/", False).status_code in (401, 403)
    home = get("/jobs/", True).text
    assert "mail.send" in home
    links = set(re.findall(r'(?:href|src)="(/[^"&]*)"', home))
    assert links and all(link.startswith("/jobs/") for link in links), links
    assert {get(link, True).status_code for link in links} == {200}
"""


def example(framework):
    pattern = rf"\n{framework}\n~+\n.*?code-block:: python\n\n(.*?)\n\n(?=\S)"
    return re.search(pattern, DOCS.read_text(encoding="utf-8"), re.DOTALL)[1]


@pytest.mark.parametrize("framework", CLIENTS)
def test_the_documented_example_serves_the_ui_behind_a_login(
    framework, configure, worker_env, tmp_path
):
    configure()
    histostore.record("mail.send", 0.1)
    scenes.flush()
    parts = (example(framework), CLIENTS[framework], VISIT)
    (tmp_path / "site_under_test.py").write_text("\n".join(map(textwrap.dedent, parts)))
    environment = dict(worker_env)
    if framework != "Flask":
        environment["HISTOSTORE_AUTH"] = "ops:secret"
    command = [sys.executable, str(tmp_path / "site_under_test.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
