"""What is stored of a class's tenants."""

from collections.abc import Iterable

from histostore.storage.schema.tables import SparseRow
from histostore.storage.schema.tallies import Tally, TallyTable

# Executions, failures, retries, and microseconds of successes.
TENANTS = TallyTable("jt", "tenants", amounts=4, ranked=3)


def tally(runs: Iterable[tuple[str, str, float]]) -> SparseRow:
    """Return the row of some runs, each a tenant, an outcome and its seconds."""
    sums: Tally = {}
    for tenant, outcome, seconds in runs:
        own = sums.get(tenant) or sums.setdefault(tenant, [0, 0, 0, 0])
        own[0] += 1
        if outcome == "success":
            own[3] += round(seconds * 1e6)
        else:
            own[1 if outcome == "failure" else 2] += 1
    return TENANTS.row(sums)
