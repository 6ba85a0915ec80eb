import json
import re
import signal

import pytest

import histostore
from histostore.query.columns import class_columns
from tests.cli.support import Terminal, error_line
from tests.integrations.harness import WorkerCommand
from tests.support.servers import RedisServer


def table(result):
    assert result.returncode == 0, result.stderr
    headings, *rows = (re.split(r"\s{2,}", s.strip()) for s in result.stdout.splitlines()[:-1])
    return {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for row in rows}


def test_it_lists_every_class_with_most_total_time_first(cli, shop):
    rows = table(cli("top"))
    assert list(rows) == ["Report::Build", "shop.send_email", "shop.ping"]
    expected = {"runs": "41", "successes": "40", "failures": "1", "total": "1.25 s", "wait": "2 s"}
    assert expected.items() <= rows["shop.send_email"].items()
    assert (rows["shop.ping"]["p95"], rows["shop.ping"]["wait"]) == ("2 ms", "-")
    assert "peak" not in rows["shop.ping"]


def test_insights_add_the_cost_columns(cli, configure):
    configure(insights=True)
    histostore.record("heavy", 30, cpu_seconds=15, peak_memory_bytes=200_000_000)
    assert histostore.flush(timeout=60)
    row = table(cli("top", "--sort", "peak", HISTOSTORE_INSIGHTS="true"))["heavy"]
    assert (row["cpu"], row["cpu%"], row["peak"], row["growth"]) == ("15 s", "50%", "200 MB", "-")


def test_every_figure_of_a_summary_has_a_column(configure):
    configure(insights=True)
    histostore.record("any", 1)
    assert histostore.flush(timeout=60)
    (entry,) = histostore.Metrics().jobs().to_dict()["jobs"]
    assert entry.keys() - {column.figure for column in class_columns(insights=True)} == {
        "job_class",
        "expected_failures",
        "expected_retries",
        "nested_seconds",
        "logged_errors",
    }


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["--sort", "Runs"], ["shop.ping", "shop.send_email", "Report::Build"]),
        (["--sort", "p95_seconds", "--reverse", "-n", "2"], ["shop.ping", "shop.send_email"]),
        (["--sort", "name"], ["Report::Build", "shop.ping", "shop.send_email"]),
        (["--sort", "wait", "--reverse"], ["shop.send_email", "Report::Build", "shop.ping"]),
        (["--filter", "SHOP", "--queue", "default"], ["shop.ping"]),
        (["--by-queue"], ["default", "mail"]),
    ],
)
def test_it_sorts_and_filters_with_unmeasured_figures_last(cli, shop, arguments, names):
    assert list(table(cli("top", *arguments))) == names


@pytest.mark.parametrize(("column", "remedy"), [("speed", "p95"), ("cpu", "HISTOSTORE_INSIGHTS")])
def test_a_column_that_is_not_there_is_refused_with_the_remedy(cli, column, remedy):
    assert remedy in error_line(cli("top", "--sort", column))


def test_json_is_the_document_of_the_route(cli, shop):
    end = shop.jobs().to_dict()["end"]
    printed = json.loads(cli("top", "--json", "--period", "2h", "--end", end).stdout)
    assert printed == shop.jobs(period="2h", end=end).to_dict()


def test_an_empty_store_says_so(cli):
    result = cli("top")
    assert result.returncode == 0
    assert result.stdout.startswith("No runs from")


def test_names_stay_text(cli, metrics):
    plain = ["[bold]x[/bold] :smile:", "Задача 🎉", "long." * 100]
    for name in [*plain, "a\x1b[2Jb\nc"]:
        histostore.record(name, 1)
    assert histostore.flush(timeout=60)
    result = cli("top")
    assert set(table(result)) == {*plain, r"a\x1b[2Jb\nc"}
    assert r"\u0417" in cli("top", PYTHONIOENCODING="ascii").stdout


def test_a_narrow_terminal_loses_whole_columns_but_never_the_sorted_one(shop, worker_env):
    with Terminal(["top", "--sort", "max"], worker_env, columns=60) as terminal:
        terminal.wait_for("Too narrow for: successes")
        lines = terminal.text.splitlines()
    assert max(map(len, lines)) <= 60
    assert {"busy", "p95", "max"} <= set(lines[0].split())
    assert lines[2].startswith("shop.send_email")
    assert "…" not in "".join(lines)


def test_watch_redraws_a_terminal_and_restores_it_on_ctrl_c(shop, worker_env):
    with Terminal(["top", "--watch", "--interval", "0.1"], worker_env, columns=120) as terminal:
        terminal.wait_for("shop.ping")
        histostore.record("shop.newcomer", 1)
        assert histostore.flush(timeout=60)
        terminal.wait_for("shop.newcomer")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.wait() == 130
        assert "\x1b[?1049l" in terminal.raw  # Leaves the alternate screen.
        assert "Traceback" not in terminal.text


def test_watch_outlasts_an_outage(worker_env):
    with RedisServer() as server:
        arguments = ["-m", "histostore", "top", "--watch", "--interval", "0.1", "--url", server.url]
        with WorkerCommand(arguments, worker_env) as top:
            top.wait_for_log("No runs")
            server.stop()
            top.wait_for_log("warning: ")
            tables_so_far = top.log.count("No runs")
            server.start()
            top.wait_for_log("No runs", count=tables_so_far + 1)


def test_watch_with_json_prints_one_document_a_line(shop, worker_env):
    arguments = ["-m", "histostore", "top", "--watch", "--json", "--interval", "0.1", "-n", "1"]
    with WorkerCommand(arguments, worker_env) as top:
        top.wait_for_log("\n", count=2)
        documents = [json.loads(line) for line in top.log.splitlines()[:2]]
    assert [[entry["job_class"] for entry in d["jobs"]] for d in documents] == [
        ["Report::Build"]
    ] * 2


def test_skipped_jobs_get_a_column_and_a_page_of_their_own(cli, shop):
    assert "skipped" not in table(cli("top"))["shop.ping"]
    histostore.record("stale", 0, outcome="skipped")
    assert histostore.flush(timeout=60)

    name, row = next(iter(table(cli("top", "--sort", "skipped")).items()))
    assert (name, row["runs"], row["skipped"]) == ("stale", "0", "1")
    assert re.search(r"skipped +1\b", cli("job", "stale").stdout)


def test_a_class_that_holds_slots_only_to_fail_is_first(cli, shop):
    for _ in range(120):
        histostore.record("always.fails", 300, outcome="failure")
    assert histostore.flush(timeout=60)
    name, figures = next(iter(table(cli("top")).items()))
    assert (name, figures["busy"]) == ("always.fails", "10 h")


def test_an_expired_range_is_not_called_idle(cli, shop):
    result = cli("top", "--end", "2020-01-01")
    assert "no longer kept" in result.stderr and "No runs" not in result.stdout
