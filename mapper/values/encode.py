"""Python values to an Arrow array that holds them losslessly, with the facts about them.

Values of different Python types are converted apart, and meet by the rules that join two shards.
"""

from __future__ import annotations

import datetime
import decimal
import functools
import itertools
import operator
import reprlib
import struct
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from . import audio, images, leaves, plain, tensors
from .buffers import Lengths, TooLarge, from_numbers, make_list, make_struct, nulls
from .conform import conform
from .facts import PYTHON, TYPED, Bound, Facts, Form
from .intake import converter_for
from .json_values import StoredJson
from .kinds import (
    ARRAY,
    AUDIO,
    FILE,
    IMAGE,
    INT,
    JSON,
    JSON_VALUE,
    LIST,
    MAX_SMALL_OFFSET,
    NULL,
    STRUCT,
    plain_type,
)
from .media import FILE_TYPE, StoredFile, StoredMedia
from .place import Locate, Place, Unstorable
from .resolve import check_width, resolve_type
from .survey import locate_items, note_lengths, survey


class Encoded(NamedTuple):
    array: pa.Array
    facts: Facts


class Site(NamedTuple):
    """The place that some values go to, and the rows that they came from."""

    place: Place
    locate: Locate
    may_be_large: bool = False
    """Only a single row may take 64-bit offsets; more rows are split instead."""

    def among(self, indices: Sequence[int] | NDArray[Any]) -> Site:
        return Site(self.place, lambda index: self.locate(int(indices[index])), self.may_be_large)

    def inner(self, place: Place, locate: Locate | None = None) -> Site:
        return Site(place, locate or self.locate, self.may_be_large)


Encoder = Callable[[Sequence[Any], Site], Encoded]


def encode(values: Sequence[Any] | NDArray[Any], site: Site) -> Encoded:
    """Where `values` is itself a NumPy array, the result may share its memory."""
    if not len(values):
        return _encode_nones([], site)
    if convert := converter_for(site.place):
        try:
            values = [
                value if value is None or _is_missing(type(value)) else convert(value) for value in values
            ]
        except ValueError as error:
            raise site.place.refuse(str(error).rstrip(".?")) from None
    if isinstance(values, np.ndarray):
        if values.ndim == 1 and values.dtype.kind in "biufMm":
            return _encode_numpy_scalars(values, site)
        return encode(list(values), site)
    if (numbers := plain.numbers(values)) is not None:
        return _leaf(numbers, site)
    encoders = {kind: _encoder_for(kind) for kind in set(map(type, values))}
    if len(set(encoders.values())) == 1:
        return encoders[type(values[0])](values, site)
    if type(None) in encoders:
        present = np.flatnonzero(
            np.frombuffer(bytes(map(operator.is_not, values, itertools.repeat(None))), bool)
        )
        dense = encode([values[index] for index in present.tolist()], site.among(present))
        return interleave([(present, dense)], len(values), site.place)
    keys = [encoders[type(value)] for value in values]
    return _encode_groups(values, keys, lambda group, at: encoders[type(group[0])](group, at), site)


def _encode_groups(values: Sequence[Any], keys: Iterable[Hashable], encoder: Encoder, site: Site) -> Encoded:
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    if len(groups) == 1:
        return encoder(values, site)
    parts = [
        (group, encoder([values[index] for index in group], site.among(group))) for group in groups.values()
    ]
    return interleave(parts, len(values), site.place)


def interleave(
    parts: Sequence[tuple[Sequence[int] | NDArray[Any], Encoded]], count: int, place: Place
) -> Encoded:
    """Join parts, each with the indices that its values go to, into one array of `count` values."""
    facts = functools.reduce(Facts.merge, (part.facts for _, part in parts), Facts())
    filled = [(indices, part.array) for indices, part in parts if part.facts.count]
    if not filled:
        return Encoded(nulls(count, pa.null()), facts)
    target = plain_type(filled[0][1].type if len(filled) == 1 else resolve_type(facts, place))
    arrays = [conform(array, target, place) for _, array in filled]
    sources = np.full(count, -1)
    start = 0
    for indices, _ in filled:
        sources[np.asarray(indices)] = np.arange(start, start := start + len(indices))
    try:
        joined = arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
    except pa.ArrowInvalid as error:
        raise TooLarge from error
    return Encoded(joined.take(from_numbers(sources, sources >= 0)), facts)


