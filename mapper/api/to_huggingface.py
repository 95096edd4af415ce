"""A dataset as a Hugging Face one. That library reads only streams, and lacks several of Arrow's types."""

import importlib
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..errors import OptionError, SchemaError
from ..sources.source import Source
from ..values import tensors
from ..values.embedding import exported_schema
from ..values.features import own_feature, stored_field
from ..values.formats import FormatOptions
from ..values.kinds import ARRAY, JSON, LIST, STRUCT, is_large, item_field, kind_of, plain_type, storage_type
from ..values.metadata import as_hugging_face, features_of, tagged_fields
from .mapped_export import export_rows

try:
    import datasets
except ImportError as error:
    raise OptionError("to_hf() needs the Hugging Face library: pip install datasets") from error


def export(source: Source, format: str, options: FormatOptions, cache_dir: Path) -> Any:
    stored = datasets.Features.from_dict(features_of(source.schema))
    fields = tagged_fields(exported_schema(source.schema))
    features = datasets.Features(
        {name: _column_feature(field, stored.get(name)) for name, field in fields.items()}
    )
    table, indices, path = export_rows(source, features.arrow_schema, cache_dir)
    theirs = datasets.Dataset(table, indices_table=indices, fingerprint=path.parent.name)
    formatted = [name for name in fields if name not in (*options.hidden, *options.plain)]
    dtype = options.dtype and (
        getattr(importlib.import_module("torch"), options.dtype) if format == "torch" else options.dtype
    )
    return theirs.with_format(
        None if format == "python" else format,
        formatted if len(formatted) < len(fields) else None,
        bool(options.plain),
        **({"dtype": dtype} if dtype else {}),
    )


def _column_feature(field: pa.Field, stored: Any) -> Any:
    if stored is not None and (
        kind_of(field.type) == ARRAY
        or datasets.Features({"": stored}).type[0].type == stored_field(field).type
    ):
        return stored
    try:
        return _feature(field.with_type(plain_type(field.type)), is_column=True)
    except ValueError as error:
        raise SchemaError(
            f"`datasets` has no type for column {field.name!r}: {error}. Convert or remove it."
        ) from None


def _feature(field: pa.Field, is_column: bool = False) -> Any:
    type_, kind = field.type, kind_of(field.type)
    if own_feature(field) and (kind != JSON or hasattr(datasets, "Json")):
        return datasets.Features.from_dict({"": as_hugging_face(field)})[""]
    if kind == STRUCT:
        return {child.name: _feature(child) for child in type_}
    if kind == LIST:
        item = _feature(item_field(type_))
        return (
            datasets.LargeList(item)
            if is_large(type_)
            else datasets.List(item, getattr(type_, "list_size", -1))
        )
    if kind == ARRAY:
        feature, shape = _feature(pa.field("", tensors.element_type(type_))), tensors.fixed_shape_of(type_)
        if is_column and shape and 2 <= len(shape) <= 5:
            return getattr(datasets, f"Array{len(shape)}D")(shape, feature.dtype)
        for length in reversed(shape or [-1] * tensors.rank_of(type_)):
            feature = datasets.List(feature, length)
        return feature
    if storage_type(type_) is not type_:
        return _feature(pa.field("", storage_type(type_)))
    if pa.types.is_fixed_size_binary(type_):
        return datasets.Value("binary")
    return datasets.Features.from_arrow_schema(pa.schema({"value": type_}))["value"]
