"""Audio as Arrow columns, and as the dicts that a function gets."""

import json
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from . import sound, tensors
from .kinds import AUDIO_TAG, MEDIA_KEYS, THEIR_AUDIO_TAG
from .media import MEDIA_STRUCT, StoredMedia, with_tags

SAMPLE_KEYS = frozenset({"array", "sampling_rate"})
MAX_CHANNELS = 255


class Settings(NamedTuple):
    """How a column is read."""

    sampling_rate: int | None = None
    mono: bool = True


def tagged(struct: pa.DataType, settings: Settings, tag: bytes = AUDIO_TAG) -> pa.DataType:
    return with_tags(struct, {tag: json.dumps(settings)})


def audio_type(settings: Settings) -> pa.DataType:
    return tagged(MEDIA_STRUCT, settings)


def settings_of(type_: pa.DataType) -> Settings:
    tags = type_.field(0).metadata
    return Settings(*json.loads(tags.get(AUDIO_TAG) or tags[THEIR_AUDIO_TAG]))


@dataclass
class StoredAudio(StoredMedia):
    settings: Settings = field(default=Settings())
    """Those under which it reads as it should."""
    native: Settings | None = None
    """Its own rate, and whether it has one channel, where it is known to read as it is stored."""

    def fits(self, settings: Settings) -> bool:
        if settings == self.settings or not (native := self.native):
            return settings == self.settings
        return settings.sampling_rate in (None, native.sampling_rate) and native.mono >= settings.mono

    def samples(self, format: str) -> tuple[Any, int]:
        channels, own_rate = sound.decode(self.contents())
        is_mono, rate = len(channels) == 1, self.settings.sampling_rate or own_rate
        array = channels[0] if is_mono else _mixed(channels) if self.settings.mono else channels
        if rate != own_rate:
            array = sound.resampled(array, own_rate, rate)
        elif is_mono or not self.settings.mono:
            self.native = Settings(rate, is_mono)
        array = np.ascontiguousarray(array)
        return tensors.to_torch(array) if format == "torch" else array, rate

    def open(self, format: str, remember: bool) -> Any:
        array, rate = self.samples(format)
        clip = Clip(array=array, sampling_rate=rate, path=self.name)
        clip.origin, clip.in_job, self.handed_out = self, remember, _looks(clip)
        return clip

    def is_like(self, given: Any) -> bool:
        return isinstance(given, dict) and self.handed_out == _looks(given)


def _mixed(channels: sound.Samples) -> sound.Samples:
    """Many times as fast as `mean`, which would work along the short axis."""
    mixed: sound.Samples = sum(channels[1:], channels[0]) / np.float32(len(channels))
    return mixed


def _digest(array: Any) -> object:
    array = tensors.as_numpy(array)
    if type(array) is not np.ndarray or array.dtype != np.float32:
        return object()
    return array.shape, xxhash.xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).data)


def _looks(clip: Mapping[Any, Any]) -> object:
    return {**clip, "array": _digest(clip.get("array"))}


class Clip(dict[str, Any]):
    """`array`, `sampling_rate` and `path`. It knows its file, whose bytes stand for it while it is unchanged."""

    origin: StoredAudio
    in_job: bool

    def __missing__(self, key: str) -> Any:
        if key != "bytes":  # Code that was written for a Hugging Face column may ask.
            raise KeyError(key)
        with self.origin.decoding(self.in_job):
            return self.origin.contents()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (dict(self),)


def store(clip: Clip) -> StoredAudio | dict[str, Any]:
    """A plain dict if it has become something that no audio file gives back."""
    if (origin := clip.origin).is_like(clip):
        # A job embeds only what its own input refers to, and this clip may be another dataset's.
        data, path = (origin.data, origin.path) if clip.in_job else (origin.contents(), origin.name)
        return StoredAudio(data, path, origin.settings, origin.native)
    if (stored := from_samples_if_exact(dict(clip))) is None:
        return dict(clip)
    return replace(stored, settings=origin.settings) if stored.fits(origin.settings) else stored


def from_samples_if_exact(value: Mapping[Any, Any]) -> StoredAudio | None:
    if not SAMPLE_KEYS <= value.keys() <= SAMPLE_KEYS | {"path"}:
        return None
    array = tensors.as_numpy(value["array"])
    if not isinstance(array, np.ndarray) or array.dtype != np.float32 or array.shape[:-1] == (1,):
        return None
    try:
        return from_samples(value)
    except ValueError:
        return None


def from_samples(value: Mapping[Any, Any]) -> StoredAudio:
    """As a declared float may, this rounds to float32."""
    array, rate, path = (
        np.asarray(tensors.as_numpy(value["array"])),
        value["sampling_rate"],
        value.get("path"),
    )
    if others := value.keys() - SAMPLE_KEYS - {"path"}:
        raise ValueError(f"audio has no place for the key {others.pop()!r}; put it in a column of its own")
    if (
        array.dtype.kind != "f"
        or array.ndim not in (1, 2)
        or (array.ndim == 2 and not 0 < len(array) <= MAX_CHANNELS)
    ):
        raise ValueError(
            f"no audio holds {array.dtype} in the shape {array.shape}; give floats from -1 to 1, channels first"
        )
    if isinstance(rate, bool) or not isinstance(rate, numbers.Integral) or not 0 < int(rate) < 2**31:
        raise ValueError(f"the sampling_rate {rate!r:.60} is not a whole number above 0")
    if not isinstance(path, str | None):
        raise ValueError(f"the path {path!r:.60} is not a string")
    data, is_mono = (
        sound.encode(array.astype(np.float32, copy=False), int(rate)),
        array.shape[:-1] in ((), (1,)),
    )
    return StoredAudio(data, path, Settings(None, is_mono), Settings(int(rate), is_mono))


class TheirAudio(StoredAudio):
    """Of a Hugging Face column, which is stored as the plain struct that it is."""

    def open(self, format: str, remember: bool) -> Any:
        data, path = self.unpinned()
        clip = _TheirClip(bytes=data, path=path)
        clip.origin, clip.format, clip.in_job, clip.decoded = self, format, remember, {}
        self.handed_out = dict(clip)
        return clip

    def is_like(self, given: Any) -> bool:
        if (
            isinstance(given, _TheirClip)
            and given.decoded
            and given.digest != _digest(given.decoded["array"])
        ):
            given.update({**given.decoded, **given})  # It was written to, which must not be lost.
        return isinstance(given, dict) and given.keys() == MEDIA_KEYS and given == self.handed_out


class _TheirClip(dict[str, Any]):
    """`bytes` and `path`. It is decoded when `array` or `sampling_rate` is asked for."""

    origin: TheirAudio
    format: str
    in_job: bool
    decoded: dict[str, Any]
    digest: object

    def __missing__(self, key: str) -> Any:
        if key in SAMPLE_KEYS and not self.decoded:
            with self.origin.decoding(self.in_job):
                array, rate = self.origin.samples(self.format)
            self.decoded, self.digest = {"array": array, "sampling_rate": rate}, _digest(array)
        return self.decoded[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self or key in SAMPLE_KEYS else default

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (dict(self),)
