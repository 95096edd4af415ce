"""Arrow data in the format that a dataset hands out."""

import itertools
from typing import Any

import pyarrow as pa

from ..sources.source import Source
from ..values.buffers import numbers_of
from ..values.copies import thaw
from ..values.decode import decode, decode_column, needs_thaw
from ..values.embedding import exported_table
from ..values.formats import NO_OPTIONS, TABLE_FORMATS, Format, FormatOptions
from ..values.kinds import has_media
from ..values.metadata import tagged_fields

MIN_ITEMS_A_LIST = 64
_LISTS = (pa.ListArray, pa.LargeListArray)
_NUMBERS = (pa.IntegerArray, pa.FloatArray, pa.DoubleArray)


def _python_values(array: pa.Array) -> Any:
    """NumPy makes Python's numbers quicker than Arrow does, which shows in long lists, such as of tokens."""
    if type(array) not in _LISTS or array.null_count or not len(array):
        return array.to_pylist()
    items = array.values
    if not isinstance(items, _NUMBERS) or items.null_count or len(items) < MIN_ITEMS_A_LIST * len(array):
        return array.to_pylist()
    ends = numbers_of(array.offsets).tolist()
    # A slice would pass over damaged offsets without a word.
    is_sound = 0 <= ends[0] <= ends[-1] <= len(items) and ends == sorted(ends)
    if not is_sound or ends[-1] - ends[0] < MIN_ITEMS_A_LIST * len(array):
        return array.to_pylist()
    numbers = numbers_of(items)
    return [numbers[start:stop].tolist() for start, stop in itertools.pairwise(ends)]


class Formatter:
    def __init__(self, schema: pa.Schema, format: Format, options: FormatOptions = NO_OPTIONS) -> None:
        self._format, self._options = format, options
        self._fields = {
            name: field for name, field in tagged_fields(schema).items() if name not in options.hidden
        }
        self._to_thaw = {
            name
            for name, field in self._fields.items()
            if needs_thaw(field.type, options.format_of(name, format))
        }
        self._exports_media = format in ("arrow", "polars") and any(
            has_media(one.type) for one in self._fields.values()
        )

    def row(self, source: Source, row: int) -> Any:
        if self._to_thaw or self._options.hidden or self._format in TABLE_FORMATS:
            batch, offset = source.locate(row)
            return next(self.rows(batch.slice(offset, 1)))
        if (values := source.peek(row)) is not None:
            return dict(zip(self._fields, values, strict=True))
        batch, offset = source.locate(row)
        return {name: batch.column(index)[offset].as_py() for index, name in enumerate(self._fields)}

    def rows(self, batch: pa.RecordBatch) -> Any:
        """An iterator. Arrays are copied, and images opened, only as their row comes."""
        if self._format in TABLE_FORMATS:
            return (self.table(pa.Table.from_batches([batch.slice(i, 1)])) for i in range(batch.num_rows))
        names = list(self._fields)
        arrays = batch.columns if batch.num_columns == len(names) else map(batch.column, names)
        columns = list(map(self.values, names, arrays))
        if self._to_thaw:
            return map(dict, map(zip, itertools.repeat(names), zip(*columns, strict=True)))
        # Several times quicker than making each dict whole.
        rows: list[dict[str, Any]] = [{} for _ in range(batch.num_rows)]
        for name, values in zip(names, columns, strict=True):
            for row, value in zip(rows, values, strict=True):
                row[name] = value
        return iter(rows)

    def values(self, name: str, array: pa.Array) -> Any:
        if name not in self._to_thaw:
            return _python_values(array)
        format = self._options.format_of(name, self._format)
        decoded = self._options.typed(decode(array, self._fields[name].type, format), format)
        return (thaw(value, format) for value in decoded)

    def table(self, table: pa.Table) -> Any:
        table = table.select(list(self._fields)) if self._options.hidden else table
        table = exported_table(table) if self._exports_media else table
        if self._format == "arrow":
            return table
        if self._format == "pandas":
            from ..values.frames import to_frame

            return to_frame(table, self._fields)[0]
        if self._format == "polars":
            import polars

            return polars.from_arrow(table)
        return {
            name: self._column(name, column) for name, column in zip(self._fields, table.columns, strict=True)
        }

    def _column(self, name: str, column: pa.ChunkedArray) -> Any:
        if name not in self._to_thaw:
            return _python_values(column.chunk(0)) if column.num_chunks == 1 else column.to_pylist()
        format = self._options.format_of(name, self._format)
        return thaw(
            self._options.typed(decode_column(column, self._fields[name].type, format), format), format
        )
