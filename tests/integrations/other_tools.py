"""Other instrumentation, set up before or after ours as OTHER_TOOLS says. It sends nothing."""

import os


def around(instrument, taskiq_broker=None):
    order = os.environ.get("OTHER_TOOLS")
    if order != "before":
        instrument()
    if order is not None:
        import sentry_sdk

        sentry_sdk.init(dsn="", traces_sample_rate=1.0)
        if taskiq_broker is not None:
            from opentelemetry.sdk.trace import TracerProvider
            from taskiq.instrumentation import TaskiqInstrumentor

            TaskiqInstrumentor().instrument_broker(taskiq_broker, tracer_provider=TracerProvider())
    if order == "before":
        instrument()
