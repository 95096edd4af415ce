"""Sort rows by the facts that each would show alone.

Facts are kept for many rows together, and stored values cannot give them back: a 1 beside a 0.5 has become 1.0.
So that any of the rows can be used again without the others, those with one sign share the facts of one of them.
"""

import bisect
import dataclasses
import datetime
import decimal
import uuid
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from .audio import StoredAudio
from .buffers import numpy_dtype, validity
from .columns import KEEP, ArrowColumn, OutputColumn, PassedColumn, PythonColumn
from .facts import OLD_COLUMN_ROW, PYTHON, Facts
from .images import StoredImage
from .intake import converter_for
from .kinds import ARRAY, DECIMAL, FLOAT, INT, JSON, LIST, NULL, STRUCT, is_plain_number, kind_of
from .leaves import clock_of
from .place import MAX_DEPTH, Place
from .resolve import MAX_EXACT_INT_IN_FLOAT

Sign = Callable[[Any], Hashable]

MANY = MAX_DEPTH + 4
"""Stands for a count of which only equality matters. It may fall by one at each depth, and not reach 0."""
_INT_EDGES = (-(2**63), -MAX_EXACT_INT_IN_FLOAT, 0, MAX_EXACT_INT_IN_FLOAT + 1, 2**63, 2**64)
_PLAIN = (bool, str, bytes, float, datetime.date, datetime.time, uuid.UUID)


def _range_of(number: int) -> int:
    """Integers in one range widen alike."""
    return bisect.bisect_right(_INT_EDGES, number)


def signs_of(column: OutputColumn, facts: Facts, place: Place, has_labels: bool) -> Iterable[Hashable] | None:
    """One for each value of a column that showed these facts. None if they are all alike."""
    if isinstance(column, PassedColumn):
        return None
    if place.is_declared and not has_labels:
        may_keep = isinstance(column, PythonColumn) and column.original is not None
        return [value is KEEP for value in column.values] if may_keep else None  # type: ignore[union-attr]
    if isinstance(column, ArrowColumn):
        if has_labels or facts.distinct or (facts.misfits and column.origin == PYTHON):
            return range(len(column))
        masks = [(validity(chunk), len(chunk)) for chunk in column.data.chunks if len(chunk)]
        if all(mask is None for mask, _ in masks):
            return None
        return [one for mask, count in masks for one in ([True] * count if mask is None else mask.tolist())]
    sign = _sign_for(facts, len(column), place, has_labels)
    with np.errstate(over="ignore"):
        return None if sign is None else list(map(sign, column.values))


def _sign_for(facts: Facts, slots: int, place: Place, has_labels: bool) -> Sign | None:
    """None where the facts show that the values are all alike, which spares a look at each."""
    kinds = {form.kind for form in facts.forms}
    is_by_value = has_labels or bool(facts.distinct)
    ranges = {_range_of(bound.value) for bound in (facts.lowest, facts.highest) if bound}
    if (
        len(facts.forms) <= 1
        and facts.count in (0, slots)
        and len(ranges) <= 1
        and not (is_by_value or facts.misfits or kinds & {LIST, STRUCT, DECIMAL})
    ):
        return None
    if converter_for(place):
        is_json = kinds <= {JSON, NULL}
        return lambda value: (value is None, value is KEEP) if is_json else object()
    item = facts.item and _sign_for(facts.item, facts.item_slots, place.item(), has_labels)
    fields = {
        name: _sign_for(one, facts.count, place.child(name), has_labels) for name, one in facts.fields.items()
    }
    expected = None if place.expected is None else place.expected.type

    def sign(value: Any) -> Any:
        if value is None or value is KEEP:
            return value
        kind = type(value)
        if kind in (list, tuple) and LIST in kinds and not (facts.misfits and place.expected_kind == ARRAY):
            items = tuple(dict.fromkeys(map(item, value))) if item else bool(value)
            return list, items, facts.misfits and len(value)
        if kind is dict and STRUCT in kinds:
            return dict, *((key, (inner := fields.get(key)) and inner(one)) for key, one in value.items())
        if kind is np.ndarray and value.ndim and value.dtype.kind != "O":
            return value.dtype, value.ndim, not value.size, facts.misfits and value.shape
        if kind is StoredImage:
            return kind, value.mode
        if kind is StoredAudio:
            return kind, value.settings, value.native
        if (form := _form_of(value)) is None:
            return object()  # Like no other.
        return kind, form, value if is_by_value else facts.misfits and _fit_of(value, expected)

    return sign


def _form_of(value: Any) -> Hashable:
    """What, beside its class, decides the type of a single value. None if that is not known."""
    if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        return _range_of(int(value))
    if isinstance(value, np.generic):
        return value.dtype.str
    if isinstance(value, datetime.datetime | datetime.timedelta):
        return clock_of(value)
    if isinstance(value, decimal.Decimal):
        return len(value.as_tuple().digits), value.as_tuple().exponent
    return () if isinstance(value, _PLAIN) else None


def _fit_of(value: Any, old: pa.DataType) -> Hashable:
    """The same for two values only if the overwritten type holds both exactly, or neither."""
    number = value.item() if isinstance(value, np.integer | np.floating) else value
    is_number = type(number) in (int, float)
    if not is_plain_number(old):
        return value if kind_of(old) not in (LIST, STRUCT, ARRAY) else None
    if not is_number or kind_of(old) not in (INT, FLOAT):
        return None
    dtype = numpy_dtype(old)
    if dtype.kind == "f":
        return number != number or dtype.type(number).item() == number
    return number % 1 == 0 and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def reduced(facts: Facts, slots: int, count: int) -> Facts:
    """The facts of `slots` values as those of `count`. They give the same schema."""
    own = count if facts.count == slots else facts.count and count - 1
    item_slots = facts.item_slots and MANY
    return dataclasses.replace(
        facts,
        count=own,
        item_slots=item_slots,
        item=facts.item
        and dataclasses.replace(reduced(facts.item, facts.item_slots, item_slots), position=(0, 0)),
        fields={name: reduced(one, facts.count, own) for name, one in facts.fields.items()},
    )


def repeated(facts: Facts, times: int) -> Facts:
    return dataclasses.replace(
        facts,
        count=facts.count * times,
        fields={name: repeated(one, times) for name, one in facts.fields.items()},
    )


def likeness_of(facts: Facts, slots: int, first_row: int, has_labels: bool) -> Hashable:
    """The same for facts that serve for each other, once they are `reduced` and start at the same row."""
    bounds = (bound.value for bound in (facts.lowest, facts.highest) if bound)
    return (
        tuple((form, row - first_row) for form, row in facts.forms.items()),
        facts.count == slots,
        facts.count > 0,
        facts.item_slots > 0,
        tuple(bounds if has_labels else map(_range_of, bounds)),
        facts.misfits,
        facts.distinct,
        facts.item and likeness_of(facts.item, facts.item_slots, first_row, has_labels),
        tuple(
            (
                name,
                row if row == OLD_COLUMN_ROW else row - first_row,
                place,
                likeness_of(one, facts.count, first_row, has_labels),
            )
            for name, one in facts.fields.items()
            for row, place in [one.position]
        ),
    )
