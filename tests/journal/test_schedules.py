"""A scheduled run says when it starts and how it ends, also when its process dies."""

import json

NOTE_EVENTS = """
from histostore.journal.unsent import Unsent
add = Unsent.add
def note(unsent, item):
    if getattr(item, "name", ""):
        print(item.name, item.text)
    add(unsent, item)
Unsent.add = note
"""


def test_the_ends_of_scheduled_runs_outlive_their_process(host):
    host.run("""
        from histostore.process.runtime import follow_schedule
        from histostore.recording.attempts import Attempts
        histostore.record("nightly", 1)
        follow_schedule("nightly")
        histostore.record("nightly", 2)
        Attempts().begin("job", "mail", "by hand", 0).finish()
        Attempts().begin("job", "mail", "sent", 0, schedule="hourly")
        os._exit(0)
    """)
    lines = host.run(NOTE_EVENTS + "assert histostore.flush(30)").stdout.splitlines()

    events = {name: json.loads(text)[2:4] for name, text in (n.split(" ", 1) for n in lines)}
    assert (len(lines), events) == (
        2,
        {"nightly": [None, "success"], "hourly": ["sent", "failure"]},
    )
    assert host.counts() == {"nightly": (2, 0), "job": (1, 1)}


def test_a_declaration_is_written_at_exit_by_a_process_that_recorded_nothing(server, host):
    host.run("""
        from histostore.process.runtime import declare
        declare(lambda connection, *_: connection.fetch([("INCR", "declared")]))
    """)
    assert server.client.get("declared") == b"1"


def test_a_living_process_restores_a_lost_schedule_and_undoes_no_edit(host):
    source = """
        import subprocess
        histostore.process.sender._RESTORE_SECONDS = 0
        histostore.schedule("lost", "@daily")
        histostore.schedule("edited", "@daily")
        assert histostore.flush(30)
        histostore.Metrics()._store.clear()
        edit = "import histostore as h; h.schedule('edited', '@daily', timezone='Asia/Tokyo')"
        subprocess.run([sys.executable, "-c", edit + "; assert h.flush(30)"], check=True)
        assert histostore.flush(30)
    """
    assert host.run(source).returncode == 0
    zones = {each.name: each.timezone for each in host.metrics.schedules().schedules}
    assert zones == {"lost": "UTC", "edited": "Asia/Tokyo"}
