import json
import re

import pytest

import histostore
from tests.cli.support import error_line


def test_it_draws_a_bar_for_each_bucket_in_proportion(cli, shop):
    output = cli("job", "shop.send_email").stdout
    bars = re.findall(r"^ *(< \S+ ms) +(\d+) +(\S+%) *(█*)", output, re.MULTILINE)
    assert [(label, runs, share, len(bar)) for label, runs, share, bar in bars] == [
        ("< 30 ms", "30", "75.0%", 50),
        ("< 45 ms", "0", "0.0%", 0),
        ("< 65 ms", "10", "25.0%", 17),
    ]
    assert re.search(r"^failures +1\b", output, re.MULTILINE)


def test_bars_are_plain_where_the_terminal_has_only_ascii(cli, shop):
    assert "#" * 50 in cli("job", "shop.ping", PYTHONIOENCODING="ascii").stdout


def test_a_class_that_only_fails_has_no_times(cli, metrics):
    histostore.record("doomed", 1, outcome="failure")
    assert histostore.flush(timeout=60)
    output = cli("job", "doomed").stdout
    assert re.search(r"^p95 +Not enough data", output, re.MULTILINE)
    assert "only successful runs are timed" in output


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["shop.send_emial"], "Did you mean 'shop.send_email'?"),
        (["BUILD"], "Did you mean 'Report::Build'?"),
        (["zzz"], "histostore top"),
        (["shop.ping", "--queue", "mail"], "leave out --queue"),
    ],
)
def test_a_name_without_runs_gets_near_names_or_another_remedy(cli, shop, arguments, remedy):
    assert remedy in error_line(cli("job", *arguments))


@pytest.mark.parametrize("name", ["shop.send_email", "never.ran"])
def test_json_is_the_document_of_the_route(cli, shop, name):
    end = shop.jobs().to_dict()["end"]
    printed = json.loads(cli("job", name, "--json", "--end", end).stdout)
    assert printed == shop.job(name, end=end).to_dict()
