"""Schema metadata that describes columns: Hugging Face features and pandas dtypes."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from . import audio, images
from .features import Audio, ClassLabel, Image, Json, has_feature, labelled, own_feature
from .kinds import (
    IMAGE,
    JSON_TAG,
    JSON_VALUE,
    LIST,
    MEDIA_KEYS,
    STRUCT,
    THEIR_AUDIO_TAG,
    contains,
    has_json,
    is_json_text,
    is_large,
    item_field,
    kind_of,
    plain_type,
    storage_type,
    with_fields,
)
from .tensors import array_type

_HUGGING_FACE, _PANDAS = b"huggingface", b"pandas"
_ARRAY_FEATURES = ("Array2D", "Array3D", "Array4D", "Array5D")
_DTYPES = {"halffloat": "float16", "float": "float32", "double": "float64", "date32[day]": "date32"}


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
    """The fields by name, as they are to be read: with our tags wherever Hugging Face's features say the same."""
    features = features_of(schema)
    return {field.name: _tag(field, features.get(field.name)) for field in schema}


def _tag(field: pa.Field, feature: Any) -> pa.Field:
    type_ = field.type
    if isinstance(feature, list) and feature:
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        if not contains(type_, is_json_text):
            return field
        feature = {}
    name, kind = feature.get("_type") if feature.get("decode", True) else None, kind_of(type_)
    if is_json_text(type_) and (name == "Json" or JSON_TAG in (field.metadata or ())):
        return field.with_type(JSON_VALUE)
    if name == "ClassLabel" and pa.types.is_integer(type_) and isinstance(feature.get("names"), list):
        return labelled(field, feature["names"])
    if name == "Image" and kind in (STRUCT, IMAGE):
        return field.with_type(images.tagged(type_, feature.get("mode")))
    if name == "Audio" and kind == STRUCT and set(type_.names) == MEDIA_KEYS:
        settings = audio.Settings(feature.get("sampling_rate"), feature.get("mono") is not False)
        return field.with_type(audio.tagged(type_, settings, THEIR_AUDIO_TAG))
    if kind == STRUCT and name == "Sequence":  # Before version 4, one of dicts was stored as a dict of lists.
        feature = {key: [inner] for key, inner in feature["feature"].items()}
    return with_fields(
        field, lambda child: _tag(child, feature.get("feature" if kind == LIST else child.name))
    )


def as_hugging_face(field: pa.Field) -> Any:
    """The description of a tagged field."""
    type_ = field.type
    match own_feature(field):
        case ClassLabel(names):
            return {"names": names, "_type": "ClassLabel"}
        case Image(mode):
            return {"mode": mode, "_type": "Image"}
        case Audio(sampling_rate):
            return {"sampling_rate": sampling_rate, "_type": "Audio"}
        case Json():
            return {"_type": "Json"}
    if pa.types.is_struct(type_):
        return {child.name: as_hugging_face(child) for child in type_}
    if type_.num_fields:
        item = as_hugging_face(item_field(type_))
        if is_large(type_):
            return {"feature": item, "_type": "LargeList"}
        return {"feature": item, "length": getattr(type_, "list_size", -1), "_type": "List"}
    name = str(plain_type(storage_type(type_)))
    return {"dtype": _DTYPES.get(name, "binary" if name.startswith("fixed_size") else name), "_type": "Value"}


def with_array_fields(schema: pa.Schema) -> pa.Schema:
    """`Array2D` and its kin as Arrow's own tensors, which mean the same whether `datasets` is imported or not."""
    for name, feature in features_of(schema).items():
        is_array = isinstance(feature, dict) and feature.get("_type") in _ARRAY_FEATURES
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


def overrides(declared: pa.Field, old: pa.Field) -> bool:
    """Whether a declaration ends a column's Hugging Face feature, though its type may stay. Both are tagged."""
    return has_feature(declared) or has_json(old.type)


def with_declared(schema: pa.Schema, declared: pa.Schema) -> pa.Schema:
    """With the declaration's metadata, which says nothing of the other columns."""
    if not declared.metadata:
        return schema
    names = set(schema.names)
    own = {name: feature for name, feature in features_of(declared).items() if name in names}
    merged = schema.with_metadata({**(schema.metadata or {}), **declared.metadata})
    return with_features(merged, {**features_of(schema), **own})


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


def numbered_index(schema: pa.Schema, rows: int) -> tuple[str, range] | None:
    """pandas stores a named index of evenly spaced numbers in the metadata alone."""
    for index in _parsed(schema, _PANDAS).get("index_columns", ()):
        if isinstance(index, dict) and index.get("kind") == "range" and isinstance(index.get("name"), str):
            numbers = range(index["start"], index["stop"], index["step"])
            # A slice of the table keeps the metadata, which is then of other rows.
            if len(numbers) == rows and index["name"] not in schema.names:
                return index["name"], numbers
    return None