def _encode_nones(values: Sequence[None], site: Site) -> Encoded:
    return Encoded(nulls(len(values), pa.null()), Facts({Form(NULL, PYTHON): site.locate(0)}))


def _leaf(array: pa.Array, site: Site, origin: str = PYTHON) -> Encoded:
    return Encoded(array, survey(array, pa.field("", array.type), origin, site.place, site.locate))


def _built_by(build: leaves.Builder) -> Encoder:
    def encoder(values: Sequence[Any], site: Site) -> Encoded:
        try:
            array = build(values)
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise site.place.refuse(str(error)) from None
        return _leaf(array, site)

    return encoder


def _encode_strings(values: Sequence[str], site: Site) -> Encoded:
    return _built_by(lambda texts: leaves.strings(texts, site.may_be_large))(values, site)


def _encode_bytes(values: Sequence[bytes], site: Site) -> Encoded:
    return _leaf(leaves.binaries(values, site.may_be_large), site)


def _encode_ints(values: Sequence[int], site: Site) -> Encoded:
    try:
        return _leaf(leaves.packed("q", values), site)
    except struct.error:  # Beyond int64.
        keys = (_int_encoder(value) for value in values)
        return _encode_groups(values, keys, lambda group, at: _int_encoder(group[0])(group, at), site)


def _int_encoder(value: int) -> Encoder:
    if -(2**63) <= value < 2**63:
        return _encode_ints
    return _encode_unsigned if 0 <= value < 2**64 else _encode_huge_ints


def _encode_huge_ints(values: Sequence[int], site: Site) -> Encoded:
    """Only a declared or inherited type can hold these; they travel there as decimals."""
    array = _built_by(leaves.decimals)([decimal.Decimal(value) for value in values], site).array
    low, high = (pick(range(len(values)), key=values.__getitem__) for pick in (min, max))
    facts = Facts({Form.of(INT, PYTHON, array.type): site.locate(0)}, len(values), misfits=True)
    facts.lowest, facts.highest = Bound(values[low], site.locate(low)), Bound(values[high], site.locate(high))
    return Encoded(array, facts)


def _by_clock(build: leaves.Builder) -> Encoder:
    return lambda values, site: _encode_groups(values, map(leaves.clock_of, values), _built_by(build), site)


def _encode_numpy_scalars(values: Sequence[Any] | NDArray[Any], site: Site) -> Encoded:
    if not isinstance(values, np.ndarray):
        keys = (value.dtype for value in values)
        return _encode_groups(
            values, keys, lambda group, at: _encode_numpy_scalars(np.array(group), at), site
        )
    if values.dtype.kind in "biuf" and tensors.dtype_name(values.dtype):
        return _leaf(from_numbers(values.astype(values.dtype.name, copy=False)), site, TYPED)
    try:
        return _leaf(pa.array(values), site, TYPED)
    except pa.ArrowException:
        raise site.place.refuse(f"Arrow has no type for {values.dtype}; convert it with astype") from None


def _encode_lists(values: Sequence[Sequence[Any]], site: Site) -> Encoded:
    lengths = leaves.lengths_of(values)
    is_large = leaves.needs_large_offsets(int(lengths.sum()), site.may_be_large)
    items = _encode_items(values, lengths, site)
    type_ = (pa.large_list if is_large else pa.list_)(items.array.type)
    form = Form.of(LIST, PYTHON, pa.large_list(pa.null())) if is_large else Form(LIST, PYTHON)
    facts = Facts({form: site.locate(0)}, len(values), item=items.facts)
    note_lengths(facts, lengths, site.place)
    lists = make_list(type_, lengths, items.array)
    if site.place.expected_kind == ARRAY and not site.place.is_declared:
        facts.misfits = not _fit_arrays(lists, site.place)
    return Encoded(lists, facts)


def _fit_arrays(lists: pa.Array, place: Place) -> bool:
    """Whether the array column that they overwrite holds these lists exactly."""
    assert place.expected is not None
    try:
        return bool(conform(conform(lists, place.expected.type, place), lists.type, place).equals(lists))
    except Unstorable:
        return False


def _encode_items(lists: Sequence[Sequence[Any]], lengths: Lengths, site: Site) -> Encoded:
    item_site = site.inner(site.place.item(), locate_items(lengths, site.locate))
    if not converter_for(item_site.place) and (ints := plain.int_items(lists, lengths)) is not None:
        return _leaf(ints, item_site)
    flat: list[Any] = functools.reduce(operator.iadd, lists, [])
    if site.place.expected is not None and types.is_map(site.place.expected.type):
        flat = [_as_map_entry(item) for item in flat]
    return encode(flat, item_site)


