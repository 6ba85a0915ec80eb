import json

import histostore
from tests.webui.scenes import flush, raised


def test_it_lists_errors_with_their_place_and_a_job_id(cli, configure):
    configure(error_messages=True)
    assert "No failure or retry" in cli("errors").stdout
    for name in ("Sync", "Sync", "Mail"):
        error = raised(ValueError, "\x1b[31mred")
        histostore.record(name, 1, outcome="failure", error=error, job_id="j-1")
    flush()
    lines = cli("errors", "--stack", "-n", "1").stdout.splitlines()
    assert lines[0].split() == ["2", "ValueError", "Sync"]
    assert "tests/webui/scenes.py:" in lines[1] and lines[2].endswith("job j-1")
    assert lines[3].strip() == r"\x1b[31mred" and lines[-1].startswith("1 of 2")
    [error] = json.loads(cli("errors", "Mail", "--json").stdout)["errors"]
    assert error == histostore.Metrics().errors("Mail").to_dict()["errors"][0]
    assert "j-1" in cli("job", "Sync").stdout
