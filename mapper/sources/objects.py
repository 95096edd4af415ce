"""Sources from objects in memory. Python values convert by the same rules as a function's results."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import InputError
from ..fs.errors import writing_to
from ..progress.meter import Meter
from ..values.batches import conform_in_pieces
from ..values.buffers import from_numbers
from ..values.columns import OutputColumn, as_column, columns_of, series_to_column
from ..values.metadata import numbered_index
from ..values.tables import Rows, SchemaRules, TableBuilder, UnstorableRow
from .drafts import finished
from .formats import generator
from .huggingface import is_iterable_dataset, undecoded_rows, with_arrays
from .memory import Kept, MemorySource, keep, spill
from .options import LoadSettings
from .source import Source
from .views.columns import declare

MAX_HELD_BYTES = 64 << 20


def open_object(data: Any, declared: pa.Schema, settings: LoadSettings) -> Source:
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        return MemorySource(_from_frame(data, declared))
    if hasattr(data, "__arrow_c_stream__"):
        return declare(with_arrays(_from_stream(data, settings)), declared)
    if is_iterable_dataset(data):
        rows, features = undecoded_rows(data)
        return declare(_from_generator(rows, features or declared, settings), declared)
    if generator.is_generator(data):
        return _from_generator(data, declared, settings)
    return MemorySource(_from_python(data, declared))


def _from_generator(data: Any, declared: pa.Schema, settings: LoadSettings) -> Source:
    with writing_to(settings.cache_dir):
        settings.cache_dir.mkdir(parents=True, exist_ok=True)
    reader, meter = generator.reader_of(data, declared), Meter("reading rows", settings.progress)
    with finished(reader, settings.cache_dir, meter, lambda: 1.0) as (schema, batches):
        return Kept(*keep(schema, batches, settings.cache_dir))


def _from_stream(data: Any, settings: LoadSettings) -> Source:
    """A table is used where it is. A query may be larger than memory, and a long one goes to the cache."""
    is_in_memory = isinstance(data, pa.Table | pa.RecordBatch) or type(data).__name__ == "DataFrame"
    try:
        reader = data.to_reader() if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data)
        check_unique(reader.schema.names, "the table")
        held, size = [], 0
        for batch in reader:
            held.append(batch)
            if not is_in_memory and (size := size + batch.get_total_buffer_size()) > MAX_HELD_BYTES:
                return spill(reader.schema, itertools.chain(held, reader), settings.cache_dir)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read the {type(data).__name__} as a table: {error}") from error
    table = pa.Table.from_batches(held, reader.schema)
    if index := numbered_index(table.schema, table.num_rows):
        table = table.append_column(index[0], from_numbers(np.array(index[1], np.int64)))
    return MemorySource(table)


def _from_python(data: Any, declared: pa.Schema) -> pa.Table:
    if isinstance(data, Mapping):
        return _from_columns({name: as_column(str(name), values) for name, values in data.items()}, declared)
    if isinstance(data, list | tuple):
        return _from_rows(data, declared)
    raise InputError(
        f"cannot load a {type(data).__module__}.{type(data).__name__}. Give a path, an Arrow table, "
        "a DataFrame, a list of dicts, a dict of columns or a generator of dicts."
    )


def _from_frame(frame: Any, declared: pa.Schema) -> pa.Table:
    from ..values.frames import series_of

    try:
        series = series_of(frame)
    except ValueError as error:
        raise InputError(f"{error}. Rename one.") from None
    # Numbers are what pandas calls columns that were given no names.
    names = [str(name) if isinstance(name, int) else name for name in series]
    check_unique(names, "the DataFrame")
    return _from_columns(dict(zip(names, map(series_to_column, series.values()), strict=True)), declared)


def _from_rows(rows: Sequence[Any], declared: pa.Schema) -> pa.Table:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(
                f"item {index} of the list is a {type(row).__name__}. Give a list of dicts, a list of paths, "
                'or name the column: {"x": values}.'
            )
    columns, _ = columns_of(rows)
    return _build(columns, len(rows), declared)


def _from_columns(columns: dict[str, OutputColumn], declared: pa.Schema) -> pa.Table:
    lengths = {len(column): name for name, column in columns.items()}
    if len(lengths) > 1:
        described = " and ".join(f"{name!r} has {length}" for length, name in list(lengths.items())[:2])
        raise InputError(f"the columns differ in length: {described}. Each needs one value a row.")
    return _build(columns, next(iter(lengths), 0), declared)


def _build(columns: Mapping[str, OutputColumn], count: int, declared: pa.Schema) -> pa.Table:
    present = pa.schema([one for one in declared if one.name in columns], declared.metadata)
    builder = TableBuilder(SchemaRules(declared=present))
    try:
        batches = builder.add(Rows(columns, count, locate=int))
    except UnstorableRow as error:
        raise error.for_user() from None
    schema = builder.rules.schema(builder.facts)
    return pa.Table.from_batches(
        [one for batch in batches for one in conform_in_pieces(batch, schema)], schema
    )


def check_unique(names: Sequence[str], what: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(
                f"{what} has two columns named {name!r}, and a row can hold only one. Rename one."
            )
        seen.add(name)
