"""Reduces a running job's stack to the one place that a sample is counted for."""

import sys
import zlib
from itertools import islice
from types import CodeType, FrameType

from histostore.journal.errors import clean, file_of, job_position
from histostore.storage.schema.lines import SampledPlace

UNPLACED = SampledPlace().name
_REMEMBERED = 1000

_names: dict[int, str] = {}


def place_of(frames: list[FrameType], job_class: str) -> str:
    """Return the name of a SampledPlace."""
    key = hash((job_class, *[id(f.f_code) for f in frames], *[f.f_lasti for f in frames]))
    if (name := _names.get(key)) is None:
        if len(_names) >= _REMEMBERED:
            _names.clear()
        name = _names[key] = sys.intern(_describe(frames, job_class).name)
    return name


def _describe(frames: list[FrameType], job_class: str) -> SampledPlace:
    files = [*map(file_of, frames)]
    shown = [position for position, file in enumerate(files) if not file.is_ours]
    if (via := job_position(frames, job_class)) is None:
        return SampledPlace(inside=files[shown[-1]].package if shown else "histostore")
    own = max(
        (n for n in shown if not files[n].is_library or files[n].package == files[via].package),
        default=via,
    )
    inside = next((files[n].package for n in shown if n > own), "")
    # Before any file is read, since the job goes on meanwhile.
    lines = {n: frames[n].f_lineno or 0 for n in (own, via)}
    texts = b"".join(_text_of(frames[n].f_code, line) for n, line in lines.items())
    location, caller = (
        (files[n].name, str(lines[n]), clean(frames[n].f_code.co_name)) for n in (own, via)
    )
    return SampledPlace(*location, *caller, clean(inside), f"{zlib.crc32(texts) >> 16:x}")


def _text_of(code: CodeType, line: int) -> bytes:
    """Return a line's text, and how many like it come before it in its function."""
    try:
        with open(code.co_filename, "rb") as source:
            *earlier, text = map(bytes.strip, islice(source, code.co_firstlineno - 1, line))
    except (OSError, ValueError):
        return b"%d" % (line - code.co_firstlineno)
    return b"%s %d" % (text, earlier.count(text))
