"""Hash values from Arrow's buffers: the same however they are sliced, chunked or padded.

An array is taken apart into streams of bytes, which together determine its values. The type is not hashed.
"""

import functools
import io
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from pyarrow import types

from . import casts
from .buffers import list_parts, numbers_of, storage_of, validity
from .kinds import is_encoded, is_large, is_view, plain_type

Keys = NDArray[np.uint64]
"""128 bits a row, as two numbers."""
Bounds = NDArray[np.int64]
Path = tuple[object, ...]

_NULLS, _LENGTHS = "nulls", "lengths"
_KEY_BYTES = 16
_SHORT_ROW_BYTES = 1024
_OF_NOTHING = np.frombuffer(xxhash.xxh3_128_digest(b""), np.uint64)
_NO_NULLS = np.empty(0, np.int64)


class _Stream(NamedTuple):
    path: Path
    data: Any
    """Bytes. Under `_NULLS`, the places of the nulls among the values."""
    bounds: Bounds
    """Where each row's bytes, or values, start, and where the last row's end."""


def _summed(lengths: NDArray[Any]) -> Bounds:
    sums = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=sums[1:])
    return sums


def _streams(array: pa.Array, bounds: Bounds, path: Path, with_dictionaries: bool) -> Iterator[_Stream]:
    array = storage_of(array)
    type_, count = array.type, len(array)
    if types.is_dictionary(type_) and (with_dictionaries or type_.ordered):
        dictionary = key_of([array.dictionary], with_dictionaries).tobytes()
        yield _Stream((*path, "dictionary"), dictionary * count, bounds * _KEY_BYTES)
    if is_encoded(type_) or is_view(type_):
        plain = casts.cast(array, plain_type(type_)) if plain_type(type_) != type_ else casts.decoded(array)
        yield from _streams(plain, bounds, (*path, "plain"), with_dictionaries)
        return
    if types.is_union(type_):
        # From a copy, since pyarrow 24 gives wrong scalars of a sliced sparse union.
        texts = [repr((one.type_code, one.as_py())).encode() + b"\0" for one in pa.concat_arrays([array])]
        yield _Stream(path, b"".join(texts), _summed(np.array(list(map(len, texts)), int))[bounds])
        return
    valid = validity(array)
    yield _Stream((*path, _NULLS), _NO_NULLS if valid is None else np.flatnonzero(~valid), bounds)
    if types.is_struct(type_):
        children = array.flatten() if array.null_count else map(array.field, range(type_.num_fields))
        for index, child in enumerate(children):
            yield from _streams(child, bounds, (*path, index), with_dictionaries)
    elif types.is_fixed_size_list(type_) and valid is None:
        items = array.values.slice(array.offset * type_.list_size, count * type_.list_size)
        yield from _streams(items, bounds * type_.list_size, (*path, 0), with_dictionaries)
    elif type_.num_fields:
        lengths, items = list_parts(array)
        if not types.is_fixed_size_list(type_):
            yield _Stream((*path, _LENGTHS), lengths.astype(np.int64, copy=False).view(np.uint8), bounds * 8)
        yield from _streams(items, _summed(lengths)[bounds], (*path, 0), with_dictionaries)
    elif is_large(type_) or types.is_string(type_) or types.is_binary(type_):
        lengths, data = _text_parts(array, valid)
        yield _Stream((*path, _LENGTHS), lengths.view(np.uint8), bounds * 8)
        yield _Stream(path, data, _summed(lengths)[bounds])
    elif not types.is_null(type_):
        cells = _cells(array)
        cells = cells if valid is None else cells * valid[:, None]
        yield _Stream(path, cells.reshape(-1), bounds * cells.shape[1])


def _cells(array: pa.Array) -> NDArray[np.uint8]:
    """A row of bytes for each value of a fixed width."""
    if types.is_boolean(array.type):
        return numbers_of(array).view(np.uint8)[:, None] if len(array) else np.empty((0, 1), np.uint8)
    width = array.type.byte_width
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    return data[array.offset * width :][: len(array) * width].reshape(len(array), width)


