"""Look at all the texts of an Arrow array at once. Arrow's own functions pay for each, and most copy them."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...values.buffers import Mask, from_numbers


def _offsets(texts: pa.Array) -> NDArray[Any]:
    dtype = np.int64 if pa.types.is_large_string(texts.type) else np.int32
    return np.frombuffer(texts.buffers()[1], dtype)[texts.offset :][: len(texts) + 1]


def bytes_of(texts: pa.Array) -> memoryview:
    offsets = _offsets(texts)
    return memoryview(texts.buffers()[2] or b"")[offsets[0] : offsets[-1]]


def outer_bytes(texts: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The first and the last byte of each. Those of an empty one are arbitrary."""
    offsets, codes = _offsets(texts), np.frombuffer(texts.buffers()[2] or b" ", np.uint8)
    return codes.take(offsets[:-1], mode="clip"), codes.take(offsets[1:] - 1, mode="clip")


def is_filled(texts: pa.Array) -> Mask:
    return np.diff(_offsets(texts)) > 0


def empty_as_null(texts: pa.Array) -> pa.Array:
    """Of an array that has no nulls yet."""
    if (filled := is_filled(texts)).all():
        return texts
    buffers = [from_numbers(filled).buffers()[1], pa.py_buffer(_offsets(texts)), texts.buffers()[2]]
    return pa.Array.from_buffers(texts.type, len(texts), buffers)
