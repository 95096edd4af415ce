"""From what users give as `schema=` to Arrow fields."""

import sys
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from ..errors import OptionError
from .features import Audio, Feature, Image, field_for, stored_field
from .metadata import features_of, tagged_fields, with_array_fields, with_features


def declared_schema(schema: Any) -> pa.Schema:
    if schema is None:
        return pa.schema([])
    if isinstance(schema, Mapping):
        schema = {name: _ours(type_) for name, type_ in schema.items()}
        theirs = {name: _of_hugging_face(name, type_) for name, type_ in schema.items() if _is_theirs(type_)}
        fields = [
            theirs[name].field(0) if name in theirs else _field(name, type_) for name, type_ in schema.items()
        ]
        return with_features(
            pa.schema(fields), {name: features_of(one)[name] for name, one in theirs.items()}
        )
    if not isinstance(schema, pa.Schema):
        raise OptionError(
            f"schema= must be a pa.Schema or a dict of Arrow types, not {type(schema).__name__}."
        )
    if len(set(schema.names)) < len(schema):
        raise OptionError(f"schema= names a column twice: {schema.names}.")
    return schema


def _is_theirs(type_: Any) -> bool:
    return type(type_).__module__.startswith("datasets.features")


def _ours(type_: Any) -> Any:
    """These two mean the same as ours, which can also hold a reference."""
    name = type(type_).__name__ if _is_theirs(type_) and getattr(type_, "decode", False) else None
    return Audio(type_.sampling_rate) if name == "Audio" else Image(type_.mode) if name == "Image" else type_


def _of_hugging_face(name: str, feature: Any) -> pa.Schema:
    return with_array_fields(sys.modules["datasets"].Features({name: feature}).arrow_schema)


def _field(name: Any, type_: Any) -> pa.Field:
    try:
        if isinstance(type_ := _ours(type_), Feature):
            return field_for(name, type_)
        if _is_theirs(type_):
            return stored_field(tagged_fields(_of_hugging_face(name, type_))[name])
        if isinstance(type_, Mapping):
            return pa.field(name, pa.struct([_field(key, inner) for key, inner in type_.items()]))
        if isinstance(type_, list) and len(type_) == 1:
            return pa.field(name, pa.list_(_field("item", type_[0])))
        return type_.with_name(name) if isinstance(type_, pa.Field) else pa.field(name, type_)
    except OptionError:
        raise
    except (TypeError, ValueError):
        raise OptionError(
            f"schema= gives {name!r} the type {type_!r}. Use an Arrow type, such as pa.float32(), or a feature, "
            "such as mapper.Json()."
        ) from None
