"""Put the bytes of media that are only paths or references into their rows, for rows that must stand alone."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import InputError
from ..fs.references import TooLargeFile
from .buffers import list_parts, make_batch
from .conform import conform, rebuild
from .kinds import FILE, LIST, has_media, is_media, item_field, kind_of, with_fields
from .media import StoredMedia, bytes_of, media_in, rewritten
from .metadata import tagged_fields
from .place import Place

PIECE_BYTES = 8 << 20
GUESSED_BYTES = PIECE_BYTES // 16
"""Of a file that is known only by its path."""

Warn = Callable[[str], None]


def media_types(schema: pa.Schema) -> dict[str, pa.DataType]:
    return {name: field.type for name, field in tagged_fields(schema).items() if has_media(field.type)}


def _outside(array: pa.Array, type_: pa.DataType, at_path: int) -> NDArray[np.int64]:
    """For each row, the bytes that it lacks, and 1 more for each file."""
    sizes = np.zeros(len(array), np.int64)
    if is_media(type_):
        if bytes_of(array).null_count > array.null_count:
            for index, one in enumerate(media_in(array)):
                if one and one.data is None and one.path:
                    sizes[index] = 1 + reference.size if (reference := one.reference) else at_path
    elif has_media(type_) and kind_of(type_) == LIST:
        lengths, items = list_parts(array)
        totals = np.concatenate([[0], np.cumsum(_outside(items, item_field(type_).type, at_path))])
        sizes += np.diff(totals[np.cumsum(lengths)], prepend=0)
    elif has_media(type_) and pa.types.is_struct(type_):
        for field, child in zip(type_, array.flatten(), strict=True):
            sizes += _outside(child, field.type, at_path)
    return sizes


def outside_bytes(batch: pa.RecordBatch) -> NDArray[np.int64]:
    return _outside_rows(batch, media_types(batch.schema), 0)


def _outside_rows(batch: pa.RecordBatch, types: dict[str, pa.DataType], at_path: int) -> NDArray[np.int64]:
    each = (_outside(batch[name], type_, at_path) for name, type_ in types.items())
    return sum(each, np.zeros(batch.num_rows, np.int64))


def in_pieces(batch: pa.RecordBatch, sizes: NDArray[np.int64]) -> Iterator[pa.RecordBatch]:
    """Each with few enough `outside_bytes` to be read at once."""
    ends, start = np.cumsum(sizes), 0
    while start < batch.num_rows:
        stop = max(int(ends.searchsorted(ends[start] - sizes[start] + PIECE_BYTES, "right")), start + 1)
        yield batch[start:stop]
        start = stop


def embedded(batch: pa.RecordBatch, warn: Warn | None) -> Iterator[pa.RecordBatch]:
    """`warn` hears of plain paths that cannot be read. Without it they stay paths, and only references are read."""
    types = media_types(batch.schema)
    if not (sizes := _outside_rows(batch, types, GUESSED_BYTES if warn else 0)).any():
        yield batch
        return

    def column(rows: pa.RecordBatch, name: str) -> pa.Array:
        def leaf(array: pa.Array, source: pa.DataType, _: pa.DataType) -> pa.Array | None:
            if not is_media(source):
                return None if has_media(source) else array
            return rewritten(array, lambda one: _with_contents(one, name, warn))

        return rebuild(rows[name], types[name], rows[name].type, leaf, Place(name))

    for rows in in_pieces(batch, sizes):
        columns = [column(rows, name) if name in types else rows[name] for name in rows.schema.names]
        yield make_batch(rows.schema, rows.num_rows, columns)


def _with_contents(one: StoredMedia, column: str, warn: Warn | None) -> tuple[bytes | None, str | None]:
    if one.reference:
        try:
            return one.contents(), one.name
        except TooLargeFile as error:
            raise InputError(f"{error}. Filter out its row, or remove the column {column!r}.") from None
    if warn and one.path:
        try:
            return one.contents(), one.path
        except (OSError, ValueError):
            warn(f"some files of column {column!r} cannot be read, so their rows hold only their paths.")
    return one.data, one.path


def exported_schema(schema: pa.Schema) -> pa.Schema:
    """To other programs, bytes that are read on first touch are plain bytes."""

    def plain(field: pa.Field) -> pa.Field:
        return (
            field.with_type(pa.large_binary()) if kind_of(field.type) == FILE else with_fields(field, plain)
        )

    is_same = not any(has_media(field.type) for field in schema)
    return schema if is_same else pa.schema(map(plain, schema), schema.metadata)


def exported(
    batches: Iterator[pa.RecordBatch], schema: pa.Schema, warn: Warn | None = None
) -> Iterator[pa.RecordBatch]:
    """Batches of `schema` as those of `exported_schema`, with no reference left."""
    if not media_types(schema):
        yield from batches
        return
    target = exported_schema(schema)
    for batch in batches:
        for rows in embedded(make_batch(schema, batch.num_rows, list(map(batch.column, schema.names))), warn):
            columns = [conform(rows[one.name], one.type, Place(one.name)) for one in target]
            yield make_batch(target, rows.num_rows, columns)


def exported_table(table: pa.Table) -> pa.Table:
    if not any(has_media(field.type) for field in table.schema):
        return table
    return pa.Table.from_batches(
        exported(iter(table.to_batches()), table.schema), exported_schema(table.schema)
    )
