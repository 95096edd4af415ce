"""Datasets of the Hugging Face `datasets` library: objects, and `save_to_disk` folders."""

import json
import sys
from collections.abc import Callable
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from .. import datasets_private
from ..errors import InputError, MapperError
from ..fs.interface import AnyPath
from ..values.formats import Format, FormatOptions
from ..values.kinds import contains, is_json_text, storage_schema, without_view_dictionaries
from ..values.metadata import with_array_fields, with_features
from ..warning import warn
from .mapped import MappedRows, open_stream
from .memory import MemorySource
from .source import Source
from .views.beside import set_beside
from .views.columns import Projection, cast
from .views.joined import Joined, join
from .views.rows import Selection

OpenFiles = Callable[[list[str]], Source]


def is_dataset(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))


def is_iterable_dataset(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def undecoded_rows(iterable: Any) -> tuple[Any, pa.Schema | None]:
    """So that media keep their files' bytes. Also the schema, if the dataset knows its features."""
    if not (plain := iterable.with_format(None)).features:
        return plain, None
    return plain.decode(False), with_array_fields(plain.features.arrow_schema)


def is_saved_dataset(folder: AnyPath) -> bool:
    return (folder / "state.json").exists() and (folder / "dataset_info.json").exists()


def _read_json(path: AnyPath, pick: Callable[[Any], Any]) -> Any:
    try:
        return pick(json.loads(path.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {path}: {error!r}. Save the dataset again.") from None


def saved_split_names(folder: AnyPath) -> list[str]:
    path = folder / "dataset_dict.json"
    return _read_json(path, lambda data: list(map(str, data["splits"]))) if path.exists() else []


Opened = tuple[Source, str, FormatOptions]


def open_saved(folder: AnyPath, open_files: OpenFiles) -> Opened:
    """Only the files that `state.json` lists: other Arrow files there are caches of later work."""
    names = saved_file_names(folder)
    source = open_files([str(folder / name) for name in names]) if names else MemorySource(pa.table({}))
    keys = ("_format_type", "_format_columns", "_output_all_columns", "_format_kwargs")
    return _formatted(source, *_read_json(folder / "state.json", lambda state: list(map(state.get, keys))))


def saved_file_names(folder: AnyPath) -> list[str]:
    return list(
        _read_json(folder / "state.json", lambda state: [one["filename"] for one in state["_data_files"]])
    )


def open_dataset(dataset: Any, open_files: OpenFiles) -> Opened:
    """The rows that the dataset shows, which after `select` or `rename_column` are not those of its files."""
    format = dataset.format
    if format["type"] == "custom":
        raise InputError("the dataset has a transform, which would be lost. Pass dataset.with_format(None).")
    features = dataset.features.to_dict()
    schema = with_array_fields(with_features(dataset.data.schema.remove_metadata(), features))
    source = _shown_by(dataset, cast(_open_table(dataset.data, open_files), schema))
    return _formatted(
        source, *(format[key] for key in ("type", "columns", "output_all_columns", "format_kwargs"))
    )


def stored_rows(dataset: Any) -> Source:
    """As `open_dataset`, but in the types that hold the values, with no feature read as ours."""
    return _shown_by(dataset, _stored_table(dataset.data))


def _shown_by(dataset: Any, table: Source) -> Source:
    indices = datasets_private.indices_of(dataset)
    return table if indices is None else Selection(table, indices.to_numpy().astype(np.int64))


def _formatted(
    source: Source,
    format: str | None,
    columns: list[str] | None,
    shows_all: bool,
    keywords: dict[str, Any] | None,
) -> Opened:
    keywords = dict(keywords or {})
    if format not in (None, *get_args(Format)):
        warn(f"the dataset's format {format!r} is not one of ours, so its values are given as Python's.")
        format, keywords = None, {}
    dtype = keywords.pop("dtype", None) if format in ("numpy", "torch") else None
    try:
        dtype = dtype and np.dtype(dtype if format == "numpy" else str(dtype).removeprefix("torch.")).name
    except TypeError:
        keywords["dtype"], dtype = dtype, None
    if keywords:
        warn(
            f"the dataset's format has the options {keywords}, which are not applied. Apply them in the function."
        )
    others = tuple(name for name in source.schema.names if columns is not None and name not in columns)
    return (
        source,
        format or "python",
        FormatOptions(dtype, () if shows_all else others, others if shows_all else ()),
    )


def _open_table(table: Any, open_files: OpenFiles) -> Source:
    blocks = datasets_private.blocks_of(table)
    if blocks and all(len(side_by_side) == 1 for side_by_side in blocks):
        return join([_open_table(block, open_files) for [block] in blocks])
    source = _replayed(table, lambda path: open_files([path]), sees_casts=True)
    return source or with_arrays(MemorySource(datasets_private.arrow_of(table)))


def _stored_table(table: Any) -> Source:
    schema = storage_schema(table.schema)
    if blocks := datasets_private.blocks_of(table):
        beside = ([_stored_table(block) for block in row if block.num_columns] for row in blocks)
        return Joined(schema, [cast(set_beside(parts), schema) for parts in beside if parts])
    source = _replayed(table, open_stream, sees_casts=False)
    return cast(source or MemorySource(datasets_private.arrow_of(table)), schema)


def _replayed(table: Any, open_file: Callable[[str], Source], sees_casts: bool) -> Source | None:
    """The table as a view of its file, or None if it has been through a step that we have no view for.

    Without `sees_casts`, one that changes only the features is passed over.
    """
    path, replays = datasets_private.file_of(table)
    if path is None:
        return None
    mapped = MappedRows.of(replays)
    try:
        source = mapped.source() if mapped else open_file(path)
    except MapperError:
        return None  # Deleted since `datasets` mapped it.
    for step, arguments, options in replays[bool(mapped) :]:
        if step == "slice":
            empty = pa.nulls(source.rows).slice(*arguments, **options)
            source = Selection(source, range(empty.offset, empty.offset + len(empty)))
        elif step in ("drop", "select", "remove_column", "rename_columns"):
            # Replayed on a row of the old names, the step shows which column goes where.
            names = source.schema.names
            moved = getattr(pa.table({name: [name] for name in names}), step)(*arguments, **options)
            source = Projection(source, {old: new for new, [old] in moved.to_pydict().items()})
        elif step == "cast" and not sees_casts:
            if not arguments or not _keeps_values(source.schema, arguments[0]):
                return None
        elif step != "replace_schema_metadata":
            return None
    return source if (source.rows, source.schema.names) == (table.num_rows, table.column_names) else None


def _keeps_values(old: pa.Schema, new: pa.Schema) -> bool:
    """A cast to `Json` may quote text."""
    return storage_schema(old) == storage_schema(new) and not any(
        contains(one, is_json_text) for one in new.types
    )


def with_arrays(source: Source) -> Source:
    """With types that this package can work on."""
    schema = with_array_fields(source.schema)
    return cast(source, pa.schema(map(without_view_dictionaries, schema), schema.metadata))
