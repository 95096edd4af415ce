"""Parquet files, decoded where they lie, a few megabytes at a time."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ...fs.interface import Stamp
from ...stored import stored
from ...values.batches import size_of
from ..fragment import Fragment, InputFile, Reader

MAGIC = b"PAR1"
BATCH_BYTES = 4 << 20
MAX_BATCH_ROWS = 4096
FIRST_BATCH_ROWS = 16
FETCH_BYTES = 2 << 20


@stored
@dataclass(frozen=True)
class ParquetFile(InputFile):
    batch_rows: int
    columns: tuple[str, ...] | None = None

    def open(self) -> Reader:
        return _ParquetReader(self.stamp, self.batch_rows, self.columns)

    def pruned(self, names: Sequence[str]) -> Fragment:
        # To Arrow's reader a dot means a field of a struct.
        can_prune = names and not any("." in name for name in names)
        return dataclasses.replace(self, columns=tuple(names)) if can_prune else self


class _ParquetReader(Reader):
    def __init__(self, stamp: Stamp, batch_rows: int, columns: tuple[str, ...] | None) -> None:
        import pyarrow.parquet as pq

        super().__init__(stamp.path, stamp.check)
        self.decodes = True
        self.file = pq.ParquetFile(
            self._new_file(),
            # Without a buffer, all of a row group's column is fetched at once.
            buffer_size=0 if self.mapped else FETCH_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self.groups = [self.file.metadata.row_group(index) for index in range(self.file.num_row_groups)]
        self.seek_rows = [0, *itertools.accumulate(group.num_rows for group in self.groups)]
        self._batch_rows = batch_rows
        self._columns = None if columns is None else list(columns)

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        for index in range(seek_index, len(self.groups)):
            group = self.groups[index]
            rows = min(self._batch_rows, 1 + BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
            yield from self.file.iter_batches(rows, [index], self._columns, use_threads=False)


def inspect(stamp: Stamp) -> tuple[pa.Schema, InputFile]:
    reader = _ParquetReader(stamp, FIRST_BATCH_ROWS, None)
    rows, size = reader.seek_rows[-1], sum(group.total_byte_size for group in reader.groups)
    # The stated size counts a repeated value once, however often it will be spelt out in memory.
    if (first := next(reader.batches(0), None)) is not None:
        size = max(size, rows * (size_of(first) - size_of(first[:0])) // max(first.num_rows, 1))
    batch_rows = min(MAX_BATCH_ROWS, 1 + BATCH_BYTES * rows // max(size, 1))
    return reader.file.schema_arrow, ParquetFile(stamp, rows, size, batch_rows)
