"""Parquet files, decoded where they lie, a few megabytes at a time."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from .fragment import InputFile, Reader, Stamp

MAGIC = b"PAR1"
BATCH_BYTES = 4 << 20
MAX_BATCH_ROWS = 4096
READ_BUFFER_BYTES = 1 << 18


def _open(path: str) -> Any:
    import pyarrow.parquet as pq

    # Unbuffered or pre-buffered, Arrow would read a whole row group's column into memory.
    return pq.ParquetFile(
        pa.OSFile(os.fsencode(path)),
        buffer_size=READ_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )


@dataclass(frozen=True)
class ParquetFile(InputFile):
    def open(self) -> Reader:
        return _ParquetReader(self.stamp.path)


class _ParquetReader(Reader):
    def __init__(self, path: str) -> None:
        self._file = _open(path)
        self._groups = [self._file.metadata.row_group(index) for index in range(self._file.num_row_groups)]
        self.seek_rows = [0, *itertools.accumulate(group.num_rows for group in self._groups)]

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        for index in range(seek_index, len(self._groups)):
            group = self._groups[index]
            rows = min(MAX_BATCH_ROWS, 1 + BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
            yield from self._file.iter_batches(rows, row_groups=[index], use_threads=False)


def inspect(stamp: Stamp) -> tuple[pa.Schema, InputFile]:
    file = _open(stamp.path)
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    rows, size = sum(group.num_rows for group in groups), sum(group.total_byte_size for group in groups)
    return file.schema_arrow, ParquetFile(stamp, rows, size)