def _text_parts(array: pa.Array, valid: NDArray[np.bool_] | None) -> tuple[Bounds, NDArray[np.uint8]]:
    if not len(array):
        return np.empty(0, np.int64), np.empty(0, np.uint8)
    _, offsets_buffer, data_buffer = array.buffers()
    dtype = np.dtype(np.int64 if is_large(array.type) else np.int32)
    offsets = np.frombuffer(offsets_buffer, dtype, len(array) + 1, array.offset * dtype.itemsize)
    lengths = np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    if valid is not None and lengths[~valid].any():
        return lengths * valid, data[np.repeat(valid, lengths)]
    return lengths, data


def _hashed_apart(data: Any, bounds: Bounds) -> Keys:
    """Zero for a row with no bytes, so that a stream which is empty need not be looked at."""
    rows: Iterator[Any]
    if len(data) < _SHORT_ROW_BYTES * len(
        bounds
    ):  # Reading is twice as quick as slicing, until the copying tells.
        rows = map(io.BytesIO(data).read, np.diff(bounds).tolist())
    else:
        ends = bounds.tolist()
        rows = map(memoryview(data).__getitem__, map(slice, ends, ends[1:]))
    digests = b"".join(map(xxhash.xxh3_128_digest, rows))
    keys: Keys = np.frombuffer(digests, np.uint64).reshape(-1, 2) ^ _OF_NOTHING
    return keys


@functools.lru_cache(maxsize=4096)
def _weight(path: Path) -> Keys:
    """Odd, so that multiplying by it loses nothing. It keeps two streams from changing places unseen."""
    return np.frombuffer(xxhash.xxh3_128_digest(repr(path).encode()), np.uint64) | np.uint64(1)


def row_keys(arrays: Iterable[pa.Array], count: int, with_dictionaries: bool = False) -> Keys:
    """A key for each of the `count` rows of these columns: the weighted sum of its streams' hashes."""
    rows, keys, numbers = np.arange(count + 1), np.zeros((count, 2), np.uint64), []
    for column, array in enumerate(arrays):
        for path, data, bounds in _streams(array, rows, (column,), with_dictionaries):
            if not len(data) or (path[1:] == (_LENGTHS,) and not storage_of(array).type.num_fields):
                continue  # One text's length shows in its bytes.
            if path[1:] == (_NULLS,):
                keys[data] += _weight(path)
            elif path[-1] == _NULLS:
                places = data - bounds[np.searchsorted(bounds, data, side="right") - 1]
                keys += _weight(path) * _hashed_apart(
                    places.view(np.uint8), np.searchsorted(data, bounds) * 8
                )
            elif not path[1:] and types.is_primitive(array.type):
                numbers.append(data.reshape(count, -1))
            else:
                keys += _weight(path) * _hashed_apart(data, bounds)
    if numbers:
        cells = np.hstack(numbers)
        keys += _hashed_apart(cells.reshape(-1), rows * cells.shape[1])
    return keys


class ColumnHasher:
    """Of whole columns, which come in pieces."""

    def __init__(self, with_dictionaries: bool = False) -> None:
        self._with_dictionaries = with_dictionaries
        self._hashers: dict[Path, xxhash.xxh3_128] = {}
        self._counts: dict[Path, int] = {}

    def add(self, column: int, array: pa.Array) -> None:
        for path, data, bounds in _streams(
            array, np.array([0, len(array)]), (column,), self._with_dictionaries
        ):
            if path[-1] == _NULLS:
                before = self._counts.get(path, 0)
                data, self._counts[path] = (data + before).astype(np.int64), before + int(bounds[-1])
            if len(data):
                self._hashers.setdefault(path, xxhash.xxh3_128()).update(data)

    def key(self) -> Keys:
        parts = sorted((repr(path), hasher.hexdigest()) for path, hasher in self._hashers.items())
        return np.frombuffer(xxhash.xxh3_128_digest(repr(parts).encode()), np.uint64)


def key_of(columns: Iterable[pa.Array | pa.ChunkedArray], with_dictionaries: bool = False) -> Keys:
    """One key for all the rows of these columns."""
    digest = ColumnHasher(with_dictionaries)
    for index, column in enumerate(columns):
        for chunk in getattr(column, "chunks", [column]):
            digest.add(index, chunk)
    return digest.key()
