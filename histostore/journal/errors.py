"""Reduces an exception to text and numbers, so that no frame or local stays alive."""

import builtins
import os
from collections.abc import Iterable
from traceback import walk_tb
from types import FrameType
from typing import Any, NamedTuple

from histostore.storage.schema.job_tables import Frame

MAX_FRAMES = 40
_MAX_MESSAGE_LENGTH = 500
_MAX_NAME_LENGTH = 200
_FILES_REMEMBERED = 2000
_NESTED_GROUPS = 10
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OWN_FOLDERS = ("histostore/worker/", "histostore/cost/", "histostore/integrations/")
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # since Python 3.11

# The type, file and function by which errors are grouped, with "" for what is unknown.
Kind = tuple[str, str, str]
NO_EXCEPTION: Kind = ("", "", "")


class Failure(NamedTuple):
    kind: Kind = NO_EXCEPTION
    message: str | None = None
    line: int | None = None
    stack: tuple[Frame, ...] = ()


class _File(NamedTuple):
    name: str
    package: str
    is_library: bool


_files: dict[str, _File] = {}


def describe(error: BaseException | None, job_class: str, *, with_message: bool) -> Failure:
    """Describe the exception itself: what caused it, or what it interrupted, is not followed."""
    if error is None:
        return Failure()
    for _ in range(_NESTED_GROUPS):
        # A task group wraps even a single error, and that one says what went wrong.
        if not isinstance(error, _GROUP) or len(error.exceptions) != 1:
            break
        error = error.exceptions[0]

    stack, location, _ = describe_frames(walk_tb(error.__traceback__), job_class)
    file, line, function = location or ("", 0, "")
    kind = _type_name(type(error)), file, clean(function)
    return Failure(kind, _message(error) if with_message else None, line or None, tuple(stack))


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
    except Exception:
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
