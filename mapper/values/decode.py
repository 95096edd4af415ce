"""Arrow arrays to Python values, a column at a time.

The values share Arrow's memory and each other's leaves. `copies.thaw` makes them fit to hand out.
"""

import functools
import operator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from . import casts, tensors
from .audio import StoredAudio, TheirAudio, settings_of
from .buffers import list_parts, numbers_of, validity
from .images import StoredImage, mode_of
from .json_values import StoredJson
from .kinds import (
    ARRAY,
    AUDIO,
    CONTAINERS,
    DURATION,
    FILE,
    IMAGE,
    JSON,
    LIST,
    NAIVE,
    NUMBERS,
    STRUCT,
    contains,
    is_encoded,
    is_media,
    item_field,
    kind_of,
)
from .media import StoredFile

_NATIVE_KINDS = {"python": (), "numpy": (*NUMBERS, NAIVE, DURATION), "torch": NUMBERS}


def needs_thaw(type_: pa.DataType, format: str) -> bool:
    """Whether decoded values differ from what a user should get."""
    return format != "python" or contains(type_, lambda one: kind_of(one) in (ARRAY, JSON) or is_media(one))


def is_immutable(type_: pa.DataType, format: str) -> bool:
    return kind_of(type_) not in CONTAINERS and not (format == "torch" and kind_of(type_) in NUMBERS)


def decode(array: pa.Array, type_: pa.DataType, format: str) -> list[Any]:
    """`type_` is the array's, perhaps with tags added."""
    kind = kind_of(type_)
    if not needs_thaw(type_, format):
        return array.to_pylist()  # type: ignore[no-any-return]
    if kind == ARRAY:
        return tensors.to_arrays(array, type_)
    if is_media(type_):
        return _decode_media(array, type_)
    if kind == JSON:
        return [text if text is None else StoredJson(text) for text in array.to_pylist()]
    if kind in _NATIVE_KINDS[format]:
        array = casts.decoded(array)
        return _with_nones(list(numbers_of(array)), array)
    if kind == LIST:
        return _with_nones(_decode_lists(array, type_, format), array)
    if kind == STRUCT and type_.num_fields:
        names = [field.name for field in type_]
        columns = [decode(array.field(index), field.type, format) for index, field in enumerate(type_)]
        return _with_nones([dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)], array)
    return list(array.to_pylist())


def _decode_media(array: pa.Array, type_: pa.DataType) -> list[Any]:
    make: Any
    if (kind := kind_of(type_)) == IMAGE:
        make = functools.partial(StoredImage, mode=mode_of(type_))
    elif kind == FILE:
        make = StoredFile
    else:
        make = functools.partial(StoredAudio if kind == AUDIO else TheirAudio, settings=settings_of(type_))
    return [one and make(one.get("bytes"), one.get("path")) for one in array.to_pylist()]


def decode_column(column: pa.ChunkedArray, type_: pa.DataType, format: str) -> list[Any] | NDArray[Any]:
    """A batch's column: a list under "python", and otherwise one array wherever the values make one."""
    if _is_native(type_, format) and column.num_chunks and not column.null_count:
        return np.concatenate([numbers_of(chunk) for chunk in column.chunks])
    first, *others = [decode(chunk, type_, format) for chunk in column.chunks] or [[]]
    values: list[Any] = functools.reduce(operator.iadd, others, first)
    if format == "python":
        return values
    if format == "numpy" and kind_of(type_) not in CONTAINERS:
        return _objects(values) if column.null_count or not _all_numpy(values) else np.array(values)
    return stack(values)


def stack(values: list[Any]) -> list[Any] | NDArray[Any]:
    if not _all_numpy(values) or len({(one.dtype, one.shape) for one in values}) > 1:
        return values
    return np.stack(values)


def _all_numpy(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(one, np.ndarray | np.generic) for one in values)


def _is_native(type_: pa.DataType, format: str) -> bool:
    return kind_of(type_) in _NATIVE_KINDS[format] and not is_encoded(type_)


def _objects(values: list[Any]) -> NDArray[Any]:
    """Holds None where a number array would need NaN, and would turn ints into floats."""
    return np.fromiter(values, object, len(values))


def _decode_lists(array: pa.Array, type_: pa.DataType, format: str) -> list[Any]:
    lengths, items = list_parts(array)
    spans = [slice(*ends) for ends in pairwise([0, *np.cumsum(lengths).tolist()])]
    item_type = item_field(type_).type
    if _is_native(item_type, format):
        numbers, valid = numbers_of(items), validity(items)
        return [
            numbers[span] if valid is None or valid[span].all() else _objects(items[span].to_pylist())
            for span in spans
        ]
    values = decode(items, item_type, format)
    if types.is_map(type_):
        values = [tuple(entry.values()) for entry in values]
    return [values[span] if format == "python" else stack(values[span]) for span in spans]


def _with_nones(values: list[Any], array: pa.Array) -> list[Any]:
    if (valid := validity(array)) is not None:
        for index in np.flatnonzero(~valid).tolist():
            values[index] = None
    return values
