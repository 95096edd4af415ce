"""The order of rows by some of their columns, merged from sorted runs on disk where those are large."""

import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import SchemaError
from ..sources.source import Indices, Source
from ..values import casts
from ..values.batches import cut, in_groups, size_of
from ..values.buffers import from_numbers, numbers_of, storage_of
from ..values.kinds import (
    BYTES,
    CONTAINERS,
    DECIMAL,
    FLOAT,
    STRING,
    extension_name,
    kind_of,
    plain_type,
    storage_type,
)
from .gathering import USUAL_PARTS, Gathering

ROW = "row"
RUN_BYTES = 64 << 20
"""More keys than this are sorted twice: in runs, and as those are merged."""


def check_can_be_ordered(field: pa.Field) -> None:
    if kind_of(field.type) in CONTAINERS and extension_name(field.type) != "arrow.uuid":
        raise SchemaError(
            f"column {field.name!r} is of type {field.type}, whose values have no order. Map it to a number or a "
            "text, such as its length, and sort by that."
        )


def sorted_rows(keys: Source, descending: Sequence[bool], gathering: Gathering) -> Iterator[Indices]:
    """The rows' numbers. Arrow's sort is stable, and puts NaN and then nulls last in either direction."""
    by = [(str(place), "descending" if flag else "ascending") for place, flag in enumerate(descending)]
    part_bytes = gathering.part_bytes(keys.size + 8 * keys.rows, RUN_BYTES)
    runs: Iterator[pa.RecordBatch] = (
        _sorted(table, by) for table in in_groups(_sortable(keys, gathering), sys.maxsize, part_bytes)
    )
    if (first := next(runs)).num_rows == keys.rows:
        yield numbers_of(first[ROW])
        return
    schema, runs = first.schema, itertools.chain([first], runs)
    del first
    with gathering.scratch() as file:
        edges, heads = [0], []
        for run in runs:
            blocks = list(cut(run, sys.maxsize, part_bytes // USUAL_PARTS))
            edges += [file.write(block.serialize()) and file.tell() for block in blocks]
            heads.append(run.take(from_numbers(np.cumsum([0, *map(len, blocks[:-1])]))))
            del run, blocks

        def read(number: int) -> pa.RecordBatch:
            file.seek(edges[number])
            return pa.ipc.read_record_batch(file.read(edges[number + 1] - edges[number]), schema)

        by.append((ROW, "ascending"))
        order = numbers_of(pc.sort_indices(pa.concat_batches(heads), by)).tolist()
        yield from _merged(map(read, order), by, part_bytes // 2, gathering)


def _merged(
    blocks: Iterator[pa.RecordBatch], by: list[tuple[str, str]], step_bytes: int, gathering: Gathering
) -> Iterator[Indices]:
    """The blocks come in the order of their first rows, so no later one has a row before that of the last."""
    held, size = [], 0
    for block in blocks:
        held.append(block)
        if (size := size + size_of(block)) >= step_bytes:
            merged = _sorted(pa.Table.from_batches(held), by)
            rows = numbers_of(merged[ROW])
            done = int(np.argmax(rows == numbers_of(block[ROW])[0]))
            yield rows[:done]
            held, size = [merged[done:]], 0
            gathering.report(0)
    yield numbers_of(_sorted(pa.Table.from_batches(held), by)[ROW])


def _sorted(table: pa.Table, by: Sequence[tuple[str, str]]) -> pa.RecordBatch:
    batch = pa.concat_batches(table.to_batches())
    return batch.take(pc.sort_indices(batch, by))


def _sortable(keys: Source, gathering: Gathering) -> Iterator[pa.RecordBatch]:
    """With columns named by their places, and the rows' numbers."""
    names, done = [*map(str, range(len(keys.schema))), ROW], 0
    categories: dict[str, pa.Array] = {}
    for batch in keys.batches(0, keys.rows):
        columns = [_plain(_ranked(name, batch[name], categories)) for name in keys.schema.names]
        rows = from_numbers(np.arange(done, done := done + batch.num_rows))
        yield pa.RecordBatch.from_arrays([*columns, rows], names)
        gathering.report(batch.num_rows)


def _ranked(name: str, values: pa.Array, categories: dict[str, pa.Array]) -> pa.Array:
    """Categories that have an order of their own go by that."""
    if not (pa.types.is_dictionary(values.type) and values.type.ordered):
        return values
    if values.null_count < len(values) and not categories.setdefault(name, values.dictionary).equals(
        values.dictionary
    ):
        raise SchemaError(
            f"the ordered categories of column {name!r} are not the same in all its rows. To sort it by its values, "
            f"call cast_column({name!r}, ...) with their type first."
        )
    return values.indices


def _plain(values: pa.Array) -> pa.Array:
    """In a type that Arrow can sort, and that holds any number of rows."""
    type_ = plain_type(storage_type(values.type))
    if (kind := kind_of(type_)) == DECIMAL and type_.bit_width < 128:
        type_ = pa.decimal128(type_.precision, type_.scale)
    wide = {STRING: pa.large_string(), BYTES: pa.large_binary(), FLOAT: pa.float64()}
    return casts.cast(storage_of(values), wide.get(kind, type_))
