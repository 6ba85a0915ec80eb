"""Reduces an exception to text and numbers, so that no frame or local stays alive."""

import builtins
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import dropwhile
from marshal import dumps
from operator import is_not
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import Any, NamedTuple

from histostore.storage.schema.job_tables import CAUSED_BY, Frame

MAX_FRAMES = 40
_MAX_MESSAGE_LENGTH = 500
_MAX_NAME_LENGTH = 200
_FILES_REMEMBERED = 2000
_WAYS_REMEMBERED = 1000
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
_LOGGING = ("logging", "structlog", "sentry_sdk")
_TAKES_ANYTHING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # since Python 3.11

# The type, file and function by which errors are grouped, with "" for what is unknown.
Kind = tuple[str, str, str]
NO_EXCEPTION: Kind = ("", "", "")
# A kind; the message; the line; the marshalled frames, or the checksum of an earlier failure's;
# whether it is expected; and the line in the job's own function. New fields go last.
Failure = tuple[Kind, str | None, int | None, Any, bool, int | None]
# Logged errors that are expected are only counted.
EXPECTED_LOG: Failure = NO_EXCEPTION, None, None, _NO_STACK, True, None


class _File(NamedTuple):
    name: str
    package: str
    is_library: bool
    is_ours: bool


_files: dict[str, _File] = {}
JOB_CODES: dict[str, CodeType | None] = {}
_ways: dict[tuple[object, ...], tuple[Any, ...]] = {}


def describe(
    error: BaseException | None,
    job_class: str,
    with_message: bool = False,
    is_expected: bool = False,
    expected_errors: tuple[str, ...] = (),
) -> Failure:
    """Of the exception's cause, only the type is kept."""
    if error is None:
        return NO_EXCEPTION, None, None, _NO_STACK, is_expected, None
    for _ in range(_NESTED_GROUPS):
        # A task group wraps even a single error, and that one says what went wrong.
        if not isinstance(error, _GROUP) or len(error.exceptions) != 1:
            break
        error = error.exceptions[0]

    # Each frame's line is looked up only the first time that an error takes this way.
    way: list[object] = [job_class, type(error), type(error.__cause__)]
    traceback, codes = error.__traceback__, []
    while traceback is not None:
        codes.append(traceback.tb_frame.f_code)
        way.append(traceback.tb_lasti)
        traceback = traceback.tb_next
    # By identity, since code in two files can be equal.
    if (known := _ways.get(key := tuple(way))) is None or any(map(is_not, codes, known[4])):
        frames = list(walk_tb(error.__traceback__))
        stack, location, _ = describe_frames(frames, job_class)
        file, line, function = location or ("", 0, "")
        if (cause := error.__cause__) is not None:
            function = clean(function) + CAUSED_BY + _type_name(type(cause))
        own = job_position([frame for frame, _ in frames], job_class)
        if len(_ways) >= _WAYS_REMEMBERED:
            _ways.clear()
        kind = _type_name(type(error)), file, clean(function, 3 * _MAX_NAME_LENGTH)
        job_line = None if own is None else frames[own][1]
        known = _ways[key] = kind, line or None, dumps(tuple(stack), 2), job_line, codes
    is_expected = is_expected or (bool(expected_errors) and _matches(type(error), expected_errors))
    message = _message(error.__str__) if with_message else None
    return known[0], message, known[1], known[2], is_expected, known[3]


def describe_logged(
    record: logging.LogRecord,
    frame: FrameType,
    job_class: str,
    *,
    with_message: bool,
    expected_errors: tuple[str, ...],
) -> Failure:
    """A record is expected by its exception or by its logger."""
    kind = record.exc_info[0] if isinstance(record.exc_info, tuple) else None
    if (kind and _matches(kind, expected_errors)) or any(
        fnmatchcase(record.name, pattern) for pattern in expected_errors
    ):
        return EXPECTED_LOG
    # The application's own record factory may stand between ours and the logger.
    callers = dropwhile(lambda each: file_of(each[0]).package != "logging", walk_stack(frame))
    inner_first = dropwhile(lambda each: file_of(each[0]).package in _LOGGING, callers)
    frames = [*inner_first][::-1]
    own = job_position([frame for frame, _ in frames], job_class)
    stack, location, _ = describe_frames(frames[own or 0 :], job_class)
    file, line, function = location or ("", 0, "")
    message = _message(record.getMessage) if with_message else None
    names = clean(record.name), file, clean(function)
    return names, message, line or None, dumps(tuple(stack), 2), False, None


def note_function(job_class: str, function: Any) -> None:
    """Remember which function is a class's own, unless a decorator hides it."""
    if job_class not in JOB_CODES and len(JOB_CODES) < _FILES_REMEMBERED:
        JOB_CODES[job_class] = None
        with suppress(AttributeError, ValueError):
            code = inspect.unwrap(function).__code__
            if code.co_flags & _TAKES_ANYTHING != _TAKES_ANYTHING:
                JOB_CODES[job_class] = code


def job_position(frames: Sequence[FrameType], job_class: str) -> int | None:
    """Find the job's own function in a stack, outermost first: by its code, its name or its place.

    Its place is the first of the application's from where the run began, apart from decorators.
    """
    name, start, candidates = job_class.rpartition(".")[2], None, []
    code = JOB_CODES.get(job_class)
    for position, frame in enumerate(frames):
        own, file = frame.f_code, file_of(frame)
        if own is code or (
            own.co_name == name and job_class.startswith(f"{frame.f_globals.get('__name__')}.")
        ):
            return position
        is_script = own.co_name == "<module>"
        has_block = not file.is_library and "track" in own.co_names
        if start is None and (file.is_ours or has_block) and not is_script:
            start = position
        is_wrapper = own.co_flags & _TAKES_ANYTHING == _TAKES_ANYTHING
        if not (file.is_library or file.is_ours) and (has_block or not is_script):
            candidates.append((is_script, is_wrapper, position))
    inside = (each for each in candidates if each[0] or each[2] >= (start or 0))
    return min(inside, default=(None,))[-1]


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
    for frame, line in frames:
        if not (file := file_of(frame)).is_ours:
            stack.append((file.name, line or 0, frame.f_code.co_name))
            if not file.is_library or file.package == own_package:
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


def _message(read: Callable[[], str]) -> str:
    try:
        return clean(read(), _MAX_MESSAGE_LENGTH)
    except BaseException:  # even SystemExit, which would take the place of the job's own error
        return "(its __str__ raised)"


def file_of(frame: FrameType) -> _File:
    return _files.get(frame.f_code.co_filename) or _name_file(frame)


def _name_file(frame: FrameType) -> _File:
    """Name a file from its top package, so that the folder it is installed in does not matter."""
    path = frame.f_code.co_filename
    parts = path.replace(os.sep, "/").split("/")
    module = str(frame.f_globals.get("__name__")).split(".")
    name = "/".join(parts[-len(module) - (parts[-1] == "__init__.py") :])
    # A frame of Cython's, as in gevent, has the path that its file had when it was compiled.
    folders = {*parts, *str(frame.f_globals.get("__file__")).split(os.sep)}
    is_installed = not folders.isdisjoint(("site-packages", "dist-packages"))
    is_library = is_installed or path.startswith((_STANDARD_LIBRARY, "<"))
    if len(_files) >= _FILES_REMEMBERED:
        _files.clear()
    _files[path] = file = _File(clean(name), module[0], is_library, name.startswith(_OWN_FOLDERS))
    return file
