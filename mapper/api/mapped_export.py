"""Give rows to a Hugging Face table: as links to their shards where it can read those, or else as a copy.

Either way they lie in a folder of their own, into which that library writes the caches of its later steps.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from .. import datasets_private
from ..compute.keys import only
from ..fs.marks import change_time_of
from ..fs.paths import fs_of
from ..results.converted import STAND_IN_NAME, converted_path, make_once
from ..results.needs import note_use
from ..sources.mapped import MappedRows, open_shards, open_stream
from ..sources.restore import input_files, without_locations
from ..sources.source import Indices, Source
from ..sources.streams import write_stream
from ..sources.tracing import Linked, Trace, trace
from ..sources.views.columns import Projection, cast
from ..sources.views.joined import Joined
from ..sources.views.rows import Selection
from ..values.batches import conform_in_pieces
from ..values.buffers import from_numbers
from ..values.embedding import exported, outside_bytes
from ..values.kinds import FILE, LIST, STRUCT, contains, has_media, inner_fields, kind_of, storage_type
from ..values.metadata import features_of, tagged_fields
from .exports import room_if_too_little

MAX_RUNS = 20_000
"""Of neighbouring rows, in a column that is mapped. Each takes about a kilobyte of memory."""
_NO_ROWS = pa.schema({"the rows are in the files beside this one: use save_to_disk": pa.map_("int8", "int8")})
"""Of a type that `datasets` refuses, so that `from_file` does not give an empty dataset."""


class Export(NamedTuple):
    table: Any
    indices: Any
    """None if the rows are all of the table's, in order."""
    path: Path
    """Of a file in its folder, whose name differs whenever the rows may."""


class _Group(NamedTuple):
    trace: Trace
    places: range | Indices


def export_rows(source: Source, schema: pa.Schema, cache_dir: Path, beside: Sequence[Source] = ()) -> Export:
    """`schema` is that of the features. Those of its columns that `beside` has are mapped where they lie."""
    source.check()
    description = source.describe()
    groups, indices = _in_place(source, schema, may_pick=not beside)
    linked = {name for group in groups for name in group.trace.columns}
    copied = pa.schema(
        [field for field in schema if field.name in source.schema.names and field.name not in linked],
        schema.metadata,
    )
    times = list(map(change_time_of, input_files(description)))
    key = ["huggingface", without_locations(description), times, features_of(schema)]
    shards = [shard.path for group in groups for shard in _shards(group)]
    key += [*sorted(linked), *(shard.name for shard in shards)]
    path = converted_path(cache_dir, key)
    stand_in = path.with_name(STAND_IN_NAME)

    def link_shards(file: BinaryIO) -> None:
        for shard in shards:
            _link(shard, path.with_name(shard.name))
        write_stream(file, _NO_ROWS, ())

    note_use(str(path))
    is_plain = not (groups or beside)
    if len(copied) or is_plain:
        make_once(path, lambda file: write_stream(file, copied, _converted(source, copied)))
    if is_plain:
        return Export(datasets_private.mapped_table(str(path)), None, path)
    make_once(stand_in, link_shards)
    parts = [*(_opened(group, path.parent, schema) for group in groups), *beside]
    parts += [open_stream(str(path))] if len(copied) else []
    rows = MappedRows(parts, schema, source if indices is None and len(linked) == len(schema) else None)
    table = datasets_private.mapped_table(str(stand_in), [rows.replay()])
    return Export(table, None if indices is None else indices_table(indices), path)


def indices_table(indices: Indices) -> Any:
    return datasets_private.table_in_memory(pa.table({"indices": from_numbers(indices.astype(np.uint64))}))


def _link(shard: Path, link: Path) -> None:
    link.unlink(missing_ok=True)
    if fs_of(shard).can_link(shard, link.parent):
        fs_of(shard).copy(shard, link, durable=True)
    else:
        link.symlink_to(shard)


def _in_place(source: Source, schema: pa.Schema, may_pick: bool) -> tuple[list[_Group], Indices | None]:
    """A dataset has one list of indices. Where the columns would need several, each is cut into its runs."""
    names = [name for name in source.schema.names if source.rows and _can_be_read(source, schema.field(name))]
    traces = [
        one for one in trace(source, names, Path.exists) if all(isinstance(p, Linked) for p in one.pieces)
    ]
    if room_if_too_little(sum(len(one.pieces) for one in traces)) is not None:
        return [], None
    groups = [_Group(one, _places(one)) for one in traces]
    if may_pick and sum(len(one.columns) for one in traces) == len(schema) > 0:
        first, *others = groups
        if not isinstance(first.places, range) and all(
            one.trace.rows_in_pieces == first.trace.rows_in_pieces
            and np.array_equal(one.places, first.places)
            for one in others
        ):
            return [_Group(one, range(one.rows_in_pieces)) for one in traces], first.places
    return [
        group
        for group in groups
        if isinstance(group.places, range) or np.count_nonzero(np.diff(group.places) != 1) < MAX_RUNS
    ], None


def _places(one: Trace) -> range | Indices:
    if one.places is None:
        return range(one.rows_in_pieces)
    places = one.places()
    return range(places[0], places[-1] + 1) if (np.diff(places) == 1).all() else places


def _can_be_read(source: Source, wanted: pa.Field) -> bool:
    stored = tagged_fields(source.schema)[wanted.name].type
    if not _shares_values(stored, wanted.type) or contains(stored, lambda one: kind_of(one) == FILE):
        return False
    column = only(source, [wanted.name])
    return not has_media(stored) or not any(
        outside_bytes(one).any() for one in column.batches(0, column.rows)
    )


def _shares_values(stored: pa.DataType, wanted: pa.DataType) -> bool:
    """Whether to convert takes no more than an offset for each row."""
    stored, wanted = storage_type(stored), storage_type(wanted)
    if pa.types.is_large_list(stored) and pa.types.is_list(wanted):
        return bool(stored.value_type == wanted.value_type)
    if kind_of(wanted) not in (LIST, STRUCT) or stored.id != wanted.id or stored == wanted:
        return bool(stored == wanted)
    old, new = [stored.field(index) for index in range(stored.num_fields)], inner_fields(wanted)
    return len(old) == len(new) and all(
        _shares_values(one.type, other.type) for one, other in zip(old, new, strict=True)
    )


def _shards(group: _Group) -> Sequence[Linked]:
    return [piece for piece in group.trace.pieces if isinstance(piece, Linked)]


def _opened(group: _Group, folder: Path, schema: pa.Schema) -> Source:
    names = {stored: name for name, stored in group.trace.columns.items()}
    own = pa.schema(map(schema.field, names.values()))
    files = open_shards(str(folder / shard.path.name) for shard in _shards(group))
    return Selection(Joined(own, [cast(Projection(file, names), own) for file in files]), group.places)


def _converted(source: Source, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    columns = only(source, schema.names)
    for batch in exported(columns.batches(0, columns.rows), columns.schema):
        yield from conform_in_pieces(batch, schema)