def _as_map_entry(item: Any) -> Any:
    return {"key": item[0], "value": item[1]} if isinstance(item, tuple) and len(item) == 2 else item


def _encode_dicts(values: Sequence[dict[Any, Any]], site: Site) -> Encoded:
    place = site.place
    if place.is_declared and place.expected is not None and types.is_map(place.expected.type):
        return _encode_lists([list(value.items()) for value in values], site)
    facts = Facts({Form(STRUCT, PYTHON): site.locate(0)}, len(values))
    children, first_indices = {}, keys_in_order(values)
    check_width(len(first_indices), place)
    for ordinal, (key, first_index) in enumerate(first_indices.items()):
        if not isinstance(key, str):
            raise place.refuse(
                f"its key {key!r} is not a string. Use string keys, or declare a pa.map_ in schema="
            )
        name = checked_name(key, place)
        children[name], facts.fields[name] = encode(
            [one.get(key) for one in values], site.inner(place.child(name))
        )
        facts.fields[name].position = (site.locate(first_index), ordinal)
    type_ = pa.struct([(name, child.type) for name, child in children.items()])
    return Encoded(make_struct(type_, len(values), list(children.values())), facts)


def keys_in_order(dicts: Sequence[dict[Any, Any]]) -> dict[Any, int]:
    """Every key, with the index of the first dict that has it."""
    unseen = set().union(*dicts)
    found = {}
    for index, one in enumerate(dicts):
        if not unseen:
            break
        if not unseen.isdisjoint(one):
            found.update({key: index for key in one if key in unseen})
            unseen.difference_update(one)
    return found


def checked_name(key: str, place: Place) -> str:
    try:
        return key.encode().decode()
    except UnicodeEncodeError:
        raise place.refuse(f"the name {key!a} has a lone surrogate") from None


def _encode_arrays(values: Sequence[NDArray[Any]], site: Site) -> Encoded:
    keys = (
        (one.dtype.kind if one.dtype.kind in "US" else one.dtype, one.ndim, not one.size) for one in values
    )
    return _encode_groups(values, keys, _encode_like_arrays, site)


def _encode_like_arrays(values: Sequence[NDArray[Any]], site: Site) -> Encoded:
    first, place = values[0], site.place
    if first.ndim == 0:
        return encode([one[()] for one in values], site)
    if first.dtype.kind == "O":
        return encode([one.tolist() for one in values], site)
    name = tensors.dtype_name(first.dtype)
    if name is None:
        raise place.refuse(f"Arrow has no type for an array of {first.dtype}; convert it with astype")
    if first.ndim > 1 and max(one.size for one in values) > MAX_SMALL_OFFSET:
        raise place.refuse(f"an array of rank 2 or more may have at most {MAX_SMALL_OFFSET:,} elements")
    type_ = tensors.array_type(name, first.ndim)
    facts = Facts({Form.of(ARRAY, TYPED, type_, is_empty=not first.size): site.locate(0)}, len(values))
    if place.expected is not None and place.expected_kind == ARRAY:
        old = place.expected.type
        shapes = {one.shape: one for one in values}
        fits = all(tensors.fits_shape(old, one) for one in shapes.values())
        facts.misfits = not fits and not (first.shape == (0,) and tensors.adapts_to_empty(old))
        if fits and tensors.dtype_name_of(old) == name:
            type_ = old  # Saves converting twice in the usual case.
    elif place.expected_kind == LIST:
        note_lengths(facts, leaves.lengths_of(values), place)
        facts.item_slots = 0
    return Encoded(tensors.to_column(values, type_), facts)


def _encode_media(values: Sequence[StoredMedia], site: Site, type_: pa.DataType, form: Form) -> Encoded:
    unexpected = Site(Place(site.place.path), site.locate)
    columns = [encode([getattr(one, name) for one in values], unexpected).array for name in ("data", "path")]
    children = [conform(column, field.type, site.place) for column, field in zip(columns, type_, strict=True)]
    return Encoded(make_struct(type_, len(values), children), Facts({form: site.locate(0)}, len(values)))


def _encode_images(values: Sequence[images.StoredImage], site: Site) -> Encoded:
    encoded = _encode_media(values, site, images.IMAGE_TYPE, Form(IMAGE, PYTHON))
    if (expected := site.place.expected) is not None and site.place.expected_kind == IMAGE:
        mode = images.mode_of(expected.type)
        encoded.facts.misfits = mode is not None and any(one.mode != mode for one in values)
    return encoded


