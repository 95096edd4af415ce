"""Find the fields of JSON records that hold values of several kinds, and keep those values as JSON."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa

from ...values.json_values import StoredJson
from ...values.kinds import FLOAT, INT, LIST, NULL, STRUCT, inner_fields, kind_of
from ...values.resolve import MAX_COLUMNS

FieldPath = tuple[str | None, ...]
"""Keys, and None for the items of a list."""


class Kinds:
    """What has been seen at one place, and at those inside it."""

    def __init__(self) -> None:
        self.seen: set[object] = set()
        self.inner: dict[str | None, Kinds] = {}

    def _at(self, key: str | None) -> "Kinds":
        if key not in self.inner and len(self.inner) <= MAX_COLUMNS:  # More are refused anyway.
            self.inner[key] = Kinds()
        return self.inner.get(key) or Kinds()

    def see_value(self, value: Any) -> None:
        kind = type(value)
        if value is not None:
            self.seen.add(float if kind is int else kind)
        if kind is dict:
            for key, item in value.items():
                self._at(key).see_value(item)
        elif kind is list:
            items = self._at(None)
            for item in value:
                items.see_value(item)

    def see_type(self, type_: pa.DataType) -> None:
        if (kind := kind_of(type_)) != NULL:
            self.seen.add(FLOAT if kind == INT else kind)
        for field in inner_fields(type_):
            self._at(field.name if kind == STRUCT else None).see_type(field.type)

    def mixed(self, declared: pa.DataType | None = None, path: FieldPath = ()) -> Iterator[FieldPath]:
        """Within a declared column, only where it is declared as JSON text and holds something else."""
        if declared is not None and getattr(declared, "extension_name", "") == "arrow.json":
            yield from [path] * bool(self.seen - {str})
        elif declared is None and len(self.seen) > 1:
            yield path
        else:
            types = {} if declared is None else _inner_types(declared)
            for key, kinds in self.inner.items():
                if declared is None or key in types or not path:
                    yield from kinds.mixed(types.get(key), (*path, key))


def _inner_types(type_: pa.DataType) -> dict[str | None, pa.DataType]:
    return {None if kind_of(type_) == LIST else field.name: field.type for field in inner_fields(type_)}


def keep_as_json(rows: list[Any], paths: Collection[FieldPath]) -> None:
    """In place."""

    def replace(holder: Any, path: FieldPath) -> None:
        key, rest = path[0], path[1:]
        keys: Iterable[Any] = ()
        if isinstance(holder, list if key is None else dict):
            keys = range(len(holder)) if key is None else [key] * (key in holder)
        for one in keys:
            if rest:
                replace(holder[one], rest)
            elif holder[one] is not None and not isinstance(holder[one], StoredJson):
                holder[one] = StoredJson.of(holder[one])

    for path in sorted(paths, key=len):
        replace(rows, (None, *path))


def warning_about(paths: Iterable[FieldPath]) -> str:
    names = sorted("".join("[]" if key is None else f".{key}" for key in path)[1:] for path in paths)
    return (
        f"{', '.join(map(repr, names[:5]))}{', ...' * (len(names) > 5)}: the values are of several kinds, such as "
        "text and lists, so they are kept as Json. Declare the column as mapper.Json() in schema= to say so."
    )
