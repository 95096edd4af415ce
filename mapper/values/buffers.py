"""Take Arrow arrays apart and put them together through their buffers.

`pa.array` and `to_numpy` import pandas on first use, which would cost every worker 0.3 s.
"""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from .kinds import MAX_SMALL_OFFSET, extension_name, is_large, is_list_view

Mask = NDArray[np.bool_]
Lengths = NDArray[np.int64]


class TooLarge(Exception):
    """The values overflow 32-bit offsets: convert fewer rows at a time."""


def _bits(buffer: pa.Buffer, offset: int, count: int) -> Mask:
    data = np.frombuffer(buffer, np.uint8)[offset // 8 : (offset + count + 7) // 8]
    return np.unpackbits(data, bitorder="little")[offset % 8 :][:count].view(np.bool_)


def _bitmap(mask: Mask | None) -> pa.Buffer | None:
    return None if mask is None else pa.py_buffer(np.packbits(mask, bitorder="little"))


def validity(array: pa.Array) -> Mask | None:
    """True where there is a value. None if that is everywhere."""
    if not array.null_count:
        return None
    if array.null_count == len(array):
        return np.zeros(len(array), np.bool_)
    return _bits(array.buffers()[0], array.offset, len(array))


@functools.cache
def numpy_dtype(type_: pa.DataType) -> np.dtype[Any]:
    if types.is_timestamp(type_) or types.is_duration(type_):
        return np.dtype(f"{'M' if types.is_timestamp(type_) else 'm'}8[{type_.unit}]")
    if types.is_boolean(type_):
        return np.dtype(np.bool_)
    code = "f" if types.is_floating(type_) else "u" if types.is_unsigned_integer(type_) else "i"
    return np.dtype(f"{code}{type_.byte_width}")


def _window(buffer: pa.Buffer, dtype: Any, offset: int, count: int) -> NDArray[Any]:
    if not count:
        return np.empty(0, dtype)
    return np.frombuffer(buffer, dtype, count, offset * np.dtype(dtype).itemsize)


def numbers_of(array: pa.Array) -> NDArray[Any]:
    """A view of a fixed-width array. What stands at a null is arbitrary."""
    if types.is_boolean(array.type) and len(array):
        return _bits(array.buffers()[1], array.offset, len(array))
    return _window(array.buffers()[1], numpy_dtype(array.type), array.offset, len(array))


def from_numbers(numbers: NDArray[Any], valid: Mask | None = None) -> pa.Array:
    """Shares the memory of `numbers`, which must be flat and in the machine's byte order."""
    numbers = np.ascontiguousarray(numbers)
    data = _bitmap(numbers) if numbers.dtype.kind == "b" else pa.py_buffer(numbers.view(np.uint8))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [_bitmap(valid), data])


def _offsets(lengths: Lengths, type_: pa.DataType) -> NDArray[Any]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    if is_large(type_):
        return offsets
    if offsets[-1] > MAX_SMALL_OFFSET:
        raise TooLarge
    return offsets.astype(np.int32)


def from_bytes(type_: pa.DataType, lengths: Lengths, data: bytes) -> pa.Array:
    buffers = [None, pa.py_buffer(_offsets(lengths, type_)), pa.py_buffer(data)]
    return pa.Array.from_buffers(type_, len(lengths), buffers)


def list_parts(array: pa.Array) -> tuple[Lengths, pa.Array]:
    """The length of each list, 0 for a null, and their items end to end. For every sort of list."""
    type_, count, offset = array.type, len(array), array.offset
    if not count:
        return np.zeros(0, np.int64), array.values.slice(0, 0)
    if types.is_fixed_size_list(type_):
        lengths = np.full(count, size := type_.list_size)
        if not array.null_count:
            return lengths, array.values.slice(offset * size, count * size)
        starts = np.arange(offset, offset + count) * size
    else:
        buffers, dtype = array.buffers(), np.int64 if is_large(type_) else np.int32
        starts = _window(buffers[1], dtype, offset, count).astype(np.int64)
        if is_list_view(type_):
            lengths = _window(buffers[2], dtype, offset, count).astype(np.int64)
        else:
            lengths = _window(buffers[1], dtype, offset + 1, count) - starts
    if (valid := validity(array)) is not None:
        lengths = lengths * valid
    total = int(lengths.sum())
    shifts = (starts - (np.cumsum(lengths) - lengths))[lengths > 0]
    if not total or (shifts == shifts[0]).all():
        return lengths, array.values.slice(int(shifts[0]) if total else 0, total)
    return lengths, array.values.take(
        from_numbers(np.arange(total) + np.repeat(shifts, lengths[lengths > 0]))
    )


def make_list(type_: pa.DataType, lengths: Lengths, items: pa.Array, valid: Mask | None = None) -> pa.Array:
    """The inverse of `list_parts`."""
    buffers = [_bitmap(valid)]
    if not types.is_fixed_size_list(type_):
        offsets = _offsets(lengths, type_)
        parts = (offsets[:-1], np.diff(offsets)) if is_list_view(type_) else (offsets,)
        buffers += map(pa.py_buffer, parts)
    elif valid is not None:
        items = spread(items, np.repeat(valid, type_.list_size))
    return pa.Array.from_buffers(type_, len(lengths), buffers, children=[items])


def make_struct(
    type_: pa.DataType, count: int, children: list[pa.Array], valid: Mask | None = None
) -> pa.Array:
    return pa.Array.from_buffers(type_, count, [_bitmap(valid)], children=children)


def make_batch(schema: pa.Schema, count: int, columns: list[pa.Array]) -> pa.RecordBatch:
    if columns:
        return pa.RecordBatch.from_arrays(columns, schema=schema)
    # A batch with no columns still has a number of rows.
    batch = pa.RecordBatch.from_struct_array(make_struct(pa.struct([]), count, []))
    return batch.replace_schema_metadata(schema.metadata)


def spread(dense: pa.Array, valid: Mask) -> pa.Array:
    """Put the values of `dense` where `valid` is true, and nulls between them."""
    return dense.take(from_numbers(np.cumsum(valid) - 1, valid))


def storage_of(array: pa.Array) -> pa.Array:
    return array.storage if extension_name(array.type) else array


def nulls(count: int, type_: pa.DataType) -> pa.Array:
    if extension_name(type_):
        return type_.wrap_array(nulls(count, type_.storage_type))
    return pa.nulls(count, type_)
