"""Parquet files, decoded where they lie, a few megabytes at a time."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...fs.interface import Stamp
from ...fs.paths import fs_of
from ...stored import stored
from ...values.batches import size_of
from ...values.buffers import list_parts, numbers_of
from ...values.kinds import contains
from ...values.width import scale_for
from ...warning import warn
from ..fragment import Fragment, InputFile, Reader

MAGIC = b"PAR1"
BATCH_BYTES = 4 << 20
MAX_BATCH_ROWS = 4096
FIRST_BATCH_ROWS = 16
FETCH_BYTES = 2 << 20
SMALL_BYTES = 64 << 10
"""Such a file costs less to read than to map."""
_YEAR_0, _YEAR_10000 = np.array(["0000", "10000"], "datetime64[us]").view(np.int64)


@stored
@dataclass(frozen=True)
class ParquetFile(InputFile):
    batch_rows: int
    columns: tuple[str, ...] | None = None

    int96_unit: ClassVar[str] = "ns"

    def open(self) -> Reader:
        reader = _ParquetReader(self.stamp, self.batch_rows, self.columns, self.int96_unit)
        reader.scale = scale_for(len(self.columns) if self.columns else reader.file.metadata.num_columns)
        return reader

    def pruned(self, names: Sequence[str]) -> Fragment:
        # To Arrow's reader a dot means a field of a struct.
        can_prune = names and not any("." in name for name in names)
        return dataclasses.replace(self, columns=tuple(names)) if can_prune else self


@stored
class MicrosecondParquetFile(ParquetFile):
    """Has INT96 times outside 1677 to 2262, which Arrow's nanoseconds would wrap around without a word."""

    int96_unit = "us"


class _ParquetReader(Reader):
    def __init__(
        self, stamp: Stamp, batch_rows: int, columns: tuple[str, ...] | None, int96_unit: str
    ) -> None:
        import pyarrow.parquet as pq

        if (is_local := fs_of(stamp.path).can_map) and stamp.size <= SMALL_BYTES:
            with open(stamp.path, "rb", buffering=0) as small:
                self.mapped, file = None, pa.BufferReader(small.read())
        else:
            super().__init__(stamp.path, stamp.check)
            file = self._new_file()
        self.decodes = True
        self.file = pq.ParquetFile(
            file,
            # Without a buffer, all of a row group's column is fetched at once.
            buffer_size=0 if is_local else FETCH_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )
        metadata = self.file.metadata
        self.groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        self.seek_rows = [0, *itertools.accumulate(group.num_rows for group in self.groups)]
        self._batch_rows = batch_rows
        self._columns = None if columns is None else list(columns)
        self.scale = 1.0

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        for index in range(seek_index, len(self.groups)):
            group = self.groups[index]
            rows = min(self._batch_rows, 1 + BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
            rows = 1 + int((rows - 1) * self.scale)  # Any more, and each batch would be cut in two.
            yield from self.file.iter_batches(rows, [index], self._columns, use_threads=False)


def inspect(stamp: Stamp) -> tuple[pa.Schema, InputFile]:
    kind, reader = ParquetFile, _ParquetReader(stamp, FIRST_BATCH_ROWS, None, "ns")
    schema = reader.file.schema_arrow
    if any(contains(one, _may_hold_times) for one in schema.types) and _overflows_nanoseconds(stamp, reader):
        kind, reader = MicrosecondParquetFile, _ParquetReader(stamp, FIRST_BATCH_ROWS, None, "us")
        schema = reader.file.schema_arrow
    rows, size = reader.seek_rows[-1], sum(group.total_byte_size for group in reader.groups)
    # The stated size counts a repeated value once, however often it will be spelt out in memory.
    if (first := next(reader.batches(0), None)) is not None:
        size = max(size, rows * (size_of(first) - size_of(first[:0])) // max(first.num_rows, 1))
    batch_rows = min(MAX_BATCH_ROWS, 1 + BATCH_BYTES * rows // max(size, 1))
    return schema, kind(stamp, rows, size, batch_rows)


def _may_hold_times(type_: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(type_) or pa.types.is_dictionary(type_))


def _overflows_nanoseconds(stamp: Stamp, reader: _ParquetReader) -> bool:
    """INT96 has no statistics, so such columns are read, in both units."""
    leaves = map(reader.file.schema.column, range(reader.file.metadata.num_columns))
    if not (paths := tuple(leaf.path for leaf in leaves if leaf.physical_type == "INT96")):
        return False
    overflows = has_nanoseconds = has_doubtful = False
    fine, coarse = (_ParquetReader(stamp, 1 << 16, paths, unit).all_batches() for unit in ("ns", "us"))
    for batches in zip(fine, coarse, strict=True):
        for nanoseconds, microseconds in zip(*(_times_in(batch.columns) for batch in batches), strict=True):
            is_sure = (microseconds >= _YEAR_0) & (microseconds < _YEAR_10000)
            overflows |= bool((np.abs(microseconds) > 2**63 // 1000).any())
            has_doubtful |= not is_sure.all()
            has_nanoseconds |= bool((nanoseconds != microseconds * 1000)[is_sure].any())  # Both wrap alike.
    if has_doubtful:
        warn(
            f"{stamp.path} has INT96 times outside the years 0 to 9999, where Spark and Arrow may read "
            "different values. Have its writer store them as TIMESTAMP_MICROS."
        )
    if overflows and has_nanoseconds:
        warn(
            f"{stamp.path} has times outside the years 1677 to 2262, so its nanoseconds are cut to microseconds."
        )
    return overflows


def _times_in(arrays: Sequence[pa.Array]) -> Iterator[NDArray[np.int64]]:
    for array in arrays:
        if pa.types.is_timestamp(array.type):
            yield numbers_of(array.drop_null()).view(np.int64)
        elif array.type.num_fields:
            yield from _times_in(
                array.flatten() if pa.types.is_struct(array.type) else [list_parts(array)[1]]
            )
