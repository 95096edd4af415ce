"""Documents' tokens end to end, as `pack` reads them from a dataset and cuts them into rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import InputError, SchemaError
from ..sources.source import PIECE_BYTES, Indices, Source
from ..values.batches import recut
from ..values.buffers import Lengths, from_numbers, list_parts, make_list, numbers_of, storage_of, validity
from ..values.kinds import ARRAY, LIST, NULL, is_large, is_plain_number, item_field, kind_of, storage_type
from ..values.tensors import rank_of

SEQ_LENGTHS = pa.field("seq_lengths", pa.list_(pa.int32()))
MAX_BATCH_ROWS = 1 << 18

Values = Sequence[Any]
"""One for each column."""


def packed_schema(documents: pa.Schema) -> pa.Schema:
    return pa.schema([*(pa.field(one.name, _packed_type(one)) for one in documents), SEQ_LENGTHS])


def _packed_type(field: pa.Field) -> pa.DataType:
    """A list keeps its items' field, whose tag tells an array."""
    kind, stored = kind_of(field.type), storage_type(field.type)
    is_flat = kind == LIST or (
        kind == ARRAY and rank_of(field.type) == 1 and kind_of(stored) in (LIST, ARRAY)
    )
    if kind == NULL or (is_flat and kind_of(item_field(stored).type) == NULL):
        return pa.list_(pa.int64())  # No row has a token to tell the type by.
    if not (is_flat and is_plain_number(item_field(stored).type)):
        raise SchemaError(
            f"pack needs a list of numbers in each row, and column {field.name!r} is of type {field.type}. "
            "Tokenise it first, and pack the ids."
        )
    return (pa.large_list if is_large(stored) else pa.list_)(item_field(stored))


@dataclass(frozen=True)
class Tokens:
    columns: Sequence[NDArray[Any]]
    lengths: Lengths
    """Of the documents, or pieces of one, that they form."""

    def __len__(self) -> int:
        return len(self.columns[0])

    @classmethod
    def of_rows(cls, batch: pa.RecordBatch) -> Tokens:
        """The inverse of `as_rows`, without padding."""
        *columns, lengths = (numbers_of(list_parts(column)[1]) for column in batch.columns)
        return cls(columns, lengths.astype(np.int64))

    @classmethod
    def joined(cls, parts: Sequence[Tokens]) -> Tokens:
        columns = [np.concatenate(own) for own in zip(*(part.columns for part in parts), strict=True)]
        return cls(columns, np.concatenate([part.lengths for part in parts]))

    @classmethod
    def picked(cls, parts: Sequence[Tokens], documents: Indices) -> Tokens:
        """These documents, counted through the parts."""
        edges = [[0, *part.lengths.cumsum().tolist()] for part in parts]

        def column(own: Sequence[NDArray[Any]]) -> NDArray[Any]:
            views: list[memoryview] = []
            for values, ends in zip(own, edges, strict=True):
                views += map(values.data.__getitem__, map(slice, ends, ends[1:]))
            return np.frombuffer(b"".join(map(views.__getitem__, documents.tolist())), own[0].dtype)

        lengths = np.concatenate([part.lengths for part in parts])[documents]
        return cls(list(map(column, zip(*(part.columns for part in parts), strict=True))), lengths)

    def between(self, start: int, stop: int) -> Tokens:
        """Without documents that have no token there."""
        lengths = np.diff(self.lengths.cumsum().clip(start, stop), prepend=start)
        return Tokens([column[start:stop] for column in self.columns], lengths[lengths > 0])

    def last(self, count: int) -> Tokens:
        return self.between(max(len(self) - count, 0), len(self))

    def last_documents(self, count: int) -> Tokens:
        lengths = self.lengths[max(len(self.lengths) - count, 0) :]
        return Tokens([column[len(column) - int(lengths.sum()) :] for column in self.columns], lengths)

    def separated(self, separator: Values | None) -> Tokens:
        if separator is None:
            return Tokens(self.columns, self.lengths[self.lengths > 0])
        ends = np.cumsum(self.lengths)
        columns = [np.insert(column, ends, one) for column, one in zip(self.columns, separator, strict=True)]
        return Tokens(columns, self.lengths + 1)

    def as_rows(
        self, row_ends: Indices, schema: pa.Schema, padding: Values | None = None, length: int = 0
    ) -> pa.RecordBatch:
        """With `padding`, rows are filled up to `length`, which their `seq_lengths` do not count."""
        piece_ends = np.sort(np.concatenate([self.lengths.cumsum(), row_ends]))
        piece_ends = piece_ends[np.diff(piece_ends, prepend=0) > 0]
        pieces = from_numbers(np.diff(piece_ends, prepend=0).astype(np.int32))
        counts = np.diff(piece_ends.searchsorted(row_ends, side="right"), prepend=0)
        columns, sizes = self.columns, np.diff(row_ends, prepend=0)
        if padding is not None:
            places, sizes = row_ends.repeat(length - sizes), np.full(len(sizes), length)
            columns = [np.insert(column, places, one) for column, one in zip(columns, padding, strict=True)]
        lists = [
            make_list(type_, sizes, from_numbers(one))
            for type_, one in zip(schema.types, columns, strict=False)
        ]
        return pa.RecordBatch.from_arrays(
            [*lists, make_list(SEQ_LENGTHS.type, counts, pieces)], schema=schema
        )


def documents_in(source: Source, first_row: int) -> Iterator[tuple[Tokens, Indices]]:
    """Some at a time, with their rows' numbers. A null is no document."""
    schema = packed_schema(source.schema)
    for batch in recut(source.batches(0, source.rows), MAX_BATCH_ROWS, 2 * PIECE_BYTES):
        rows = np.arange(first_row, first_row := first_row + batch.num_rows)
        lists = [
            storage_of(column)
            if column.type.num_fields or storage_of(column) is not column
            else column.cast(type_)
            for column, type_ in zip(batch.columns, schema.types, strict=False)
        ]
        columns, lengths = [], list_parts(lists[0])[0]
        for field, one in zip(schema, lists, strict=False):
            own_lengths, items = list_parts(one)
            for at in np.flatnonzero(own_lengths != lengths)[:1]:
                raise InputError(
                    f"row {rows[at]} has {lengths[at]:,} values in {schema.names[0]!r} and {own_lengths[at]:,} in "
                    f"{field.name!r}. Columns that are packed together need the same length in each row."
                )
            if (valid := validity(items)) is not None:
                row = rows[np.cumsum(lengths).searchsorted(np.argmin(valid), side="right")]
                raise InputError(
                    f"row {row} has a null among the tokens of {field.name!r}. Remove or replace it."
                )
            columns.append(numbers_of(items if len(items) else pa.nulls(0, field.type.value_type)))
        is_document = slice(None) if (valid := validity(lists[0])) is None else valid
        yield Tokens(columns, lengths[is_document]), rows[is_document]
