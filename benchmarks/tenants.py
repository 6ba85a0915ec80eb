"""What 100,000 tenants of very unequal size add to Redis's memory for one class."""

import time
import uuid

import numpy as np

import histostore
from benchmarks import workload
from benchmarks.measuring import Figure

_TENANTS, _RUNS_AN_HOUR = 100_000, 1800


def memory(server):
    workload.configure(server, insights=True)
    for kind, name in ("numbers", str), ("UUIDs", lambda n: uuid.uuid5(uuid.NAMESPACE_OID, str(n))):
        ours, without = _kilobytes(server, name), _kilobytes(server, lambda n: None)
        work = f"15 days of a class, 2% failing, with {kind} as tenants, against none"
        yield Figure(work, ours, "kB", without, at_most=1.25)


def _kilobytes(server, name):
    random, now, namespace = np.random.default_rng(0), time.time(), uuid.uuid4().hex[:10]
    histostore.configure(url=server.url, namespace=namespace)
    shares = np.cumsum(1 / np.arange(1, _TENANTS + 1))
    for hours in range(15 * 24, 0, -1):
        draws = random.random((_RUNS_AN_HOUR, 2))
        ranks = shares.searchsorted(draws[:, 0] * shares[-1]).tolist()
        # Older runs leave only coarser rows, so they need not be in every minute.
        spacing = 1 if hours <= 9 else 10 if hours <= 73 else 60
        for n, (rank, luck) in enumerate(zip(ranks, draws[:, 1].tolist(), strict=True)):
            at = now - 3600 * hours + 60 * (n * 60 // _RUNS_AN_HOUR // spacing * spacing)
            outcome = "failure" if luck < 0.02 else "success"
            histostore.record("job", 2 * luck, outcome=outcome, at=at, tenant=name(rank))
        workload.flush()
    keys = server.client.scan_iter(f"{namespace}:*", 1000)
    return sum(server.client.memory_usage(key, 0) for key in keys) / 1000
