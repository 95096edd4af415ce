"""The columns that make up some output rows, before they have a type."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from . import tensors
from .buffers import from_numbers
from .conform import conform
from .encode import Encoded, Site, encode, interleave, keys_in_order
from .facts import INPUT, PYTHON, TYPED, Facts
from .features import stored_field
from .intake import must_convert, values_of
from .kinds import (
    CONTAINERS,
    DECIMAL,
    has_json,
    is_plain_number,
    kind_of,
    plain_type,
    without_view_dictionaries,
)
from .place import Place
from .survey import survey

KEEP = object()
"""In place of a value: this row keeps what the input column has."""


@dataclass(frozen=True)
class ArrowColumn:
    data: pa.ChunkedArray
    field: pa.Field
    origin: str

    def __len__(self) -> int:
        return len(self.data)

    def cuts(self) -> list[int]:
        """Where its chunks end. A slice must not span two, which may not fit in one array."""
        return list(accumulate(map(len, self.data.chunks)))

    def slice(self, start: int, stop: int) -> ArrowColumn:
        return ArrowColumn(self.data.slice(start, stop - start), self.field, self.origin)

    def array(self) -> pa.Array:
        chunks = [chunk for chunk in self.data.chunks if len(chunk)]
        return chunks[0] if chunks else pa.nulls(0)

    def encode(self, site: Site) -> Encoded:
        array, field, place = self.array(), self.field, site.place
        if place.expected is not None and place.is_declared and must_convert(field, place.expected):
            return encode(values_of(array, field, place), site)
        if (
            place.expected is not None
            and has_json(place.expected.type)
            and stored_field(place.expected).type == field.type
        ):
            field = place.expected  # A table that the function returned still has the input's `Json` column.
        return Encoded(array, survey(array, field, self.origin, place, site.locate))


@dataclass(frozen=True)
class PythonColumn:
    values: Any
    """A list, or a NumPy array whose first axis is the rows."""
    original: ArrowColumn | None = None
    """The input column, where some of the values are `KEEP`."""

    def __len__(self) -> int:
        return len(self.values)

    def cuts(self) -> list[int]:
        return []

    def slice(self, start: int, stop: int) -> PythonColumn:
        original = None if self.original is None else self.original.slice(start, stop)
        return PythonColumn(self.values[start:stop], original)

    def encode(self, site: Site) -> Encoded:
        if self.original is None:
            return encode(self.values, site)
        kept = [index for index, value in enumerate(self.values) if value is KEEP]
        if len(kept) == len(self):
            return self.original.encode(site)
        if not kept:
            return encode(self.values, site)
        expected, field = site.place.expected, self.original.field
        if expected is not None and site.place.is_declared and must_convert(field, expected):
            pairs = zip(self.values, values_of(self.original.array(), field, site.place), strict=True)
            return encode([old if new is KEEP else new for new, old in pairs], site)
        changed = [index for index, value in enumerate(self.values) if value is not KEEP]
        old = self.original.array()
        old = conform(old, plain_type(old.type), site.place).take(from_numbers(np.array(kept)))
        parts = [
            (kept, Encoded(old, survey(old, field, INPUT, site.place, site.among(kept).locate))),
            (changed, encode([self.values[index] for index in changed], site.among(changed))),
        ]
        return interleave(parts, len(self), site.place)


@dataclass(frozen=True)
class PassedColumn:
    """The input's own column, where that is neither looked at nor stored."""

    count: int

    def __len__(self) -> int:
        return self.count

    def cuts(self) -> list[int]:
        return []

    def slice(self, start: int, stop: int) -> PassedColumn:
        return PassedColumn(stop - start)

    def encode(self, site: Site) -> Encoded:
        """Facts with no form leave the input's type as it is."""
        return Encoded(None, Facts(count=self.count))


OutputColumn = ArrowColumn | PythonColumn | PassedColumn


def is_untouched(column: OutputColumn) -> bool:
    """Whether it is the input's column of its name."""
    if isinstance(column, PythonColumn):
        return column.original is not None and all(value is KEEP for value in column.values)
    return isinstance(column, PassedColumn) or column.origin == INPUT


def arrow_column(data: pa.Array | pa.ChunkedArray, origin: str, field: pa.Field | None = None) -> ArrowColumn:
    chunked = data if isinstance(data, pa.ChunkedArray) else pa.chunked_array([data])
    return ArrowColumn(chunked, field or pa.field("", data.type), origin)


def columns_of(rows: Sequence[Any]) -> tuple[dict[str, OutputColumn], dict[str, int]]:
    """From mappings: a column for every key, None where it is absent, and the first row that has each."""
    first_rows = keys_in_order(rows)
    return {name: PythonColumn([row.get(name) for row in rows]) for name in first_rows}, first_rows


def as_column(name: str, values: Any) -> OutputColumn:
    """A column from whatever a user may give as one: a list, an array, a tensor, a Series."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return arrow_column(values, TYPED)
    if type(values).__name__ in ("Series", "Index") and type(values).__module__.startswith("pandas"):
        return series_to_column(values)
    if type(values).__name__ == "Series" and type(values).__module__.startswith("polars"):
        data = values.to_arrow()
        return arrow_column(
            conform(data, without_view_dictionaries(pa.field("", data.type)).type, Place(name)), TYPED
        )
    values = tensors.as_numpy(values)
    if isinstance(values, np.ndarray) and values.ndim:
        # A copy: the function may fill the same buffer again before this batch is written.
        return PythonColumn(values.tolist() if hasattr(values, "mask") else np.array(values))
    is_single = isinstance(values, str | bytes | bytearray | Mapping | Set | np.ndarray)
    if is_single or not isinstance(values, Iterable):
        raise Place(name).refuse(f"it must be a list with a value for each row, not {type(values).__name__}")
    return PythonColumn(values if type(values) is list else list(values))


def series_to_column(series: Any) -> OutputColumn:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc":
        return PythonColumn(series.to_numpy(copy=True))  # NaN stays NaN.
    if dtype == np.dtype(object):
        values = series.tolist()
        if all(value is None or isinstance(value, int | float) for value in values):
            return PythonColumn(values)
        # Among text and the like, NaN is how pandas marks a gap.
        return PythonColumn([None if isinstance(one, float) and math.isnan(one) else one for one in values])
    data = pa.array(series.copy())
    # The width of pandas' strings, times and category codes is its choice, not the user's.
    is_chosen = is_plain_number(data.type) or kind_of(data.type) in (*CONTAINERS, DECIMAL)
    return arrow_column(data, TYPED if is_chosen else PYTHON)
