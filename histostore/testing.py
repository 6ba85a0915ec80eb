"""For the tests of applications that use histostore."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from histostore.process.role import Role
from histostore.process.runtime import PROCESS, Runtime
from histostore.settings import Settings

__all__ = ["Capture", "CapturedRun", "capture"]


@dataclass(frozen=True)
class CapturedRun:
    job_class: str
    queue: str
    outcome: str
    seconds: float


@dataclass(frozen=True)
class Capture:
    """``runs`` are in the order in which they ended."""

    runs: list[CapturedRun] = field(default_factory=list)


@contextmanager
def capture() -> Iterator[Capture]:
    """Keep what any thread of this process records inside the block, and send none of it.

    It needs no Redis, thread or file, and works whatever the settings say.
    """
    captured, stand_in = Capture(), Runtime(Settings(enabled=False), Role())
    stand_in.on_run = lambda *run: captured.runs.append(CapturedRun(*run))
    earlier, PROCESS["runtime"] = PROCESS.get("runtime"), stand_in
    try:
        yield captured
    finally:
        # After a call of configure() inside the block, the earlier settings no longer hold.
        if PROCESS.get("runtime") is stand_in:
            del PROCESS["runtime"]
        if earlier is not None and PROCESS.setdefault("runtime", earlier) is not earlier:
            earlier.close()
