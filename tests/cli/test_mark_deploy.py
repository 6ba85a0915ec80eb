import os
import subprocess
import sysconfig

import pytest

from tests.cli.support import error_line
from tests.conftest import PROJECT_ROOT
from tests.support.servers import RedisServer


def labels(metrics):
    return [deploy.label for deploy in metrics.deploys().deploys]


@pytest.fixture
def commit_label(tmp_path):
    def git(*arguments):
        settings = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *settings, *arguments], cwd=tmp_path, text=True)

    git("init", "--quiet")
    git("commit", "--allow-empty", "--no-gpg-sign", "--message", "Add foo to bar")
    return git("rev-parse", "HEAD")[:7], " Add foo to bar"


@pytest.mark.parametrize("words", [["d0f12ab3 Add foo"], ["d0f12ab3", "Add", "foo"]])
def test_a_label_is_stored_quoted_or_not(cli, metrics, words):
    assert cli("mark-deploy", *words).returncode == 0
    assert labels(metrics) == ["d0f12ab3 Add foo"]


def test_it_prints_where_it_wrote_without_the_password(cli, namespace):
    with RedisServer("--requirepass", "hunter2") as server:
        url = f"redis://:hunter2@127.0.0.1:{server.port}/0"
        result = cli("mark-deploy", "v1\x1b[2J", "--url", url)
    assert (
        result.stdout == f'Marked deploy "v1\\x1b[2J" in namespace {namespace} at {server.url}.\n'
    )


def test_the_script_labels_with_the_commit_of_the_repository_it_is_run_from(
    metrics, worker_env, tmp_path, commit_label
):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    script = PROJECT_ROOT / "scripts" / "mark_deploy"
    subprocess.run([script], env=worker_env | {"PATH": path}, cwd=tmp_path, check=True)
    (label,) = labels(metrics)
    short_hash, subject = commit_label
    assert label.startswith(short_hash) and label.endswith(subject)


def test_with_no_label_and_no_repository_it_says_so(cli, metrics, tmp_path):
    result = cli("mark-deploy", cwd=tmp_path, GIT_CEILING_DIRECTORIES=str(tmp_path.parent))
    assert "git" in error_line(result)
    assert labels(metrics) == []


def test_an_empty_label_from_an_unset_variable_is_refused(cli, metrics, tmp_path, commit_label):
    assert "label" in error_line(cli("mark-deploy", "", cwd=tmp_path))
    assert labels(metrics) == []


def test_with_recording_turned_off_it_does_not_claim_a_mark(cli, metrics):
    result = cli("mark-deploy", "v1", HISTOSTORE_ENABLED="off")
    assert (result.returncode, result.stdout, labels(metrics)) == (0, "", [])
    assert "HISTOSTORE_ENABLED" in result.stderr
