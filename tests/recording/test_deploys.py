import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import histostore
from tests.support.programs import run_program


def labels(metrics, **window):
    return [deploy.label for deploy in metrics.deploys(**window).deploys]


def test_fifty_hosts_within_a_minute_make_one_mark(metrics):
    # They straddle the start of a minute.
    first = time.time() // 60 * 60 - 625
    with ThreadPoolExecutor(8) as hosts:
        list(
            hosts.map(lambda late: histostore.mark_deploy("v1 Add foo", at=first + late), range(50))
        )
    assert labels(metrics) == ["v1 Add foo"]


def test_other_labels_and_later_marks_stand_apart(metrics):
    minute = time.time() // 60 * 60 - 600
    for label, seconds in (("v1", 1), ("<b>v2</b> 🚀", 2), ("v1\n", 3), ("v1", 62)):
        histostore.mark_deploy(label, at=minute + seconds)
    assert labels(metrics) == ["v1", "<b>v2</b> 🚀", "v1"]


def test_marks_show_across_midnight(metrics):
    midnight = (time.time() - 3600) // 86_400 * 86_400
    histostore.mark_deploy("late", at=midnight - 120)
    histostore.mark_deploy("early", at=midnight + 120)
    assert labels(metrics, end=midnight + 1800) == ["late", "early"]


def test_the_label_defaults_to_the_commit(metrics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"No label was given.*Pass a label"):
        histostore.mark_deploy()
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Add föö\n\nBody"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)
    assert [histostore.mark_deploy()] == labels(metrics) == [f"{commit[:8]} Add föö"]


@pytest.mark.parametrize("wrong", [{"label": " "}, {"at": 1}, {"at": time.time() + 86_400}])
def test_a_wrong_mark_is_refused(wrong, metrics):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        histostore.mark_deploy(**{"label": "v1", **wrong})


def test_a_release_is_marked_when_the_fleet_changes_to_it(worker_env, metrics):
    for release in ("v1", "v1", "v2", "v1"):
        source = "import histostore; histostore.record('job', 1)"
        run_program(source, {**worker_env, "HISTOSTORE_RELEASE": release})
    assert labels(metrics) == ["v1", "v2", "v1"]
