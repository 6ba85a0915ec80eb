"""Announcing problems through Apprise: once when each begins, and once when it ends."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from histostore.detect.problems.results import ProblemsReport, counted
from histostore.errors import QueryError, StoreError
from histostore.names import printable
from histostore.query.formats import span
from histostore.storage.problem_state import SharedDocument
from histostore.storage.read.store import Store

log = logging.getLogger("histostore")

# A problem that comes back within an hour of its end must then stay away this long to end again.
_RETURN_SECONDS, _QUIET_AFTER_RETURN_SECONDS = 3600, 1800
_MOST_LINES, _MOST_UNSENT = 10, 1000
_LONGEST_LINE = 300
# Chat services read these as mentions, links or markup, whatever format is asked for.
_LOOKALIKES = str.maketrans("@<>&[]`*~|", "＠‹›＆［］ˋ∗∼∣")


@dataclass
class Announced:
    """What one target has been told. `unsent` has lines of three: title, text and page."""

    as_of: float = 0
    open: dict[str, dict[str, Any]] = field(default_factory=dict)
    ended_at: dict[str, float] = field(default_factory=dict)
    unsent: list[list[str]] = field(default_factory=list)

    def update(self, report: ProblemsReport, quiet_seconds: float) -> None:
        now = report.at.timestamp()
        if now < self.as_of:
            return  # Another check has seen something later.
        self.as_of = now
        self.ended_at = {
            key: at
            for key, at in self.ended_at.items()
            if key in self.open or now - at < _RETURN_SECONDS
        }
        present = {f"{kind} {subject}" for kind, subject in report._explained | report._unsure}
        for each in report.problems:
            key = f"{each.kind} {each.subject}"
            present.add(key)
            if key not in self.open:
                self.unsent.append(["Problem", each.text, each.path])
                self.open[key] = {"since": each.since.timestamp(), "path": each.path}
        for key, known in list(self.open.items()):
            # With no data, nothing shows that it has ended.
            if key in present or not report.has_recent_data:
                known["seen_at"] = now
                continue
            quiet = _QUIET_AFTER_RETURN_SECONDS if key in self.ended_at else quiet_seconds
            if now - known["seen_at"] >= quiet:
                kind, _, subject = key.partition(" ")
                lasted = span(max(known["seen_at"] - known["since"], 1))
                text = f"{subject}: {kind.replace('_', ' ')}, for {lasted}"
                self.unsent.append(["Ended", text, known["path"]])
                self.ended_at[key] = now
                del self.open[key]
        del self.unsent[:-_MOST_UNSENT]


class Target:
    """One URL. It may hold secrets, so it is named only by its place and scheme."""

    def __init__(self, store: Store, url: str, place: int) -> None:
        try:
            import apprise
        except ImportError:
            raise QueryError("--notify needs Apprise: pip install apprise") from None
        for library in ("apprise", "urllib3"):  # Both log URLs.
            logging.getLogger(library).setLevel(logging.CRITICAL + 1)
        self._apprise = apprise.Apprise()
        if not self._apprise.add(url):
            raise QueryError(
                f"--notify URL number {place} is not one that Apprise knows. A plain webhook "
                "is json://HOST/PATH or jsons://HOST/PATH."
            )
        self.name = f"--notify URL number {place} ({url.partition(':')[0][:20]})"
        self._store = store
        self._shared = SharedDocument(store._connection, store.settings.namespace, url)
        self._announced = Announced()

    def announce(self, report: ProblemsReport, quiet_seconds: float) -> bool:
        """Send what is new, and say whether nothing is left unsent."""
        is_done = False
        # If Redis can be read but not written, this process's own memory has to do.
        with contextlib.suppress(StoreError), self._shared.lock() as is_ours:
            if not is_ours:
                return True
            with contextlib.suppress(TypeError):
                shared = Announced(**self._shared.load())
                self._announced = max(shared, self._announced, key=lambda each: each.as_of)
            is_done = True
            self._update_and_send(report, quiet_seconds)
            self._shared.save(asdict(self._announced))
        if not is_done:
            self._update_and_send(report, quiet_seconds)
        return not self._announced.unsent

    def _update_and_send(self, report: ProblemsReport, quiet_seconds: float) -> None:
        self._announced.update(report, quiet_seconds)
        if self._announced.unsent and self.send(self._announced.unsent):
            self._announced.unsent = []

    def send(self, lines: Sequence[Sequence[str]]) -> bool:
        """Send the lines as one message, trying twice."""
        settings = self._store.settings
        words = [word for word, _, _ in lines]
        subject = lines[0][1].partition(": ")[0] if len(lines) == 1 else ""
        summary = f"{words[0]}, {subject}" if subject and ": " in lines[0][1] else words[0]
        if len(lines) > 1:
            begun, ended = words.count("Problem"), words.count("Ended")
            parts = [counted(begun, "problem")] * bool(begun) + [f"{ended:,} ended"] * bool(ended)
            summary = ", ".join(parts)
        body = []
        for word, text, path in lines[:_MOST_LINES]:
            body.append(_plain(f"{word}: {text}"))
            body += [f"{settings.public_url}/{path}"] if settings.public_url else []
        if len(lines) > _MOST_LINES:
            body.append(f"And {len(lines) - _MOST_LINES:,} more.")
        title = _plain(f"histostore ({settings.namespace}): {summary}")
        kind = "failure" if "Problem" in words else "success" if "Ended" in words else "info"
        for pause_seconds in (0, 1):
            time.sleep(pause_seconds)
            if self._apprise.notify("\n".join(body), title, kind, body_format="text"):
                return True
            log.warning("A message to %s was not delivered.", self.name)
        return False


def _plain(text: str) -> str:
    shown = printable(text).translate(_LOOKALIKES).replace("://", ":∕∕")
    half = _LONGEST_LINE // 2
    return shown if len(shown) <= _LONGEST_LINE else f"{shown[:half]}…{shown[-half:]}"
