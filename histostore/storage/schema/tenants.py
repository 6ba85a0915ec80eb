"""A class's heaviest tenants, in a space that does not grow with their number."""

import json
import zlib
from collections.abc import Iterable
from operator import add
from typing import NamedTuple

from histostore.storage.schema.job_tables import RANK_BYTES
from histostore.storage.schema.tables import JOBS, OTHER, Attachment, SparseRow, Table

# By tenant: executions, failures, retries and microseconds of successes. While runs may still be
# added, a score for each of the last three follows.
Tally = dict[str, list[int]]
AMOUNTS, WITH_SCORES = 4, 7

_CANDIDATES = 150
_ALL_KEPT_UP_TO = 25
_KEPT_SHARE = 0.015

LATEST = Attachment("latest", "tenants", "series")
EARLIER = Attachment("earlier", "tenants:earlier", "series")
# Where a row has its tally, until a fold makes the two attachments of it.
TALLY = 2


class _Tenants(Table):
    def merge(self, row: SparseRow, more: SparseRow) -> None:
        add_tally(row[TALLY], more[TALLY])
        if len(row[TALLY]) > 4 * _CANDIDATES:
            thin(row[TALLY])


TENANTS = _Tenants("jt", JOBS.names, (), (), attachments=(LATEST, EARLIER), parent=JOBS)


def tally(runs: Iterable[tuple[str, str, float]]) -> SparseRow:
    """Return the row of some runs, each a tenant, an outcome and its seconds."""
    sums: dict[str, list[float]] = {}
    for tenant, outcome, seconds in runs:
        own = sums.get(tenant) or sums.setdefault(tenant, [0, 0, 0, 0])
        own[0] += 1
        if outcome == "success":
            own[3] += seconds
        else:
            own[1 if outcome == "failure" else 2] += 1
    whole: Tally = {}
    for tenant, (executions, failures, retries, seconds) in sums.items():
        whole[tenant] = [int(executions), *[int(failures), int(retries), round(seconds * 1e6)] * 2]
    thin(whole)
    return {TALLY: whole}


def add_tally(held: Tally, more: Tally) -> None:
    """A tenant keeps its scores only if both sides have them."""
    for tenant, numbers in more.items():
        held[tenant] = [*map(add, held[tenant], numbers)] if tenant in held else [*numbers]


def thin(held: Tally) -> None:
    """Move the lightest tenants to ``(other)``, by the method of Misra and Gries.

    Every score falls by that of the first tenant without a place. So one that was heavy early
    gives way to one that is heavy now, however little of it each flush brings.
    """
    named = [numbers for tenant, numbers in held.items() if tenant != OTHER]
    if len(named) <= _CANDIDATES:
        return
    for score in range(AMOUNTS, WITH_SCORES):
        if cut := sorted(numbers[score] for numbers in named)[-_CANDIDATES - 1]:
            for numbers in named:
                numbers[score] = numbers[score] - cut if numbers[score] > cut else 0
    _to_other(held, [tenant for tenant, numbers in held.items() if not any(numbers[AMOUNTS:])])


def heaviest(held: Tally) -> Tally:
    """Return what is kept once its time is over, without the scores."""
    kept = {tenant: numbers[:AMOUNTS] for tenant, numbers in held.items()}
    if len(kept) > _ALL_KEPT_UP_TO:
        totals = [*map(sum, zip(*kept.values(), strict=True))]
        light = [
            tenant
            for tenant, numbers in kept.items()
            if all(numbers[n] <= _KEPT_SHARE * totals[n] for n in range(1, AMOUNTS))
        ]
        _to_other(kept, light)
    return kept


def _to_other(held: Tally, tenants: list[str]) -> None:
    if light := [held.pop(tenant) for tenant in {*tenants, OTHER} if tenant in held]:
        held[OTHER] = [*map(sum, zip(*light, strict=True))]


def is_tally(value: object, length: int) -> bool:
    """Raise ValueError for a name that UTF-8 cannot hold."""
    return isinstance(value, dict) and all(
        tenant.encode()
        and type(numbers) is list
        and len(numbers) == length
        and all(type(number) is int and number >= 0 for number in numbers)
        for tenant, numbers in value.items()
    )


class Span(NamedTuple):
    """An hour or a day."""

    at: int
    seconds: int


def pack_spans(version: int, spans: dict[Span, Tally]) -> str:
    """Columns compress better than rows."""
    document = [
        (*span, [*own], *zip(*own.values(), strict=True)) for span, own in sorted(spans.items())
    ]
    text = json.dumps(document, separators=(",", ":"))
    return (version.to_bytes(RANK_BYTES, "big") + zlib.compress(text.encode())).hex()


def unpack_spans(value: object, attachment: Attachment) -> dict[Span, Tally] | None:
    """Return None for what `pack_spans` did not make."""
    if not isinstance(value, bytes):
        return {} if value is None else None
    try:
        spans = {
            Span(int(at), int(seconds)): {
                tenant: numbers for tenant, *numbers in zip(*columns, strict=True)
            }
            for at, seconds, *columns in json.loads(zlib.decompress(value[RANK_BYTES:]))
        }
        length = WITH_SCORES if attachment is LATEST else AMOUNTS
        return spans if all(is_tally(each, length) for each in spans.values()) else None
    except (zlib.error, AttributeError, TypeError, ValueError):
        return None
