"""Read JSON Lines with `pyarrow.json`, where that is sure to give what Python's `json` would.

Arrow guesses types, takes dates out of strings and names no line. So it is only given lines of types that
earlier ones have settled, and any that it refuses or may have misread are left to the record-by-record reader.
"""

import re
import sys
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.json as arrow_json
from numpy.typing import NDArray

from ...values.buffers import list_parts, numbers_of
from ...values.facts import PYTHON, Facts
from ...values.place import Locate, Place
from ...values.resolve import MAX_EXACT_INT_IN_FLOAT
from ...values.survey import locate_items, survey

_PLAIN_TYPES = (pa.null(), pa.bool_(), pa.int64(), pa.float64(), pa.string())
_WHOLE_NEGATIVE_ZERO = re.compile(rb"-0[\s,\]}]")
_LAST = (sys.maxsize, 0)
"""As a field's position, leaves the one that it has."""


class _Doubt(Exception):
    pass


def leaves_of(type_: pa.DataType) -> Iterator[pa.DataType]:
    if pa.types.is_struct(type_) or pa.types.is_list(type_):
        for index in range(type_.num_fields):
            yield from leaves_of(type_.field(index).type)
    else:
        yield type_


def is_plain(schema: pa.Schema) -> bool:
    return all(leaf in _PLAIN_TYPES for leaf in leaves_of(pa.struct(schema)))


def read_lines(data: bytes, first_line: int, schema: pa.Schema) -> tuple[pa.RecordBatch, Facts] | None:
    """The rows of whole lines, and what they add to the facts that gave `schema`. None if there is any doubt."""
    options = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
    try:
        lines = _object_lines(data) + first_line
        table = arrow_json.read_json(
            pa.BufferReader(data), arrow_json.ReadOptions(use_threads=False, block_size=len(data)), options
        )
        table.validate(full=True)  # An escape may be half a character.
        if table.num_rows != len(lines) or table.schema != schema or len(batches := table.to_batches()) != 1:
            return None
        return batches[0], _bounds(batches[0].to_struct_array(), lambda index: int(lines[index]), data)
    except (_Doubt, pa.ArrowException):
        return None


def _object_lines(data: bytes) -> NDArray[np.int64]:
    """Those that are not empty. No record can go on from one that ends in a brace to one that starts with a brace."""
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(codes == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)
    ends -= codes[ends - 1] == ord("\r")
    filled = np.flatnonzero(starts < ends)
    if 0 in data or (codes[starts[filled]] != ord("{")).any() or (codes[ends[filled] - 1] != ord("}")).any():
        raise _Doubt
    return filled


def _bounds(array: pa.Array, locate: Locate, data: bytes) -> Facts:
    """Those of the integers, which a later value may clash with."""
    facts = Facts(position=_LAST)
    if pa.types.is_struct(array.type):
        children = zip(array.type, array.flatten(), strict=True)
        facts.fields = {field.name: _bounds(child, locate, data) for field, child in children}
    elif pa.types.is_list(array.type):
        lengths, items = list_parts(array)
        facts.item = _bounds(items, locate_items(lengths, locate), data)
    elif pa.types.is_integer(array.type):
        found = survey(array, pa.field("", array.type), PYTHON, Place(""), locate)
        facts.lowest, facts.highest = found.lowest, found.highest
    elif pa.types.is_floating(array.type):
        numbers = numbers_of(array.drop_null())
        # Arrow rounds a long integer, and has more spellings of what is not finite. To Python, -0 is 0.
        if not (np.abs(numbers) < MAX_EXACT_INT_IN_FLOAT).all():
            raise _Doubt
        if np.signbit(numbers[numbers == 0]).any() and _WHOLE_NEGATIVE_ZERO.search(data):
            raise _Doubt
    return facts
