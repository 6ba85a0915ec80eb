"""Reduces an exception to text and numbers, so that no frame or local stays alive."""

import builtins
import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from marshal import dumps
from traceback import walk_tb
from types import FrameType
from typing import Any, NamedTuple

from histostore.storage.schema.job_tables import Frame

MAX_FRAMES = 40
_MAX_MESSAGE_LENGTH = 500
_MAX_NAME_LENGTH = 200
_FILES_REMEMBERED = 2000
_WAYS_REMEMBERED = 100
_NO_STACK = dumps((), 2)
_NESTED_GROUPS = 10
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OWN_FOLDERS = (
    "histostore/recording/",
    "histostore/process/",
    "histostore/journal/",
    "histostore/cost/",
    "histostore/integrations/",
)
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # since Python 3.11

# The type, file and function by which errors are grouped, with "" for what is unknown.
Kind = tuple[str, str, str]
NO_EXCEPTION: Kind = ("", "", "")


class Failure(NamedTuple):
    kind: Kind
    message: str | None
    line: int | None
    stack: bytes | int  # marshalled frames, or the checksum of an earlier failure's
    is_expected: bool


class _File(NamedTuple):
    name: str
    package: str
    is_library: bool


_files: dict[str, _File] = {}
_ways: dict[tuple[object, ...], tuple[Any, ...]] = {}


def describe(
    error: BaseException | None,
    job_class: str,
    *,
    with_message: bool = False,
    is_expected: bool = False,
    expected_errors: tuple[str, ...] = (),
) -> tuple[Any, ...]:
    """Return a Failure's fields. What caused the exception, or what it interrupted, is left out."""
    if error is None:
        return NO_EXCEPTION, None, None, _NO_STACK, is_expected
    for _ in range(_NESTED_GROUPS):
        # A task group wraps even a single error, and that one says what went wrong.
        if not isinstance(error, _GROUP) or len(error.exceptions) != 1:
            break
        error = error.exceptions[0]

    # Each frame's line is looked up only the first time that an error takes this way.
    way: list[object] = [job_class.partition(".")[0], type(error)]
    traceback = error.__traceback__
    while traceback is not None:
        way += id(traceback.tb_frame.f_code), traceback.tb_lasti
        traceback = traceback.tb_next
    if (known := _ways.get(key := tuple(way))) is None:
        frames = list(walk_tb(error.__traceback__))
        stack, location, _ = describe_frames(frames, job_class)
        file, line, function = location or ("", 0, "")
        if len(_ways) >= _WAYS_REMEMBERED:
            _ways.clear()
        codes = [frame.f_code for frame, _ in frames]  # kept, so that no other code gets their ids
        kind = _type_name(type(error)), file, clean(function)
        known = _ways[key] = kind, line or None, dumps(tuple(stack), 2), codes
    is_expected = is_expected or (bool(expected_errors) and _matches(type(error), expected_errors))
    return known[0], _message(error) if with_message else None, known[1], known[2], is_expected


def _matches(kind: type, patterns: tuple[str, ...]) -> bool:
    names = [name for base in kind.__mro__[:-1] for name in (_type_name(base), base.__name__)]
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def describe_frames(
    frames: Iterable[tuple[FrameType, int | None]], job_class: str
) -> tuple[list[Frame], Frame | None, int]:
    """Return the innermost frames, the application's innermost one, and how many are left out."""
    # An application that is installed like a library is known by its jobs' names.
    own_package = job_class.partition(".")[0]
    stack: list[Frame] = []
    location = None
    path = None
    for frame, line in frames:
        code = frame.f_code
        if code.co_filename is not path:  # neighbouring frames mostly share their file
            path = code.co_filename
            name, package, is_library = _files.get(path) or _name_file(frame)
            is_shown = not name.startswith(_OWN_FOLDERS)
            is_application = not is_library or package == own_package
        if is_shown:
            stack.append((name, line or 0, code.co_name))
            if is_application:
                location = stack[-1]
    kept = stack[-MAX_FRAMES:]
    if location is not None and location not in kept:
        kept[0] = location
    return kept, location or (kept[-1] if kept else None), len(stack) - len(kept)


def clean(text: str, length: int = _MAX_NAME_LENGTH) -> str:
    """Shorten the text, and replace what UTF-8 cannot encode."""
    return text[:length].encode(errors="replace").decode()


def _type_name(kind: type) -> str:
    module = kind.__module__
    return clean(kind.__qualname__ if module == "builtins" else f"{module}.{kind.__qualname__}")


def _message(error: BaseException) -> str:
    try:
        return clean(str(error), _MAX_MESSAGE_LENGTH)
    except BaseException:  # even SystemExit, which would take the place of the job's own error
        return "(its __str__ raised)"


def _name_file(frame: FrameType) -> _File:
    """Name a file from its top package, so that the folder it is installed in does not matter."""
    path = frame.f_code.co_filename
    parts = path.replace(os.sep, "/").split("/")
    module = str(frame.f_globals.get("__name__")).split(".")
    name = "/".join(parts[-len(module) - (parts[-1] == "__init__.py") :])
    is_library = path.startswith((_STANDARD_LIBRARY, "<")) or not {
        "site-packages",
        "dist-packages",
    }.isdisjoint(parts)
    if len(_files) >= _FILES_REMEMBERED:
        _files.clear()
    _files[path] = file = _File(clean(name), module[0], is_library)
    return file
