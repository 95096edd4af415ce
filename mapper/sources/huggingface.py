"""Datasets of the Hugging Face `datasets` library: objects, and `save_to_disk` folders."""

import json
import sys
from collections.abc import Callable
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from ..errors import InputError
from ..fs.interface import AnyPath
from ..values.formats import Format
from ..values.metadata import features_of, with_features
from ..values.tensors import array_type
from .memory import MemorySource
from .source import Source
from .views.columns import Projection, cast
from .views.joined import join
from .views.rows import Selection

ARRAY_FEATURES = ("Array2D", "Array3D", "Array4D", "Array5D")
OpenFiles = Callable[[list[str]], Source]


def is_dataset(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))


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


def open_saved(folder: AnyPath, open_files: OpenFiles) -> tuple[Source, str]:
    """Only the files that `state.json` lists: other Arrow files there are caches of later work."""
    names, format = _read_json(
        folder / "state.json",
        lambda state: ([one["filename"] for one in state["_data_files"]], state.get("_format_type")),
    )
    source = open_files([str(folder / name) for name in names]) if names else MemorySource(pa.table({}))
    return source, format if format in get_args(Format) else "python"


def open_dataset(dataset: Any, open_files: OpenFiles) -> tuple[Source, str]:
    """The rows that the dataset shows, which after `select` or `rename_column` are not those of its files."""
    format = dataset.format["type"]
    if format == "custom":
        raise InputError("the dataset has a transform, which would be lost. Pass dataset.with_format(None).")
    features = dataset.features.to_dict()
    schema = _with_array_fields(with_features(dataset.data.schema.remove_metadata(), features))
    source = cast(_open_table(dataset.data, open_files), schema)
    if dataset._indices is not None:
        source = Selection(source, dataset._indices.column(0).to_numpy().astype(np.int64))
    return source, format if format in get_args(Format) else "python"


def _open_table(table: Any, open_files: OpenFiles) -> Source:
    blocks = getattr(table, "blocks", None)
    if blocks and all(len(side_by_side) == 1 for side_by_side in blocks):
        return join([_open_table(block, open_files) for [block] in blocks])
    source = _replayed(table, open_files) if getattr(table, "path", None) else None
    if source is not None and (source.rows, source.schema.names) == (table.num_rows, table.column_names):
        return source
    return with_arrays(MemorySource(table.table))


def _replayed(table: Any, open_files: OpenFiles) -> Source | None:
    """The table as a view of its file, or None if it has been through a step that we have no view for."""
    try:
        source = open_files([table.path])
    except InputError:
        return None  # Deleted since `datasets` mapped it.
    for step, arguments, options in table.replays:
        if step == "slice":
            empty = pa.nulls(source.rows).slice(*arguments, **options)
            source = Selection(source, range(empty.offset, empty.offset + len(empty)))
        elif step in ("drop", "select", "remove_column", "rename_columns"):
            # Replayed on a row of the old names, the step shows which column goes where.
            names = source.schema.names
            moved = getattr(pa.table({name: [name] for name in names}), step)(*arguments, **options)
            source = Projection(source, {old: new for new, [old] in moved.to_pydict().items()})
        elif step != "replace_schema_metadata":
            return None
    return source


def with_arrays(source: Source) -> Source:
    """`Array2D` and its kin as Arrow's own tensors, which mean the same whether `datasets` is imported or not."""
    return cast(source, _with_array_fields(source.schema))


def _with_array_fields(schema: pa.Schema) -> pa.Schema:
    for name, feature in features_of(schema).items():
        is_array = isinstance(feature, dict) and feature.get("_type") in ARRAY_FEATURES
        if (
            is_array
            and name in schema.names
            and feature["dtype"].startswith(("int", "uint", "float", "bool"))
        ):
            shape, dtype = feature["shape"], np.dtype(feature["dtype"])
            type_ = (
                array_type(dtype.name, len(shape))
                if None in shape
                else pa.fixed_shape_tensor(pa.from_numpy_dtype(dtype), shape)
            )
            schema = schema.set(schema.get_field_index(name), pa.field(name, type_))
    return schema
