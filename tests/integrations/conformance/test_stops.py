"""A deploy asks a busy worker to stop, loses patience, and kills it. Settings are the defaults."""

import signal

import pytest

import histostore
from tests.integrations.conformance.pools import POOLS
from tests.integrations.conformance.test_pools import Day, last_word
from tests.support.now import now_when
from tests.support.programs import run_program
from tests.support.waiting import wait_until

# arq has none, since it cancels its jobs when it is asked to stop.
STOP_SIGNALS = {
    "Celery prefork": signal.SIGTERM,
    "RQ Worker": signal.SIGTERM,
    "Dramatiq, one thread": signal.SIGTERM,
    "Huey process": signal.SIGINT,
    "taskiq, plain functions": signal.SIGTERM,
    "Django db_worker": signal.SIGTERM,
}


@pytest.mark.parametrize("name", STOP_SIGNALS)
def test_a_stop_that_outlasts_its_grace_period_is_no_crash_and_names_the_job(name, deployment):
    pool, env = POOLS[name], deployment.env
    env |= pool.env | {"RQ_REDIS_URL": env["BROKER_URL"], "HISTOSTORE_INSIGHTS": "false"}
    day = Day(pool, deployment)
    day.produce("instrument_app()")
    day.start_worker()
    job_id = day.hold_a_slot("first")
    day.worker.wait_for_signal_handlers()
    day.worker.process.send_signal(STOP_SIGNALS[name])
    now_when(lambda now: now.workers[0].is_stopping, "the request to stop")
    day.worker.close()

    def collect():
        run_program("import histostore; assert histostore.flush(30)", env)
        return day.errors()

    error = wait_until(collect, "the lost job")["hold"]
    assert (error.error_type, error.example.job_id) == ("histostore.errors.StopTimedOut", job_id)
    report = histostore.Metrics().restarts()
    restarts = [(each.reason, last_word(each.job_class)) for each in report.recent]
    assert (restarts, report.vanished) == ([("stop_timeout", "hold")], ())
