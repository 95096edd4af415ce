"""The keys by which `dedup` compares rows. Workers compute them."""

import array
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..stored import stored
from ..values import casts
from ..values.buffers import from_numbers, list_parts, numbers_of, storage_of, validity
from ..values.embedding import embedded
from ..values.hashing import row_keys
from ..values.kinds import FLOAT, contains, is_encoded, is_media, kind_of, plain_type
from ..values.metadata import tagged_fields
from ..warning import warn

KEY = "key"
HASH_SCHEMA = pa.schema([(KEY, pa.binary(16))])
SLOTS, GRAM_WORDS = 128, 5
SIGNATURE_SCHEMA = pa.schema([(KEY, pa.binary(4 * SLOTS))])


def _as_table(data: Any, rows: int, schema: pa.Schema) -> pa.Table:
    keys = pa.Array.from_buffers(schema.field(KEY).type, rows, [None, pa.py_buffer(data)])
    return pa.Table.from_arrays([keys], schema=schema)


def keys_in(batch: pa.RecordBatch, dtype: type[np.generic]) -> NDArray[Any]:
    """A row of numbers for each key."""
    keys, width = batch[KEY], batch[KEY].type.byte_width
    data = np.frombuffer(keys.buffers()[1], np.uint8, len(keys) * width, keys.offset * width)
    return data.reshape(len(keys), width).view(dtype)


@stored
def hash_rows(table: pa.Table) -> pa.Table:
    types = [field.type for field in tagged_fields(table.schema).values()]
    batches = (piece for batch in table.to_batches() for piece in embedded(batch, warn))
    keys = [_hashed(batch.columns, types, batch.num_rows) for batch in batches]
    return _as_table(np.concatenate(keys), table.num_rows, HASH_SCHEMA)


def _hashed(columns: list[pa.Array], types: list[pa.DataType], rows: int) -> NDArray[np.uint64]:
    return row_keys(map(_comparable, columns, types), rows)


def _has_several_spellings(type_: pa.DataType) -> bool:
    return is_media(type_) or is_encoded(type_) or kind_of(type_) == FLOAT


def _comparable(values: pa.Array, type_: pa.DataType) -> pa.Array:
    """With the same bytes for equal values: one zero, one NaN, no dictionary, and a file without its name."""
    if not contains(type_, _has_several_spellings) or pa.types.is_union(type_):
        return values
    if is_encoded(values.type):
        return _comparable(casts.decoded(values), type_.value_type)
    values, type_ = storage_of(values), getattr(type_, "storage_type", type_)
    valid = validity(values)
    if kind_of(type_) == FLOAT:
        numbers = numbers_of(values)
        return from_numbers(np.where(numbers == 0, 0, np.where(np.isnan(numbers), np.nan, numbers)), valid)
    nulls = None if valid is None else from_numbers(~valid)
    if not pa.types.is_struct(type_):
        lengths, items = list_parts(values)
        offsets = from_numbers(np.concatenate([[0], np.cumsum(lengths)]))
        return pa.LargeListArray.from_arrays(offsets, _comparable(items, type_.field(0).type), mask=nulls)
    children = dict(
        zip(type_.names, map(_comparable, values.flatten(), (one.type for one in type_)), strict=True)
    )
    if is_media(type_):  # Only a file that cannot be read goes by its path.
        paths = children["path"].cast(plain_type(children["path"].type))
        children["path"] = paths.take(
            from_numbers(np.arange(len(paths)), numbers_of(children["bytes"].is_null()))
        )
    return pa.StructArray.from_arrays(list(children.values()), list(children), mask=nulls)


@stored
def minhash(table: pa.Table) -> pa.Table:
    """Two signatures agree in about the share of their slots that is their texts' Jaccard similarity."""
    from rensa import RMinHash

    signatures = array.array("I")
    for texts in zip(*(column.to_pylist() for column in table.columns), strict=True):
        sketch = RMinHash(SLOTS, 0)
        sketch.update(_grams(" ".join(filter(None, texts)).split()))
        signatures.fromlist(sketch.digest())
    return _as_table(signatures, table.num_rows, SIGNATURE_SCHEMA)


def _grams(words: list[str]) -> Iterator[str]:
    shifted = (itertools.islice(words, start, None) for start in range(GRAM_WORDS))
    return map(" ".join, zip(*shifted, strict=False) if len(words) > GRAM_WORDS else [words])
