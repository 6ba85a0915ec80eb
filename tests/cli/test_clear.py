import pytest
import redis

import histostore
from tests.cli.support import error_line


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_it_asks_first_and_deletes_nothing_without_a_yes(cli, shop, namespace, answer):
    result = cli("clear", input=answer)
    assert f"namespace {namespace} at" in result.stdout
    assert "--yes" in error_line(result)
    assert len(shop.jobs().jobs) == 3


@pytest.mark.parametrize(("arguments", "answer"), [([], "y\n"), (["--yes"], "")])
def test_it_removes_its_own_namespace_and_nothing_else(
    cli, shop, configure, redis_url, namespace, arguments, answer
):
    configure(namespace=f"{namespace}:staging")
    histostore.record("neighbour", 1)
    assert histostore.flush(timeout=60)
    with redis.Redis.from_url(redis_url) as client:
        client.set(f"{namespace}-cache", "kept")
        assert cli("clear", *arguments, input=answer).returncode == 0
        assert client.get(f"{namespace}-cache") == b"kept"
    assert not shop.jobs().jobs
    assert [entry.job_class for entry in histostore.Metrics().jobs().jobs] == ["neighbour"]
