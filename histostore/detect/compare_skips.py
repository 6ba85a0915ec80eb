"""The skips on both sides of a deploy. They are shown, and change no verdict."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from histostore.detect.compare_results import CompareReport
from histostore.query.summaries import JOB_CLASS, number_names
from histostore.storage.read.store import Store
from histostore.storage.schema.job_tables import SKIPS
from histostore.storage.schema.tables import Tier


def add_skips(store: Store, tier: Tier, report: CompareReport) -> CompareReport:
    """Count each class's skips in the two spans of a comparison."""
    rows = store.read(SKIPS, tier, report.start.timestamp(), report.end.timestamp() - 1)
    numbers = {job.job_class: number for number, job in enumerate(report.jobs)}
    classes, skipped = number_names(rows, JOB_CLASS, numbers), rows.column("skipped")
    spans = rows.at < report.before_end.timestamp(), rows.at >= report.after_start.timestamp()
    before, after = (np.bincount(classes, skipped * span, len(numbers)) for span in spans)
    jobs = (
        replace(
            job,
            before=replace(job.before, skipped=int(before[number])),
            after=replace(job.after, skipped=int(after[number])),
        )
        for number, job in enumerate(report.jobs)
    )
    return replace(report, jobs=tuple(jobs))
