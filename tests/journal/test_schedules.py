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
        declare(lambda connection, namespace: connection.fetch([("INCR", "declared")]))
    """)
    assert server.client.get("declared") == b"1"
