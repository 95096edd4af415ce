"""Single rows of plain columns, read from their file straight into Python's values.

As in `scattered`, the mapping is not touched. That package works on whole arrays, which for one row costs
several times as much.
"""

import os
import struct
from typing import Any, NamedTuple

import pyarrow as pa

from ..fs.mapping import Mapped, identity_of

_NUMBERS = {
    pa.type_for_alias(name).id: struct.Struct(f"={code}")
    for name, code in zip(
        ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"), "bhiqBHIQfd", strict=True
    )
}
_BOUNDS = {
    **dict.fromkeys((pa.string().id, pa.binary().id), struct.Struct("=ii")),
    **dict.fromkeys((pa.large_string().id, pa.large_binary().id), struct.Struct("=qq")),
}
_TEXTS = (pa.string().id, pa.large_string().id)
_BOOL = pa.bool_().id


class _Column(NamedTuple):
    type_id: int
    validity_at: int | None
    values_at: int
    """The offsets, in a column of text or bytes."""
    data_at: int = 0
    data_bytes: int = 0


Places = tuple[_Column, ...]
"""Where a batch's buffers lie in its file. Empty if its rows cannot be read that way."""


def places_of(batch: pa.RecordBatch, file: Mapped) -> Places:
    columns, start, size = [], file.buffer.address, file.buffer.size
    for array in batch.columns:
        type_id = array.type.id
        if array.offset or not (type_id in _NUMBERS or type_id in _BOUNDS or type_id == _BOOL):
            return ()
        validity, *buffers = array.buffers()
        buffers += [validity] * bool(array.null_count)
        # Arrow copies a buffer that is misaligned or of the other byte order.
        if not all(one is not None and 0 <= one.address - start <= size - one.size for one in buffers):
            return ()
        validity_at = validity.address - start if array.null_count else None
        data = (buffers[1].address - start, buffers[1].size) if type_id in _BOUNDS else ()
        columns.append(_Column(type_id, validity_at, buffers[0].address - start, *data))
    return tuple(columns)


def read_row(file: Mapped, places: Places, row: int) -> list[Any] | None:
    """None if anything is amiss, such as a file that has changed: reading by the mapping then says what."""
    try:
        fd = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        return [_value(fd, row, *column) for column in places] if identity_of(fd) == file.identity else None
    except (OSError, ValueError, IndexError, struct.error):
        return None
    finally:
        os.close(fd)


def _value(
    fd: int, row: int, type_id: int, validity_at: int | None, values_at: int, data_at: int, data_bytes: int
) -> Any:
    if validity_at is not None and not _bit(fd, validity_at, row):
        return None
    if number := _NUMBERS.get(type_id):
        return number.unpack(os.pread(fd, number.size, values_at + row * number.size))[0]
    if type_id == _BOOL:
        return _bit(fd, values_at, row)
    bounds = _BOUNDS[type_id]
    start, stop = bounds.unpack(os.pread(fd, bounds.size, values_at + row * bounds.size // 2))
    if not 0 <= start <= stop <= data_bytes:
        raise ValueError("the offsets are damaged")
    data = os.pread(fd, stop - start, data_at + start)
    if len(data) < stop - start:
        raise ValueError("the read came short")
    return data.decode() if type_id in _TEXTS else data


def _bit(fd: int, bitmap_at: int, index: int) -> bool:
    return bool(os.pread(fd, 1, bitmap_at + index // 8)[0] >> index % 8 & 1)
