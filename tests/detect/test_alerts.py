import math

import pytest

from histostore import settings


def alerts(value):
    return settings.load(alerts=value).alerts


def test_text_as_people_type_it_equals_the_mapping():
    typed = alerts(" Stuck = 10m,, slow:App::Job=OFF;\nfailing:a b=20 %,no-workers=90s,crashing=5")
    mapping = {"stuck": "600s", "slow:App::Job": False, "failing:a b": 0.2, "no_workers": "90s"}
    assert typed == alerts({**mapping, "crashing": 5})


def test_the_most_specific_rule_wins_and_only_a_subjects_stands_alone():
    rules = alerts("stuck:a.b[1]=1m, stuck:a.b*=2m, stuck:a.*=off, stuck=4m")
    assert [tuple(rules.limit("stuck", name)) for name in ("a.b[1]", "a.bc", "a.c", "b")] == [
        (60, True), (120, True), (math.inf, True), (240, False),
    ]  # fmt: skip
    assert rules.limit("backlog", "a.c", 300).value == 300


@pytest.mark.parametrize(
    "entry",
    [
        "stuk=5m",
        "stuck",
        "stuck=soon",
        "stuck:=5m",
        "failing=20",
        "crashing=0",
        "backlog:mail=500",
        "slow=2",
        "slow:a=1s slow:b=2s",
    ],
)
def test_a_bad_value_names_its_entry(entry, monkeypatch):
    monkeypatch.setenv("HISTOSTORE_ALERTS", f"backlog=1h, {entry}")
    with pytest.raises(ValueError, match=f"HISTOSTORE_ALERTS entry '{entry}'"):
        settings.for_reader()


def test_a_public_url_with_a_password_is_refused_without_showing_it():
    with pytest.raises(ValueError, match="public_url") as refused:
        settings.load(public_url="https://me:secret@example.org")
    assert "secret" not in str(refused.value)
