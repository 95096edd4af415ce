"""Column types that Arrow lacks. Each is stored as an Arrow type with a tag on its field."""

from __future__ import annotations

import functools
import json
import numbers
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..errors import OptionError, suggest
from ..stored import stored
from . import audio, images
from .kinds import (
    AUDIO,
    FILE,
    IMAGE,
    JSON,
    JSON_TAG,
    LABELS_TAG,
    LIST,
    has_json,
    inner_fields,
    is_their_audio,
    item_field,
    kind_of,
    with_fields,
)

UNLABELLED = -1


@dataclass(frozen=True)
class Json:
    """Any JSON value. It is stored as text, and given to a function decoded."""

    def __reduce__(self) -> tuple[Any, ...]:
        return new_feature, ("Json",)


@dataclass(frozen=True)
class Image:
    """Takes a path, a file's bytes, a PIL image or an array. Reads as a PIL image, in `mode` if one is given."""

    mode: str | None = None

    def __post_init__(self) -> None:
        if self.mode is not None and self.mode not in images.MODES:
            raise OptionError(f"there is no image mode {self.mode!r}. {suggest(self.mode, images.MODES)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return new_feature, ("Image", self.mode)


@dataclass(frozen=True)
class Audio:
    """Takes a path, a file's bytes or a dict of `array` and `sampling_rate`. Reads as such a dict, with `path`.

    The array is float32, at `sampling_rate` if one is given. Without `mono`, several channels are its rows.
    """

    sampling_rate: int | None = None
    mono: bool = True

    def __post_init__(self) -> None:
        if (rate := self.sampling_rate) is not None:
            if (
                isinstance(rate, bool)
                or not isinstance(rate, numbers.Real)
                or rate % 1
                or not 0 < int(rate) < 2**31
            ):
                raise OptionError(
                    f"sampling_rate={rate!r} is not valid: it should be a whole number, such as 16000."
                )
            object.__setattr__(self, "sampling_rate", int(rate))
        if not isinstance(self.mono, bool):
            raise OptionError(f"mono={self.mono!r} is not valid: it should be True or False.")

    def __reduce__(self) -> tuple[Any, ...]:
        return new_feature, ("Audio", self.sampling_rate, self.mono)


@dataclass(frozen=True, init=False)
class ClassLabel:
    """Takes one of `names` or its number, and stores the number. -1 stands for no label."""

    names: list[str]

    def __init__(self, names: Iterable[str]) -> None:
        listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str | set) else [None]
        if not all(isinstance(name, str) for name in listed):
            raise OptionError(
                f"ClassLabel takes a list of strings, in the order of their numbers, not {names!r:.60}."
            )
        for name, count in Counter(listed).most_common(1):
            if count > 1:
                raise OptionError(f"ClassLabel is given the name {name!r} twice.")
        object.__setattr__(self, "names", list(map(str, listed)))

    @functools.cached_property
    def _numbers(self) -> dict[str | None, int]:
        return {name: number for number, name in enumerate(self.names)}

    def str2int(self, names: str | Iterable[str]) -> Any:
        """The number of a name, or a list of them for several."""
        if not isinstance(names, str):
            return list(map(self.str2int, names))
        if names not in self._numbers:
            raise OptionError(f"there is no class {names!r:.60}. {suggest(names, self.names)}")
        return self._numbers[names]

    def int2str(self, values: int | Iterable[int]) -> Any:
        """The name of a number, or a list of them for several."""
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, Iterable) and not isinstance(values, str):
            return list(map(self.int2str, values))
        if not isinstance(values, numbers.Integral) or not 0 <= int(values) < len(self.names):
            raise OptionError(
                f"there is no class {values!r:.60}: they are numbered 0 to {len(self.names) - 1}."
            )
        return self.names[int(values)]

    def __hash__(self) -> int:
        return hash(tuple(self.names))

    def __reduce__(self) -> tuple[Any, ...]:
        return new_class_label, (self.names,)


Feature = Json | Image | Audio | ClassLabel


@stored
def new_feature(name: str, *arguments: Any) -> Any:
    return globals()[name](*arguments)


@stored
def new_class_label(names: list[str]) -> ClassLabel:
    """Unchecked, for names that are stored already: ImageNet has two classes named "crane"."""
    label = object.__new__(ClassLabel)
    object.__setattr__(label, "names", list(names))
    return label


class _ListOf(list[Any]):
    @property
    def feature(self) -> Any:
        """As in `datasets`."""
        return self[0]


def field_for(name: str, feature: Feature) -> pa.Field:
    if isinstance(feature, Image):
        return pa.field(name, images.tagged(images.IMAGE_TYPE, feature.mode))
    if isinstance(feature, Audio):
        return pa.field(name, audio.audio_type(audio.Settings(feature.sampling_rate, feature.mono)))
    if isinstance(feature, Json):
        return pa.field(name, pa.json_(), metadata={JSON_TAG: "1"})
    return labelled(pa.field(name, pa.int64()), feature.names)


def labelled(field: pa.Field, names: list[str]) -> pa.Field:
    return field.with_metadata({**(field.metadata or {}), LABELS_TAG: json.dumps(names)})


def own_feature(field: pa.Field) -> Feature | None:
    """Of a field from `tagged_fields`, and not of those inside it."""
    if (kind := kind_of(field.type)) == IMAGE:
        return Image(images.mode_of(field.type))
    if kind == AUDIO or is_their_audio(field.type):
        return Audio(*audio.settings_of(field.type))
    if kind == JSON:
        return Json()
    names = (field.metadata or {}).get(LABELS_TAG)
    return _class_label(names) if names and pa.types.is_integer(field.type) else None


@functools.lru_cache(maxsize=64)
def _class_label(names: bytes) -> ClassLabel:
    return new_class_label(json.loads(names))


def feature_of(field: pa.Field) -> Any:
    """A feature; a list or a dict that holds some; or else the Arrow type."""
    if feature := own_feature(field):
        return new_class_label(feature.names) if isinstance(feature, ClassLabel) else feature
    if not has_feature(field):
        return pa.large_binary() if kind_of(field.type) == FILE else field.type
    if kind_of(field.type) == LIST:
        return _ListOf([feature_of(item_field(field.type))])
    return {child.name: feature_of(child) for child in field.type}


def features_in(field: pa.Field) -> list[Feature]:
    if feature := own_feature(field):
        return [feature]
    return [feature for child in inner_fields(field.type) for feature in features_in(child)]


def has_feature(field: pa.Field) -> bool:
    return bool(features_in(field))


def stored_field(field: pa.Field) -> pa.Field:
    """The inverse of `tagged_fields`, for a field that has no other form."""
    if kind_of(field.type) == JSON:
        return field.with_type(pa.json_()).with_metadata({**(field.metadata or {}), JSON_TAG: "1"})
    return with_fields(field, stored_field) if has_json(field.type) else field
