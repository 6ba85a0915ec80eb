"""The script in docs/other-loops.rst, run as it is written."""

from tests.integrations.figures import MB, Figures, documented
from tests.integrations.harness import WorkerCommand


def test_a_script_records_its_one_job_with_its_cost(configure, worker_env):
    configure(insights=True)
    env = worker_env | {"HISTOSTORE_INSIGHTS": "true", "HISTOSTORE_FLUSH_INTERVAL": "1h"}

    with WorkerCommand(["-c", documented("other-loops.rst", "cron")], env) as script:
        assert script.wait() == 0

    export = Figures().jobs(queue="cron")["nightly.export"]
    assert export.successes == 1
    assert export.mean_cpu_seconds > 0
    assert export.peak_memory_bytes > 10 * MB
