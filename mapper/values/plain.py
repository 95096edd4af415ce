"""The quick way from lists of plain numbers to Arrow. Anything else gets None, and is left to `encode`.

`marshal` tests each value's exact type and converts it in one pass, where Python would need two. Its
version 2 writes a list as a header and then the items, and a number as a tag and a value of fixed width.
"""

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .buffers import Lengths, from_numbers

_VERSION = 2
_HEADER_BYTES = 5


class _Layout(NamedTuple):
    tag: int
    record: np.dtype[Any]
    stored_as: type


_INT = _Layout(ord("i"), np.dtype([("tag", "u1"), ("value", "<i4")]), np.int64)
_FLOAT = _Layout(ord("g"), np.dtype([("tag", "u1"), ("value", "<f8")]), np.float64)


def numbers(values: Sequence[Any]) -> pa.Array | None:
    """If all are floats, or all are ints within 32 bits."""
    if type(values[0]) is float:
        return _read(values, _FLOAT, len(values))
    return _read(values, _INT, len(values)) if _is_small_int(values[0]) else None


def int_items(lists: Sequence[Sequence[Any]], lengths: Lengths) -> pa.Array | None:
    """The items of the lists end to end, if all are ints within 32 bits. Saves flattening them first."""
    longest = lists[int(lengths.argmax())]
    if type(longest) not in (list, tuple) or not longest or not _is_small_int(longest[0]):
        return None
    # The header of an inner list is as wide as an int, so it is one more record, to be passed over.
    ends = np.cumsum(lengths + 1)
    is_item = np.ones(ends[-1], np.bool_)
    is_item[ends - lengths - 1] = False
    return _read(lists, _INT, len(is_item), is_item)


def _is_small_int(value: Any) -> bool:
    return type(value) is int and value.bit_length() < 32


def _read(
    values: Any, layout: _Layout, count: int, is_item: NDArray[np.bool_] | None = None
) -> pa.Array | None:
    try:
        data = marshal.dumps(values, _VERSION)
    except ValueError:  # It refuses subclasses.
        return None
    if len(data) != _HEADER_BYTES + count * layout.record.itemsize:
        return None
    records = np.frombuffer(data, layout.record, offset=_HEADER_BYTES)
    # The records are in step up to the first value of another type, so its tag cannot be missed.
    if not ((records["tag"] == layout.tag) == (True if is_item is None else is_item)).all():
        return None
    found = records["value"] if is_item is None else records["value"][is_item]
    return from_numbers(found.astype(layout.stored_as))
