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

from . import audio, images
from .decode import decode
from .features import UNLABELLED, Audio, ClassLabel, Image, Json, features_in, has_feature, own_feature
from .json_values import StoredJson
from .kinds import AUDIO, FILE, JSON, JSON_VALUE, LIST, MEDIA_KEYS, STRING, is_json_text, kind_of, with_fields
from .media import StoredFile, StoredMedia
from .place import Place
from .tensors import as_numpy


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
        case Audio() if place.expected_kind == AUDIO:
            settings = audio.settings_of(place.expected.type)
            return functools.partial(_audio, settings) if place.is_declared else _audio_if_it_is
    if place.expected_kind == FILE:
        return _file_if_it_is
    is_list_of_features = place.is_declared and place.expected_kind == LIST and has_feature(place.expected)
    return _items if is_list_of_features else None


def _items(value: Any) -> Any:
    return list(value) if isinstance(value := as_numpy(value), np.ndarray) and value.ndim else value


def _json(value: Any) -> StoredJson:
    return value if isinstance(value, StoredJson) else StoredJson.of(as_numpy(value))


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


def _file_in(value: Any) -> tuple[bytes | None, str | None] | None:
    """The bytes and the path of a value that is a file."""
    if isinstance(value, StoredMedia):
        return value.data, value.path
    if isinstance(value, Mapping) and value and value.keys() <= MEDIA_KEYS:
        data, path = value.get("bytes"), value.get("path")
        return (data, path) if data is not None else _file_in(path)
    if isinstance(value, str | os.PathLike):
        path = os.fspath(value)
        return None, path if "://" in path else os.path.abspath(path)
    return (bytes(value), None) if isinstance(value, bytes | bytearray | memoryview) else None


def _image(value: Any) -> Any:
    if isinstance(value, images.StoredImage) or images.is_image(type(value)):
        return value
    if file := _file_in(value):
        return images.StoredImage(*file)
    if isinstance(value := as_numpy(value), np.ndarray):
        return images.from_pixels(value)
    raise ValueError(f"an image is a path, bytes, an array or a PIL image, and not {type(value).__name__}")


def _audio(settings: audio.Settings, value: Any) -> audio.StoredAudio:
    """The column's settings hold for whatever it is given."""
    value = audio.store(value) if isinstance(value, audio.Clip) else value
    if isinstance(value, Mapping) and value.keys() >= audio.SAMPLE_KEYS:
        value = audio.from_samples(value)
    if file := _file_in(value):
        return audio.StoredAudio(*file, settings)
    raise ValueError(
        f"audio is a path, bytes, or a dict of array and sampling_rate, and not {type(value).__name__}"
    )


def _audio_if_it_is(value: Any) -> Any:
    return audio.from_samples_if_exact(value) or value if type(value) is dict else value


def _file_if_it_is(value: Any) -> Any:
    return StoredFile(value) if type(value) is bytes else value


def must_convert(field: pa.Field, declared: pa.Field) -> bool:
    """Whether Arrow data must go through `values_of` to gain the declared features. Both are tagged."""
    has, wanted = (
        [type(one) if isinstance(one, Image | Audio) else one for one in features_in(each)]
        for each in (field, declared)
    )
    return bool(wanted) and not (has == wanted and field.type == declared.type)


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
