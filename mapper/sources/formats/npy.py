"""NumPy's `.npy` files, read in place: a row for each first index."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from ...errors import InputError
from ...fs.interface import Stamp
from ...fs.paths import fs_of
from ...stored import stored
from ...values import tensors
from ...values.buffers import from_numbers, make_batch
from ...values.encode import Site, encode
from ...values.place import Place
from ..fragment import InputFile, Reader
from ..source import PIECE_BYTES

MAGIC = b"\x93NUMPY"
COLUMN = "array"


@stored
@dataclass(frozen=True)
class NpyFile(InputFile):
    offset: int
    dtype: str
    row_shape: tuple[int, ...]
    is_fortran: bool

    @property
    def is_compressed(self) -> bool:
        """Whether, as from a compressed file, its values must be made and cannot be looked at."""
        dtype = np.dtype(self.dtype)
        return self.is_fortran or not dtype.isnative or dtype.kind not in "iuf"

    def open(self) -> Reader:
        return _NpyReader(self)


def _column_of(block: NDArray[Any]) -> pa.Array:
    block = np.ascontiguousarray(block, block.dtype.newbyteorder("="))
    if block.dtype.kind not in "biuf":
        return encode(
            block.tolist() if block.ndim == 1 and block.dtype.kind in "US" else block,
            Site(Place(COLUMN), int),
        ).array
    numbers = from_numbers(block.reshape(-1))
    if block.ndim == 1:
        return numbers
    type_ = pa.fixed_shape_tensor(numbers.type, block.shape[1:])
    return type_.wrap_array(pa.Array.from_buffers(type_.storage_type, len(block), [None], children=[numbers]))


class _NpyReader(Reader):
    def __init__(self, file: NpyFile) -> None:
        super().__init__(file.path, file.stamp.check)
        self._file, self._dtype = file, np.dtype(file.dtype)
        self.decodes |= file.is_compressed
        self._row_bytes = math.prod(file.row_shape) * self._dtype.itemsize
        self.seek_rows = (*range(0, file.rows, 1 + PIECE_BYTES // max(self._row_bytes, 1)), file.rows)

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        source = self._new_file()
        for index in range(seek_index, len(self.seek_rows) - 1):
            column = _column_of(self._block(source, *self.seek_rows[index : index + 2]))
            yield make_batch(pa.schema([(COLUMN, column.type)]), len(column), [column])

    def _block(self, source: pa.NativeFile, start: int, stop: int) -> NDArray[Any]:
        file, width = self._file, math.prod(self._file.row_shape)

        def elements(first: int, count: int) -> NDArray[Any]:
            source.seek(file.offset + first * self._dtype.itemsize)
            return np.frombuffer(source.read_buffer(count * self._dtype.itemsize), self._dtype)

        if not file.is_fortran:
            return elements(start * width, (stop - start) * width).reshape(stop - start, *file.row_shape)
        strips = [elements(strip * file.rows + start, stop - start) for strip in range(width)]
        return np.concatenate(strips).reshape((stop - start, *file.row_shape), order="F")


def inspect(stamp: Stamp) -> tuple[pa.Schema, InputFile]:
    with fs_of(stamp.path).open(stamp.path) as opened:
        try:
            is_first = npy_format.read_magic(opened) == (1, 0)
            header = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
            (shape, is_fortran, dtype), offset = header(opened), opened.tell()
        except ValueError as error:
            raise pa.ArrowInvalid(str(error)) from None
    if (
        not shape
        or 0 in shape[1:]
        or tensors.dtype_name(dtype) is None
        or (dtype.kind, len(shape)) == ("c", 1)
    ):
        raise InputError(
            f"{stamp.path} holds an array of {dtype} in the shape {shape}, which makes no rows of one column. "
            "Open it with numpy.load, and pass mapper.load a dict of columns."
        )
    if (expected := offset + math.prod(shape) * dtype.itemsize) != stamp.size:
        raise pa.ArrowInvalid(f"its header calls for {expected:,} bytes, and it has {stamp.size:,}")
    file = NpyFile(stamp, shape[0], stamp.size, offset, dtype.str, shape[1:], is_fortran and len(shape) > 1)
    is_number = dtype.kind in "biuf"
    sample = np.zeros((0, *shape[1:]) if is_number else (1,) * len(shape), dtype)
    return pa.schema([(COLUMN, _column_of(sample).type)]), file
