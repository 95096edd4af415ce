"""Schema metadata that describes columns: Hugging Face features and pandas dtypes."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from . import images
from .kinds import LIST, STRUCT, item_field, kind_of, with_item

_HUGGING_FACE, _PANDAS = b"huggingface", b"pandas"


def _parsed(schema: pa.Schema, key: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads((schema.metadata or {})[key])
    except (KeyError, ValueError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _features(document: dict[str, Any]) -> dict[str, Any]:
    info = document.get("info")
    features = info.get("features") if isinstance(info, dict) else None
    return features if isinstance(features, dict) else {}


def tagged_fields(schema: pa.Schema) -> dict[str, pa.Field]:
    """The fields by name, with a tag wherever the Hugging Face features say that a struct is an image."""
    features = features_of(schema)
    return {field.name: _tag(field, features.get(field.name)) for field in schema}


def _tag(field: pa.Field, feature: Any) -> pa.Field:
    type_, kind = field.type, kind_of(field.type)
    if isinstance(feature, list) and feature:
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return field
    if kind == LIST:
        return field.with_type(with_item(type_, _tag(item_field(type_), feature.get("feature"))))
    if kind == STRUCT and feature.get("_type") == "Image":
        return field.with_type(images.tagged(type_)) if feature.get("decode", True) else field
    if kind == STRUCT:
        return field.with_type(pa.struct([_tag(child, feature.get(child.name)) for child in type_]))
    return field


def metadata_for(schema: pa.Schema, intact: Mapping[str, str]) -> dict[bytes, bytes] | None:
    """The schema's metadata, true of the columns that keep their type: `intact` gives their new names."""
    if not schema.metadata or all(intact.get(name) == name for name in schema.names):
        return schema.metadata or None
    metadata: dict[bytes, bytes] = dict(schema.metadata)
    if features := _features(document := _parsed(schema, _HUGGING_FACE)):
        document["info"]["features"] = {intact[name]: one for name, one in features.items() if name in intact}
        metadata[_HUGGING_FACE] = json.dumps(document).encode()
    if document := _parsed(schema, _PANDAS):
        same = {name for name, new_name in intact.items() if name == new_name}
        document["columns"] = [one for one in document.get("columns", ()) if one.get("field_name") in same]
        indexes = document.get("index_columns", ())
        document["index_columns"] = [one for one in indexes if not isinstance(one, str) or one in same]
        metadata[_PANDAS] = json.dumps(document).encode()
    return metadata


def with_features(schema: pa.Schema, features: dict[str, Any]) -> pa.Schema:
    if features == features_of(schema):
        return schema
    return schema.with_metadata(
        {**(schema.metadata or {}), _HUGGING_FACE: json.dumps({"info": {"features": features}})}
    )


def features_of(schema: pa.Schema) -> dict[str, Any]:
    return _features(_parsed(schema, _HUGGING_FACE))
