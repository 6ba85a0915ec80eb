"""Counts a process's runs of the last ten minutes, for its worker's status."""

import base64
import heapq
import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import add, mul
from typing import Any

from histostore.storage.schema.work import (
    COMPARED,
    MAX_COMPARED,
    RECENT_MINUTES,
    WORK_MINUTES,
    WorkSummary,
)

_SUCCESSES, _FAILURES, _RETRIES, _ERRORS, _SECONDS, _LOGS, _SQUARES = _AMOUNTS = range(7)
_QUANTILES = 8
_LARGEST_COUNT = 65_535


class Work:
    """Its callers may be on several threads, so it changes its dict one whole entry at a time."""

    def __init__(self) -> None:
        self.last_run_at = 0.0
        # By the minute's number and the series' key, or 0 for all those that are not compared.
        self._amounts: dict[tuple[int, int], Sequence[float]] = {}

    def add(
        self, key: int, at: float, times: list[float], failures: int, retries: int, errors: int
    ) -> None:
        """`times` are the successes' seconds, in order. `errors` are the unexpected ones."""
        step = len(times) // _QUANTILES or 1
        logs = [math.log(seconds + 1e-4) for seconds in times[step // 2 :: step]]
        weight = len(times) / (len(logs) or 1)
        moments = weight * sum(logs), weight * sum(map(mul, logs, logs))
        amounts = len(times), failures, retries, errors, sum(times), *moments
        self.last_run_at = max(self.last_run_at, at)
        _add_to(self._amounts, (int(at // 60), key), amounts)

    def absorb(self, dumped: dict[str, Any] | None) -> None:
        """Add what another has dumped."""
        if dumped:
            self.last_run_at = max(self.last_run_at, dumped["last_run_at"])
            for minute, key, *amounts in dumped["rows"]:
                _add_to(self._amounts, (minute, key), amounts)

    def forget_old(self) -> None:
        oldest = time.time() // 60 - WORK_MINUTES + 1
        for place in [place for place in self._amounts.copy() if place[0] < oldest]:
            self._amounts.pop(place, None)

    def dump(self) -> dict[str, Any]:
        """Keep the busiest series apart. Among equals, all workers choose the same ones."""
        self.forget_old()
        held, runs = self._amounts.copy(), Counter[int]()
        for (_, key), own in held.items():
            runs[key] += int(own[_SUCCESSES] + own[_ERRORS])
        kept = {*heapq.nlargest(MAX_COMPARED, filter(None, runs), lambda key: runs[key] / key)}
        rows: dict[tuple[int, int], Sequence[float]] = {}
        for (minute, key), own in held.items():
            _add_to(rows, (minute, key if key in kept else 0), own)
        rounded = [[*place, *(round(each, 4) for each in own)] for place, own in rows.items()]
        return {"last_run_at": self.last_run_at, "rows": rounded}


def parse_snapshot(snapshot: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(snapshot))
    except ValueError:  # its process has none yet, or was writing one
        return {}


def summarise_work(dumps: Iterable[dict[str, Any] | None]) -> WorkSummary:
    """Add up the processes of one worker."""
    [whole, *others], now = [*filter(None, dumps)] or [Work().dump()], time.time()
    if others:
        together = Work()
        for each in whole, *others:
            together.absorb(each)
        whole = together.dump()
    by_age: list[list[Any]] = [[] for _ in range(WORK_MINUTES)]
    by_key: dict[int, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for minute, key, *own in whole["rows"]:
        if (age := max(int(now // 60) - minute, 0)) < WORK_MINUTES:
            by_age[age].append(own)
            for rows in by_key[key][age >= RECENT_MINUTES :]:
                rows.append(own)
    minutes = [*map(_total, by_age)]
    total = _total(minutes)
    compared = (
        COMPARED.pack(key, *_figures(recent), *_figures(every))
        for key, (recent, every) in by_key.items()
        if key
    )
    return WorkSummary(
        executions=sum(total[:_ERRORS]),
        failures=total[_FAILURES],
        retries=total[_RETRIES],
        mean_seconds=round(total[_SECONDS] / total[_SUCCESSES], 6) if total[_SUCCESSES] else None,
        idle_seconds=round(max(now - at, 0), 3) if (at := whole["last_run_at"]) else None,
        runs_by_minute=[sum(own[:_ERRORS]) for own in minutes],
        errors_by_minute=[own[_ERRORS] for own in minutes],
        compared=base64.b64encode(b"".join(compared)).decode(),
    )


def _add_to(held: dict[Any, Sequence[float]], place: object, amounts: Sequence[float]) -> None:
    held[place] = [*map(add, held[place], amounts)] if place in held else amounts


def _total(rows: list[Any]) -> list[Any]:
    return [*map(sum, zip(*rows, strict=True))] or [0] * len(_AMOUNTS)


def _figures(rows: list[Any]) -> tuple[int, int, float, float]:
    own = _total(rows)
    mean, mean_square = (own[each] / (own[_SUCCESSES] or 1) for each in (_LOGS, _SQUARES))
    scale = _LARGEST_COUNT / max(own[_SUCCESSES], own[_ERRORS], _LARGEST_COUNT)
    return int(own[_SUCCESSES] * scale), int(own[_ERRORS] * scale), mean, mean_square - mean**2
