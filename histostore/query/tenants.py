"""Whom the work was for: the heaviest tenants."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from histostore.query.jobs import report_header
from histostore.query.results import Document, Report, instant
from histostore.query.summaries import Groups, combine, merge_by_key, selecting
from histostore.query.window import Window
from histostore.storage.read.attachments import read_tallies
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.tables import OTHER
from histostore.storage.schema.tallies import Span
from histostore.storage.schema.tenants import TENANTS

FIGURES = ("executions", "failures", "retries", "total_seconds")
_NO_TENANTS = Groups(np.zeros(0, np.int64), {"amounts": np.zeros((0, len(FIGURES)), np.int64)})


@dataclass(frozen=True, kw_only=True)
class TenantSummary(Document):
    """The runs of a tenant while it was among the heaviest. Its others are under ``(other)``."""

    tenant: str
    executions: int
    failures: int
    retries: int
    total_seconds: float


@dataclass(frozen=True, kw_only=True)
class TenantsReport(Report):
    tenants: tuple[TenantSummary, ...]


def read_tenants(
    snapshot: Snapshot, window: Window, job_class: str | None, queue: str | None
) -> TenantsReport:
    select = selecting(job_class, queue)
    numbers: dict[str, int] = defaultdict(count().__next__)
    parts, spans, warnings = [_NO_TENANTS], set[Span](), []
    for (name, _), found in read_tallies(snapshot, TENANTS, select, window.start, window.stop):
        if found is None:
            warnings.append(f"The tenants of {name} are missing: a key was evicted or damaged.")
        for sizes, names, amounts in found or ():
            keys = np.fromiter(map(numbers.__getitem__, names), np.int64)
            parts.append(
                merge_by_key(keys, {"amounts": np.array(amounts[: len(FIGURES)], np.int64).T})
            )
            spans.update(sizes)
    start = min([window.start, *(span.at for span in spans)])
    stop = max([window.stop, *map(sum, spans)])
    step = max([3600, *(span.seconds for span in spans)])
    whole = zip(numbers, combine(parts)["amounts"].tolist(), strict=True)
    header = report_header(snapshot, window, warnings)
    header["step_seconds"] = step
    end = min(stop, max(window.end, window.now)) if stop > window.stop else window.end
    if start < window.start or end > window.end:
        unit = "hour" if step == 3600 else "day (UTC), for this age"
        header |= {"start": instant(start), "end": instant(round(end))}
        header["notes"] = (f"Tenants are kept per {unit}, so the period is widened.", *window.notes)
    ranked = sorted(whole, key=lambda each: (each[0] == OTHER, -each[1][3], each[0]))
    tenants = (
        TenantSummary(
            tenant=tenant,
            executions=runs,
            failures=failures,
            retries=retries,
            total_seconds=total_us / 1e6,
        )
        for tenant, (runs, failures, retries, total_us) in ranked
    )
    return TenantsReport(tenants=tuple(tenants), **header)


def leading(
    tenants: Sequence[TenantSummary], amount: Callable[[TenantSummary], float], limit: int
) -> list[tuple[TenantSummary, float]]:
    """Return those with the most of an amount, then the rest as one, each with its share."""
    whole = sum(map(amount, tenants))
    having = (each for each in tenants if each.tenant != OTHER and amount(each))
    rows = sorted(having, key=amount, reverse=True)[:limit]
    if rest := [each for each in tenants if each not in rows]:
        sums = {figure: sum(getattr(each, figure) for each in rest) for figure in FIGURES}
        rows.append(TenantSummary(tenant=OTHER, **sums))
    return [(each, amount(each) / whole) for each in rows] if whole else []