def _encode_files(values: Sequence[StoredFile], site: Site) -> Encoded:
    return _encode_media(values, site, FILE_TYPE, Form(FILE, PYTHON))


def _encode_audio(values: Sequence[audio.StoredAudio], site: Site) -> Encoded:
    return _encode_groups(values, (one.settings for one in values), _encode_like_audio, site)


def _encode_like_audio(values: Sequence[audio.StoredAudio], site: Site) -> Encoded:
    type_ = audio.audio_type(values[0].settings)
    encoded = _encode_media(values, site, type_, Form.of(AUDIO, PYTHON, type_))
    if (expected := site.place.expected) is not None and site.place.expected_kind == AUDIO:
        settings = audio.settings_of(expected.type)
        encoded.facts.misfits = not all(one.fits(settings) for one in values)
    return encoded


def _encode_json(values: Sequence[StoredJson], site: Site) -> Encoded:
    texts = _encode_strings([one.text for one in values], Site(Place(site.place.path), site.locate)).array
    return Encoded(JSON_VALUE.wrap_array(texts), Facts({Form(JSON, PYTHON): site.locate(0)}, len(values)))


def _after(convert: Callable[[Any], Any]) -> Encoder:
    def encoder(values: Sequence[Any], site: Site) -> Encoded:
        try:
            converted = list(map(convert, values))
        except Exception as error:
            raise site.place.refuse(str(error)) from None
        return encode(converted, site)

    return encoder


def _refuse(values: Sequence[Any], site: Site) -> Encoded:
    value = values[0]
    advice = (
        "sort it into a list" if isinstance(value, set | frozenset) else "convert it to plain values or bytes"
    )
    raise site.place.refuse(f"Arrow has no type for {type(value).__name__} ({reprlib.repr(value)}); {advice}")


_encode_unsigned = _built_by(functools.partial(leaves.packed, "Q"))
_encode_tensors = _after(tensors.torch_to_numpy)
_encode_pil_images = _after(images.store)

# The first that matches wins: a bool is an int, a datetime a date, and np.float64 a float.
_ENCODERS: list[tuple[Any, Encoder]] = [
    (type(None), _encode_nones),
    (bool, _built_by(functools.partial(leaves.packed, "?"))),
    (str, _encode_strings),
    ((bytes, bytearray), _encode_bytes),
    ((np.bool_, np.integer, np.floating, np.datetime64), _encode_numpy_scalars),
    (int, _encode_ints),
    (float, _built_by(functools.partial(leaves.packed, "d"))),
    ((list, tuple), _encode_lists),
    (audio.Clip, _after(audio.store)),
    (dict, _encode_dicts),
    (np.ndarray, _encode_arrays),
    (images.StoredImage, _encode_images),
    (audio.StoredAudio, _encode_audio),
    (StoredFile, _encode_files),
    (StoredJson, _encode_json),
    (datetime.datetime, _by_clock(leaves.datetimes)),
    (datetime.timedelta, _by_clock(leaves.durations)),
    (datetime.date, _built_by(lambda values: pa.array(values, pa.date32()))),
    (datetime.time, _built_by(leaves.times)),
    (decimal.Decimal, _built_by(leaves.decimals)),
    (uuid.UUID, _built_by(leaves.uuids)),
    (memoryview, _after(bytes)),
    (Mapping, _after(dict)),
    (pa.Scalar, _after(operator.methodcaller("as_py"))),
    ((pa.Array, pa.ChunkedArray), _after(operator.methodcaller("to_pylist"))),
    (Sequence, _after(list)),
]
_encode_missing = _after(lambda _: None)
_encode_array_subclass = _after(lambda value: value.tolist() if hasattr(value, "mask") else np.asarray(value))


def _is_missing(kind: type) -> bool:
    return kind.__name__ in ("NAType", "NaTType")  # pandas' spellings of None.


@functools.lru_cache(maxsize=1024)
def _encoder_for(kind: type) -> Encoder:
    if _is_missing(kind):
        return _encode_missing
    if issubclass(kind, np.ndarray) and kind is not np.ndarray:
        return _encode_array_subclass
    if tensors.is_torch_tensor(kind):
        return _encode_tensors
    if images.is_image(kind):
        return _encode_pil_images
    return next((encoder for base, encoder in _ENCODERS if issubclass(kind, base)), _refuse)
