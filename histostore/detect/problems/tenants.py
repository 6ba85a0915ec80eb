"""Whether one tenant explains a class's failures, or its slowness."""

from typing import NamedTuple

from histostore.query import formats
from histostore.query.jobs import read_jobs
from histostore.query.results import Summary, instant
from histostore.query.tenants import TenantSummary, read_tenants
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS, resolve
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.tables import OTHER

_EXPLAINED_SHARE = 0.7
_TIMES_THE_REST = 3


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
                rest.amount - rest.runs * usual.each < (1 - _EXPLAINED_SHARE) * growth
                and own.each > earlier.each
                and own.amount > growth / 2
            )
        else:
            explains = own.amount >= _EXPLAINED_SHARE * whole.amount
            explains = explains and own.each >= _TIMES_THE_REST * rest.each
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

    def load(runs: Summary | TenantSummary) -> _Load:
        errors = runs.failures + runs.retries
        if kind == "slow":
            return _Load(runs.total_seconds, runs.executions - errors)
        return _Load(errors, runs.executions)

    seconds = min(max((end or snapshot.now) - start, 1), snapshot.settings.history_retention)
    window = resolve(snapshot.settings, seconds, end, HOUR_SECONDS, snapshot.state)
    tenants = read_tenants(snapshot, window, job_class, None).tenants
    jobs = read_jobs(snapshot, window, job_class, None).jobs if tenants else ()
    whole = next((each for each in jobs if each.job_class == job_class), Summary())
    return load(whole), {each.tenant: load(each) for each in tenants if each.tenant != OTHER}
