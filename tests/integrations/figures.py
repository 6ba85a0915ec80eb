"""Reads back what a worker has stored, in shapes that a test can compare whole."""

import re
import textwrap
from pathlib import Path

import histostore
from tests.support.waiting import wait_until

DOCS = Path(__file__).parents[2] / "docs"
MB = 1024 * 1024


class Figures:
    """Job names are given without `prefix`, the module that a test's jobs live in."""

    def __init__(self, prefix=""):
        self.metrics = histostore.Metrics()
        self._prefix = prefix

    def jobs(self, **filters):
        jobs = self.metrics.jobs(**filters).jobs
        return {job.job_class.removeprefix(self._prefix): job for job in jobs}

    def counts(self, **filters):
        """Successes, failures and retries, by job name."""
        jobs = self.jobs(**filters)
        return {name: (job.successes, job.failures, job.retries) for name, job in jobs.items()}

    def skipped(self):
        return {name: job.skipped for name, job in self.jobs().items() if job.skipped}

    def wait_for_executions(self, count):
        def have_arrived():
            return sum(job.executions for job in self.jobs().values()) >= count

        try:
            wait_until(have_arrived, f"{count} executions", timeout=90)
        except AssertionError as error:
            raise AssertionError(f"{error}; there are {self.counts()}") from None

    def restarts(self):
        """Reason, job name and signal of each restart, oldest first."""
        report = self.metrics.restarts()
        assert sum(each.count for each in report.counts) == len(report.recent)
        return [
            (each.reason, each.job_class and each.job_class.removeprefix(self._prefix), each.signal)
            for each in reversed(report.recent)
        ]

    def fleet(self):
        """The sampled points, by supervisor."""
        return {
            each.supervisor: [point for point in each.points if point.memory_bytes is not None]
            for each in self.metrics.fleet().supervisors
        }

    def wait_for_fleet(self):
        return wait_until(self.fleet, "a fleet sample", timeout=90)

    def deploys(self):
        return [deploy.label for deploy in self.metrics.deploys().deploys]


def documented(page, name):
    """Return the code block of a page under docs/ that has this ``:name:``."""
    block = re.search(rf"^ +:name: {name}\n((?:\n| +.*\n)+)", (DOCS / page).read_text(), re.M)
    assert block, f"{page} has no code block named {name}"
    return textwrap.dedent(block[1]).strip() + "\n"


def errors_of(metrics):
    """Each error's count, function and example's id, by the job's last name and the type."""
    return {
        (error.job_class.rpartition(".")[2], error.error_type): (
            error.count,
            error.location and error.location.function,
            error.example.job_id,
        )
        for error in metrics.errors().errors
    }
