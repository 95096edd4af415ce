"""Hash values from Arrow's buffers: the same however they are sliced, chunked or padded.

An array is taken apart into streams of bytes, which together determine its values. The type is not hashed.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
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

_NULLS = "nulls"
_KEY_BYTES = 16


class _Stream(NamedTuple):
    path: Path
    data: Any
    """Bytes. Under `_NULLS`, the places of the nulls among the values."""
    bounds: Bounds
    """Where each row's bytes, or values, start, and where the last row's end."""


def _summed(lengths: NDArray[Any]) -> Bounds:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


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
        texts = [repr((one.type_code, one.as_py())).encode() + b"\0" for one in array]
        yield _Stream(path, b"".join(texts), _summed(np.array(list(map(len, texts)), int))[bounds])
        return
    valid = validity(array)
    yield _Stream((*path, _NULLS), np.empty(0, int) if valid is None else np.flatnonzero(~valid), bounds)
    if types.is_struct(type_):
        children = array.flatten() if array.null_count else map(array.field, range(type_.num_fields))
        for index, child in enumerate(children):
            yield from _streams(child, bounds, (*path, index), with_dictionaries)
    elif type_.num_fields:
        lengths, items = list_parts(array)
        yield _Stream((*path, "lengths"), lengths.astype(np.int64, copy=False).view(np.uint8), bounds * 8)
        yield from _streams(items, _summed(lengths)[bounds], (*path, 0), with_dictionaries)
    elif is_large(type_) or types.is_string(type_) or types.is_binary(type_):
        lengths, data = _text_parts(array, valid)
        yield _Stream((*path, "lengths"), lengths.view(np.uint8), bounds * 8)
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
    lengths = np.diff(offsets).astype(np.int64)
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    if valid is not None and lengths[~valid].any():
        return lengths * valid, data[np.repeat(valid, lengths)]
    return lengths, data


def _hashed_apart(data: Any, bounds: Bounds) -> Keys:
    view, hash_of = memoryview(data), xxhash.xxh3_128_digest
    if not len(view):
        return np.tile(np.frombuffer(hash_of(b""), np.uint64), (len(bounds) - 1, 1))
    digests = b"".join([hash_of(view[start:stop]) for start, stop in pairwise(bounds.tolist())])
    return np.frombuffer(digests, np.uint64).reshape(-1, 2)


def row_keys(arrays: Iterable[pa.Array], count: int, with_dictionaries: bool = False) -> Keys:
    """A key for each of the `count` rows of these columns."""
    rows, pieces = np.arange(count + 1), [np.zeros((count, 1), np.uint8)]
    for array in arrays:
        for path, data, bounds in _streams(array, rows, (), with_dictionaries):
            if path == (_NULLS,):
                pieces.append(np.zeros((count, 1), np.uint8))
                pieces[-1][data] = 1
            elif path[-1:] == (_NULLS,):
                owners = np.searchsorted(bounds, data, side="right") - 1
                places = (data - bounds[owners]).astype(np.int64).view(np.uint8)
                pieces.append(_hashed_apart(places, np.searchsorted(data, bounds) * 8).view(np.uint8))
            elif path == ("lengths",) or (not path and _is_short(array)):
                pieces.append(np.frombuffer(data, np.uint8).reshape(count, len(data) // max(count, 1)))
            else:
                pieces.append(_hashed_apart(data, bounds).view(np.uint8))
    joined = np.hstack(pieces)
    return _hashed_apart(joined.reshape(-1), rows * joined.shape[1])


def _is_short(array: pa.Array) -> bool:
    return bool(types.is_primitive(array.type))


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
