"""A report's lists as CSV, with the names and units of its JSON."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import MISSING, fields
from datetime import datetime
from decimal import Decimal
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from histostore.errors import QueryError
from histostore.names import printable
from histostore.query.results import Document, iso

Path = tuple[str, ...]

_FORMULA = re.compile(r"\s*[=+\-@]")


def to_csv(report: Document, table: str | None = None) -> str:
    """`table` names a list of the report, or a list in each of its entries: ``queues.points``."""
    tables = dict(_tables(type(report)))
    if not tables:
        raise QueryError("There is no table here to give as CSV")
    name = (table or "").strip().lower() or next(iter(tables))
    if name not in tables:
        raise QueryError(f"table must be one of {', '.join(tables)}")
    outer, _, inner = name.partition(".")
    paths = _columns(tables[name])
    # An inner list's rows begin with the name of the entry that they belong to.
    owner = _columns(tables[outer]) if inner else []
    owner = [path for path in owner if path[0] == owner[0][0]]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(".".join, [*owner, *paths]))
    for entry in getattr(report, outer):
        first = [_cell(entry, path) for path in owner]
        for row in (getattr(entry, inner) or ()) if inner else [entry]:
            writer.writerow([*first, *(_cell(row, path) for path in paths)])
    return text.getvalue()


def _types(kind: type[Document]) -> dict[str, Any]:
    """Return the public fields, those that say what a row is about first, without their None."""
    hints, types = get_type_hints(kind), {}
    for field in sorted(fields(kind), key=lambda each: each.default is not MISSING):
        hint = hints[field.name]
        if not field.name.startswith("_"):
            is_optional = get_origin(hint) in (Union, UnionType)
            types[field.name] = get_args(hint)[0] if is_optional else hint
    return types


def _is_document(hint: Any) -> bool:
    return get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, Document)


def _tables(kind: type[Document], *, is_inner: bool = False) -> Iterator[tuple[str, Any]]:
    for name, hint in _types(kind).items():
        if get_origin(hint) is tuple and _is_document(entry := get_args(hint)[0]):
            yield name, entry
            for inner, own in () if is_inner else _tables(entry, is_inner=True):
                yield f"{name}.{inner}", own


def _columns(kind: type[Document]) -> list[Path]:
    paths: list[Path] = []
    for name, hint in _types(kind).items():
        if _is_document(hint):
            paths += [(name, *path) for path in _columns(hint)]
        elif get_origin(hint) in (None, Literal) or hint == tuple[str, ...]:
            paths.append((name,))
    return paths


def _cell(value: Any, path: Path) -> str:
    for name in path:
        if (value := getattr(value, name)) is None:
            return ""
    if isinstance(value, int):
        return str(value).lower()
    if isinstance(value, float):
        return f"{Decimal(text):f}" if "e" in (text := repr(value)) else text
    if isinstance(value, datetime):
        return iso(value)
    text = printable(value if isinstance(value, str) else ", ".join(value))
    return f"'{text}" if _FORMULA.match(text) else text
