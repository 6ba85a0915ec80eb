"""Which classes the pages name for the workers' memory."""

import time

import histostore
from histostore.process.runtime import runtime
from histostore.storage.schema.fleet_tables import (
    HEAP_OBSTACLE_EVENTS,
    SUSPECTS,
    RestartEvent,
    Suspect,
)
from histostore.storage.schema.tables import Event
from tests.webui import scenes
from tests.webui.test_pages import text_of


def record_memory_restart(last_job, suspect):
    names = {"supervisor": "main", "queue_group": "q", "running": (last_job,)}
    restart = RestartEvent(at=time.time() - 120, reason="memory", suspect=suspect, **names)
    for table, series, row in restart.rows():
        runtime().add_row(table, series, restart.at, row)
    runtime().add_item(restart.to_event())
    runtime().add_row(SUSPECTS, *suspect.row(restart))


def test_restarts_are_explained_by_their_suspects_alone(insights_client):
    histostore.record("Elsewhere", 1, heap_growth_bytes=900_000_000)
    record_memory_restart("Last", Suspect("Leaks", "leak", 80_000_000))
    record_memory_restart("Last", Suspect("Leaks", "leak", 90_000_000))
    record_memory_restart("Spikes", Suspect("Spikes", "peak", 250_000_000))
    scenes.flush()

    home, fleet = insights_client.get("/"), insights_client.get("/fleet")
    assert text_of(home, "crash-highlight").endswith(
        "3 restarts for memory: Leaks kept 90 MB; Spikes peaked at 250 MB"
    )
    assert text_of(fleet, "leakers").endswith(
        "Leaks kept 90 MB 2 main Spikes peaked at 250 MB 1 main"
    )
    assert "Last Leaks kept 80 MB" in text_of(fleet, "recent")


def test_without_restarts_only_growth_that_shows_in_a_worker_is_listed(insights_client):
    for name, growth_bytes in (("Noise", 31_000), ("Slight", 2_000_000), ("Leaks", 30_000_000)):
        histostore.record(name, 1, heap_growth_bytes=growth_bytes, peak_memory_bytes=500_000_000)
    scenes.flush()

    listed = text_of(insights_client.get("/fleet"), "leakers")
    assert listed.endswith("Runs Leaks 30 MB 500 MB 1")


def test_the_page_says_why_the_heap_is_not_measured(insights_client):
    histostore.record("Job", 1)
    runtime().add_item(Event(HEAP_OBSTACLE_EVENTS, time.time() - 120, "the collector is off"))
    scenes.flush()

    assert text_of(insights_client.get("/fleet"), "leakers").endswith(
        "Not measured Heap growth is not measured where the collector is off."
    )
