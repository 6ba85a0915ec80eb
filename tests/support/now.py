"""Waiting for what Metrics.now() says."""

import histostore
from tests.support.waiting import wait_until


def now_when(condition, what):
    """Return the first report that meets the condition. One that lacks a part does not."""
    metrics, latest = histostore.Metrics(), [None]

    def report_if_met():
        latest[0] = report = metrics.now()
        try:
            return condition(report) and report
        except LookupError:
            return None

    try:
        return wait_until(report_if_met, what, timeout=60)
    except AssertionError as error:
        raise AssertionError(f"{error}; the last report was {latest[0]}") from None


def queue_in(report, name):
    return {queue.queue: queue for queue in report.queues}[name]


def functions_of(run):
    return [frame.function for frame in run.stack or ()]
