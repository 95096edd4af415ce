"""Turn what a feature takes into what it stores."""

import contextlib
import functools
import json
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from . import images, tensors
from .decode import decode
from .features import UNLABELLED, ClassLabel, Image, Json, features_in, has_feature, own_feature
from .json_values import StoredJson
from .kinds import JSON, JSON_VALUE, LIST, STRING, is_json_text, kind_of, with_fields
from .place import Place


def converter_for(place: Place) -> Callable[[Any], Any] | None:
    """It takes any value but None, and its own results. It raises `ValueError` for one that does not fit."""
    if place.expected is None:
        return None
    match own_feature(place.expected):
        case Json():
            return _json if place.is_declared else _json_if_it_is
        case ClassLabel() as label if place.is_declared:
            return functools.partial(_label, label)
        case Image() if place.is_declared:
            return _image
    is_list_of_features = place.is_declared and place.expected_kind == LIST and has_feature(place.expected)
    return _items if is_list_of_features else None


def _as_numpy(value: Any) -> Any:
    return tensors.torch_to_numpy(value) if tensors.is_torch_tensor(type(value)) else value


def _items(value: Any) -> Any:
    return list(value) if isinstance(value := _as_numpy(value), np.ndarray) and value.ndim else value


def _json(value: Any) -> StoredJson:
    return value if isinstance(value, StoredJson) else StoredJson.of(_as_numpy(value))


def _json_if_it_is(value: Any) -> Any:
    """Other values give an overwritten column another type."""
    with contextlib.suppress(ValueError):
        if isinstance(value, dict | list | tuple | str | int | float):
            return StoredJson.of(value)
    return value


def _label(label: ClassLabel, value: Any) -> int:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, str):
        # A text file has its numbers as text.
        is_number = value not in label._numbers and value.removeprefix("-").isdecimal()
        value = int(value) if is_number else label.str2int(value)
    is_whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    if not is_whole or not UNLABELLED <= value < len(label.names):
        raise ValueError(f"{value!r:.60} is no class: give a name, a number below {len(label.names)}, or -1")
    return int(value)


def _image(value: Any) -> Any:
    value = _as_numpy(value)
    if isinstance(value, Mapping) and value and value.keys() <= {"bytes", "path"}:
        data, path = value.get("bytes"), value.get("path")
        return images.StoredImage(data, path) if data is not None else _image(path)
    if isinstance(value, str | os.PathLike):
        path = os.fspath(value)
        return images.StoredImage(None, path if "://" in path else os.path.abspath(path))
    if isinstance(value, bytes | bytearray | memoryview):
        return images.StoredImage(bytes(value))
    if isinstance(value, np.ndarray):
        return images.from_pixels(value)
    if isinstance(value, images.StoredImage) or images.is_image(type(value)):
        return value
    raise ValueError(f"an image is a path, bytes, an array or a PIL image, and not {type(value).__name__}")


def must_convert(field: pa.Field, declared: pa.Field) -> bool:
    """Whether Arrow data must go through `values_of` to gain the declared features. Both are tagged."""
    wanted = features_in(declared)
    is_same = [type(one) if isinstance(one, Image) else one for one in features_in(field)] == [
        type(one) if isinstance(one, Image) else one for one in wanted
    ]
    return bool(wanted) and not (is_same and field.type == declared.type)


def values_of(array: pa.Array, field: pa.Field, place: Place) -> list[Any]:
    """Arrow data as Python's, to be encoded for a declared feature. A column of text is taken to hold JSON."""
    if place.expected_kind != JSON or not (kind_of(field.type) == STRING or is_json_text(field.type)):
        return decode(array, _reading_json(field).type, "python")
    texts = array.to_pylist()
    for text in filter(lambda text: text is not None, texts):
        try:
            json.loads(text)
        except ValueError:
            raise place.refuse(
                f"{text!r:.60} is not JSON. For text as a value, return it from a function"
            ) from None
    return [text if text is None else StoredJson(text) for text in texts]


def _reading_json(field: pa.Field) -> pa.Field:
    return field.with_type(JSON_VALUE) if is_json_text(field.type) else with_fields(field, _reading_json)
