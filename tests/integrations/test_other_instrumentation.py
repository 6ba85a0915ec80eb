"""Beside Sentry's SDK and OpenTelemetry, in the producer and the worker. Both report to a file."""

import pytest

from tests.integrations.figures import Figures, errors_of
from tests.integrations.harness import WorkerCommand
from tests.support.programs import run_program
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

SENTRY = """
import sentry_sdk
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.integrations.dramatiq import DramatiqIntegration
from sentry_sdk.integrations.rq import RqIntegration

class ToFile(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if (event := envelope.get_event()) and "exception" in event:
            with open(FOLDER + "/reported", "a") as file:
                print(event["exception"]["values"][-1]["type"], file=file)

sentry_sdk.init(
    "http://key@127.0.0.1/1",
    transport=ToFile,
    traces_sample_rate=1.0,
    integrations=[CeleryIntegration(), DramatiqIntegration(), RqIntegration()],
    default_integrations=False,
)
"""
OPENTELEMETRY = """
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

provider = TracerProvider()
exporter = ConsoleSpanExporter(out=open(FOLDER + "/reported", "a"))
provider.add_span_processor(SimpleSpanProcessor(exporter))
CeleryInstrumentor().instrument(tracer_provider=provider)
"""
JOBS = """
def ok(): pass
def fail(): raise ZeroDivisionError
"""
# Our set-up, the jobs' registration, the producer's code and the worker's command.
FRAMEWORKS = {
    "celery": (
        """
from celery import Celery
from histostore.integrations.celery import instrument
app = Celery("shop", broker=BROKER)
instrument(app)
""",
        "ok = app.task(ok); fail = app.task(fail, autoretry_for=[Exception], max_retries=1,"
        " default_retry_delay=0)",
        "ok.delay(); fail.delay()",
        "celery -A shop worker --concurrency=1 --without-mingle --without-gossip",
    ),
    "dramatiq": (
        """
import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Retries
from histostore.integrations.dramatiq import instrument
dramatiq.set_broker(RedisBroker(url=BROKER, middleware=[Retries(max_retries=1, min_backoff=10)]))
instrument(dramatiq.get_broker())
""",
        "ok, fail = dramatiq.actor(ok), dramatiq.actor(fail)",
        "ok.send(); fail.send()",
        "dramatiq shop --processes 1 --threads 1",
    ),
    "rq": (
        """
import redis, rq
from histostore.integrations.rq import Worker
queue = rq.Queue(connection=redis.Redis.from_url(BROKER))
""",
        "",
        "queue.enqueue(ok); queue.enqueue(fail, retry=rq.Retry(1))",
        "rq.cli worker -w shop.Worker --url {broker}",
    ),
}
CASES = [
    *((name, "sentry", order) for name in ("celery", "rq") for order in ("before", "after")),
    ("dramatiq", "sentry", "before"),  # it only follows brokers that are made later
    ("celery", "opentelemetry", "before"),
    ("celery", "opentelemetry", "after"),
]


@pytest.mark.parametrize(("framework", "other", "order"), CASES)
def test_both_see_every_job(framework, other, order, configure, worker_env, tmp_path):
    configure()
    figures = Figures("shop.")
    ours, registration, sending, command = FRAMEWORKS[framework]
    theirs = SENTRY if other == "sentry" else OPENTELEMETRY
    env = worker_env | {"PYTHONPATH": f"{worker_env['PYTHONPATH']}:{tmp_path}"}
    reported = tmp_path / "reported"
    reported.touch()
    with RedisServer() as broker:
        constants = f"BROKER, FOLDER = {broker.url!r}, {str(tmp_path)!r}"
        set_up = [theirs, ours] if order == "before" else [ours, theirs]
        (tmp_path / "shop.py").write_text("\n".join([constants, *set_up, JOBS, registration]))
        run_program(f"from shop import *; {sending}", env)
        with WorkerCommand(["-m", *command.format(broker=broker.url).split()], env, tmp_path):
            figures.wait_for_executions(3)
            wait_until(lambda: "ZeroDivisionError" in reported.read_text(), "their report", 60)

    assert figures.counts() == {"ok": (1, 0, 0), "fail": (0, 1, 1)}
    assert all(job.mean_wait_seconds > 0 for job in figures.jobs().values())
    assert errors_of(figures.metrics)["fail", "ZeroDivisionError"][:2] == (2, "fail")


def test_a_logged_error_reaches_sentry_too_and_keeps_its_place(metrics, worker_env):
    source = """
        import logging, histostore, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration

        class ToOutput(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    print(event["logger"])

        @histostore.track("mail")
        def send():
            logging.getLogger("smtp").error("refused")

        send()
        theirs = [LoggingIntegration(event_level=logging.ERROR)]
        sentry_sdk.init(
            "http://key@127.0.0.1/1",
            transport=ToOutput,
            integrations=theirs,
            default_integrations=False,
        )
        send()
    """
    assert run_program(source, worker_env).stdout == "smtp\n"
    [error] = metrics.errors().errors
    assert (error.error_type, error.location.function, error.count) == ("smtp", "send", 2)
