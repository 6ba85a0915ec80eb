import uuid

import histostore
from tests.webui.scenes import flush, minutes_ago


def test_each_minutes_longest_run_is_kept_whoever_writes_first(metrics):
    ids = [str(uuid.uuid4()) for _ in range(15)]
    this_minute = minutes_ago(0)
    ago = [this_minute - 60 * minute for minute in range(21)]
    for scale in (0.5, 1, 0.25):
        for minute, job_id in enumerate(ids, 1):
            job_id = job_id if scale == 1 else "shorter"
            histostore.record("Sync", minute * scale, at=ago[minute], job_id=job_id)
        flush()
    histostore.record("Sync", 99, outcome="retry", at=ago[20], job_id="№ 7", queue="crm")
    flush()

    first, *rest = metrics.job("Sync").slowest
    assert (first.job_id, first.seconds, first.outcome) == ("№ 7", 99, "retry")
    assert first.at.timestamp() == ago[20] and first.worker
    assert [run.job_id for run in rest] == ids[:5:-1]
    assert metrics.job("Sync", queue="default", period="24h").slowest[0].job_id == ids[-1]
    inside = metrics.job("Sync", period="2m", end=ago[3] + 30).slowest
    assert [run.job_id for run in inside] == [ids[3], ids[2]]


def test_the_very_longest_is_listed_without_an_id_and_past_the_retention(metrics):
    histostore.record("Sync", 1, job_id="short")
    histostore.record("Sync", 7)
    histostore.record("Sync", 60, job_id="yesterday", at=minutes_ago(1440))
    flush()
    assert [(run.job_id, run.seconds) for run in metrics.job("Sync").slowest] == [
        (None, 7),
        ("short", 1),
    ]
    assert metrics.job("Sync", period="48h").slowest[0].job_id == "yesterday"
