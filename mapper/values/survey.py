"""Read the facts off an Arrow array."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from . import casts
from .buffers import Lengths, list_parts, numbers_of, validity
from .facts import INPUT, MAX_DISTINCT, Bound, Facts, Form, capped
from .kinds import CONTAINERS, INT, LIST, NULL, STRUCT, is_encoded, item_field, kind_of
from .place import Locate, Place


def survey(array: pa.Array, field: pa.Field, origin: str, place: Place, locate: Locate) -> Facts:
    """`field` describes the array, and may carry tags that the array's own type lacks."""
    kind = kind_of(field.type)
    if types.is_run_end_encoded(field.type) and kind not in CONTAINERS:
        array = casts.decoded(array)
    count = len(array) - array.null_count
    if not count:
        return Facts({Form.of(NULL, origin, field): locate(0)})
    valid = validity(array)
    first_row = locate(0 if valid is None else int(valid.argmax()))
    facts = Facts({Form.of(kind, origin, field): first_row}, count)
    if kind == LIST:
        lengths, items = list_parts(array)
        note_lengths(facts, lengths if valid is None else lengths[valid], place)
        item = item_field(field.type)
        facts.item = survey(items, item, origin, place.item(), locate_items(lengths, locate))
    elif kind == STRUCT:
        children = array.flatten() if array.null_count else map(array.field, range(field.type.num_fields))
        for index, (child, child_field) in enumerate(zip(children, field.type, strict=True)):
            name = child_field.name
            facts.fields[name] = survey(child, child_field, origin, place.child(name), locate)
            facts.fields[name].position = (first_row, index)
    elif kind not in CONTAINERS:
        _note_values(facts, array, origin, place, locate)
    return facts


def locate_items(lengths: Lengths, locate: Locate) -> Locate:
    def locate_item(index: int) -> int:
        owner = int(np.searchsorted(np.cumsum(lengths), index, side="right"))
        return locate(min(owner, len(lengths) - 1))

    return locate_item


def note_lengths(facts: Facts, lengths: Lengths, place: Place) -> None:
    facts.item_slots = int(lengths.sum())
    if place.expected is not None and types.is_fixed_size_list(place.expected.type):
        facts.misfits = bool((lengths != place.expected.type.list_size).any())


def _note_values(facts: Facts, array: pa.Array, origin: str, place: Place, locate: Locate) -> None:
    if kind_of(array.type) == INT:
        _note_bounds(facts, casts.decoded(array) if is_encoded(array.type) else array, locate)
    if place.expected is None or place.is_declared:
        return
    expected = place.expected.type
    if origin != INPUT and array.type != expected:
        facts.misfits = not casts.fits_exactly(array, expected)
    if types.is_dictionary(expected) and casts.dictionary_capacity(expected) < MAX_DISTINCT:
        values = casts.decoded(array.unique()).drop_null()[:MAX_DISTINCT].to_pylist()
        facts.distinct = capped(map(repr, values))


def _note_bounds(facts: Facts, array: pa.Array, locate: Locate) -> None:
    numbers, valid = numbers_of(array), validity(array)
    if valid is not None:
        if not valid.any():
            return
        numbers = np.where(valid, numbers, numbers[valid.argmax()])
    for name, index in (("lowest", int(numbers.argmin())), ("highest", int(numbers.argmax()))):
        row = locate(index if valid is None else max(index, int(valid.argmax())))
        setattr(facts, name, Bound(int(numbers[index]), row))
