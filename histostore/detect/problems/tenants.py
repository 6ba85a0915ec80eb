"""Whether one tenant explains a class's failures, or its slowness."""

from typing import NamedTuple

from histostore.detect import numbers
from histostore.query import formats
from histostore.query.results import instant
from histostore.query.summaries import errors_in, selecting, successes_in
from histostore.query.tenants import read_tenants
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS, window_between
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.tables import JOBS, OTHER


class _Load(NamedTuple):
    """Errors in some runs, or seconds in some successes."""

    amount: float
    runs: int

    @property
    def each(self) -> float:
        return self.amount / self.runs if self.runs > 0 else 0

    def without(self, part: "_Load") -> "_Load":
        return _Load(self.amount - part.amount, self.runs - part.runs)


def tenant_sentence(snapshot: Snapshot, kind: str, job_class: str, since: float) -> str | None:
    start = int(max(since, snapshot.now - DAY_SECONDS)) // HOUR_SECONDS * HOUR_SECONDS
    whole, tenants = _read(snapshot, kind, job_class, start, None)
    if not tenants or whole.amount <= 0:
        return None
    earlier, earlier_tenants = _read(snapshot, kind, job_class, start - DAY_SECONDS, start)
    for name, own in sorted(tenants.items(), key=lambda each: -each[1].amount)[:3]:
        rest = whole.without(own)
        if earlier_tenants:
            # The largest customer always leads, so ask whether the others are as they were.
            usual = earlier.without(earlier_tenants.get(name, _Load(0, 0)))
            growth = whole.amount - whole.runs * earlier.each
            explains = growth > 0 and (
                rest.amount - rest.runs * usual.each < (1 - numbers.EXPLAINED_SHARE) * growth
                and own.each > earlier.each
                and own.amount > growth / 2
            )
        else:
            explains = own.amount >= numbers.EXPLAINED_SHARE * whole.amount
            explains = explains and own.each >= numbers.LARGE_FACTOR * rest.each
        if explains and rest.runs > whole.runs / 10:
            shares = min(own.amount / whole.amount, 1), own.runs / whole.runs
            amount, runs = map(formats.share, shares)
            return (
                f"tenant {name} has {amount} of its {'time' if kind == 'slow' else 'errors'} "
                f"since {instant(start):%H:%M} UTC, in {runs} of its runs"
            )
    return None


def _read(
    snapshot: Snapshot, kind: str, job_class: str, start: int, end: int | None
) -> tuple[_Load, dict[str, _Load]]:
    """Return the load of the class, runs without a tenant included, and that of each tenant."""

    def load(errors: int, runs: int, seconds: float) -> _Load:
        return _Load(seconds, runs - errors) if kind == "slow" else _Load(errors, runs)

    window = window_between(snapshot, start, end)
    found = read_tenants(snapshot, window, job_class, None).tenants
    tenants = {t.tenant: load(t.failures + t.retries, t.executions, t.total_seconds) for t in found}
    if not tenants:
        return _Load(0, 0), {}
    tenants.pop(OTHER, None)
    rows = snapshot.read(JOBS, *window.span, selecting(job_class), sums_only=True)
    errors, successes = int(errors_in(rows).sum()), int(successes_in(rows).sum())
    return load(errors, errors + successes, rows.column("total_us").sum() / 1e6), tenants
