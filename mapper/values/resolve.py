"""Choose the one type that holds every value that the facts describe, or say which two cannot meet."""

from collections.abc import Hashable, Sequence

import pyarrow as pa
from pyarrow import types

from ..errors import SchemaError
from . import audio, tensors
from .casts import dictionary_capacity
from .facts import INPUT, PYTHON, TYPED, Facts, Form
from .images import IMAGE_TYPE
from .kinds import (
    ARRAY,
    AUDIO,
    AWARE,
    BYTES,
    DATE,
    DECIMAL,
    DURATION,
    FILE,
    FLOAT,
    IMAGE,
    INT,
    JSON,
    JSON_VALUE,
    LIST,
    MEDIA,
    MEDIA_KEYS,
    NAIVE,
    NULL,
    OTHER,
    STRING,
    STRUCT,
    TIME,
    is_large,
    is_their_audio,
    item_field,
    kind_of,
    plain_type,
    same_type,
    with_item,
)
from .media import FILE_TYPE
from .place import Place

MAX_EXACT_INT_IN_FLOAT = 2**53
MAX_COLUMNS = 20_000
MAX_FIELDS = 2_000
_UNITS = ("s", "ms", "us", "ns")


class Conflict(SchemaError):
    """Two values cannot share a type."""

    def __init__(self, finding: str, advice: str = "", rows: tuple[int, int] = (0, 0)) -> None:
        super().__init__(f"{finding} {advice}".strip())
        self.finding = finding
        self.rows = rows


class TooWide(Conflict):
    """No row in particular is at fault."""


def resolve(name: str, facts: Facts, place: Place, slots: int) -> pa.Field:
    """The field for `slots` values, of which the facts count those that are not null."""
    if place.expected is not None and place.is_declared:
        return place.expected
    type_ = resolve_type(facts, place)
    typed = (form.field for form in _in_row_order(facts) if form.origin == TYPED and form.field_bytes)
    field = next((one for one in typed if same_type(one.type, type_)), pa.field("", type_))
    if place.expected is not None and same_type(place.expected.type, type_):
        field = place.expected.with_metadata(field.metadata) if field.metadata else place.expected
    return field.with_name(name).with_nullable(field.nullable or facts.count < slots)


def resolve_type(facts: Facts, place: Place) -> pa.DataType:
    expected = None if place.expected is None else place.expected.type
    everything = _in_row_order(facts)
    if expected is not None and (place.is_declared or all(form.origin == INPUT for form in everything)):
        return expected
    forms = [form for form in everything if form.kind != NULL]
    if not forms:
        fallback = pa.null() if expected is None else expected
        return next((form.type for form in everything if form.origin == TYPED), fallback)
    if all(form.origin != PYTHON and form.kind != ARRAY for form in forms) and _share_type(forms):
        return forms[0].type
    kinds = {form.kind for form in forms}
    if ARRAY in kinds and kinds <= {ARRAY, LIST}:
        return _resolve_arrays(facts, forms, place)
    is_file = place.expected_kind == IMAGE or facts.fields.keys() <= MEDIA_KEYS
    if place.expected_kind in MEDIA and kinds == {STRUCT, place.expected_kind} and is_file:
        return expected
    if AUDIO in kinds and all(
        form.field_bytes and (form.kind == AUDIO or is_their_audio(form.type)) for form in forms
    ):
        return _resolve_audio(facts, forms, place)
    if len(kinds) > 1 and kinds != {INT, FLOAT}:
        first = forms[0]
        others = [form for form in forms if form.kind != first.kind]
        clashing = [form for form in others if {form.kind, first.kind} != {INT, FLOAT}]
        raise _conflict(facts, place, first, clashing[0])
    kind = FLOAT if len(kinds) > 1 else forms[0].kind
    if kind == LIST:
        return _resolve_list(facts, forms, place)
    if kind == STRUCT:
        return _resolve_struct(facts, forms, place)
    if kind == JSON:
        return JSON_VALUE
    if kind == FILE:
        return FILE_TYPE
    if kind == IMAGE:
        if facts.misfits and (kept := [form for form in forms if form.origin == INPUT]):
            raise Conflict(
                f"column {place.path!r} is read in one image mode, which row {facts.forms[kept[0]]} keeps, but the "
                "function returned an image of another.",
                "Convert every image, or declare the column's mode with schema=.",
            )
        return expected if place.expected_kind == IMAGE and not facts.misfits else IMAGE_TYPE
    if expected is not None and _keeps_old_type(facts, forms, kind, expected):
        return expected
    return _widen(facts, forms, kind, place)


def outline(facts: Facts, slots: int) -> Hashable:
    """All that `resolve` reads of the facts. Unlike them, it seldom changes as rows are added."""
    return (
        tuple(facts.forms.items()),
        facts.count < slots,
        facts.item_slots > 0,
        tuple(
            one for one in (facts.lowest, facts.highest) if one and abs(one.value) > MAX_EXACT_INT_IN_FLOAT
        ),
        facts.lowest is None,
        facts.misfits,
        len(facts.distinct),
        facts.position,
        facts.item and outline(facts.item, facts.item_slots),
        tuple((name, outline(one, facts.count)) for name, one in facts.fields.items()),
    )


def check_width(field_count: int, place: Place) -> None:
    """Keys that are data, such as ids, would make every row as wide as all the rows together."""
    if field_count > (limit := MAX_FIELDS if place.path else MAX_COLUMNS):
        subject = f"column {place.path!r} has" if place.path else "the rows have"
        raise TooWide(
            f"{subject} more than {limit:,} different keys.",
            "Where keys are data, give a list of pairs, or declare a pa.map_ in schema=.",
        )


def _in_row_order(facts: Facts) -> list[Form]:
    return sorted(facts.forms, key=lambda form: (facts.forms[form], form))


def _share_type(forms: Sequence[Form]) -> bool:
    return all(same_type(form.field.type, forms[0].field.type) for form in forms)


def _keeps_old_type(facts: Facts, forms: list[Form], kind: str, old: pa.DataType) -> bool:
    if facts.misfits or kind != kind_of(old) or kind == OTHER:
        return False
    if types.is_dictionary(old) and len(facts.distinct) > dictionary_capacity(old):
        return False
    if kind == AWARE and any(plain_type(form.type).tz != plain_type(old).tz for form in forms):
        return False
    return all(form.type == old for form in forms if form.origin == TYPED)


def _widen(facts: Facts, forms: list[Form], kind: str, place: Place) -> pa.DataType:
    all_types = [plain_type(form.type) for form in forms]
    if types.is_dictionary(forms[0].field.type) and forms[0].origin == PYTHON and _share_type(forms):
        return forms[0].type  # pandas' categories.
    if kind == INT:
        return _widen_ints(facts, all_types, place)
    if kind == FLOAT:
        return _widen_floats(facts, forms, place)
    if all(one == all_types[0] for one in all_types):
        return all_types[0]
    if kind in (STRING, BYTES):
        return pa.type_for_alias(
            "large_" * any(map(is_large, all_types)) + ("string" if kind == STRING else "binary")
        )
    if kind == DATE:
        return pa.date64()
    if kind == DECIMAL:
        scale = max(one.scale for one in all_types)
        precision = scale + max(one.precision - one.scale for one in all_types)
        if precision <= 76:
            return decimal_type(precision, scale)
    if kind in (TIME, DURATION, NAIVE, AWARE):
        unit = max((one.unit for one in all_types), key=_UNITS.index)
        if kind == TIME:
            return pa.time64(unit) if unit in ("us", "ns") else pa.time32(unit)
        if kind == DURATION:
            return pa.duration(unit)
        zones = {one.tz for one in all_types}
        return pa.timestamp(unit, zones.pop() if len(zones) == 1 else "UTC")
    raise _conflict(facts, place, forms[0], next(form for form in forms if form.type != forms[0].type))


def decimal_type(precision: int, scale: int) -> pa.DataType:
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def _widen_ints(facts: Facts, all_types: list[pa.DataType], place: Place) -> pa.DataType:
    lowest, highest = facts.lowest, facts.highest
    if lowest is None or highest is None:
        return all_types[0]
    for bound in (lowest, highest):
        if not -(2**63) <= bound.value < 2**64:
            raise place.refuse(f"{bound.value} needs more than 64 bits. Return it as a string or a Decimal")
    if all(one == all_types[0] for one in all_types):
        return all_types[0]
    if highest.value < 2**63:
        return pa.int64()
    if lowest.value >= 0:
        return pa.uint64()
    raise _clash(place, (f"int64 ({lowest.value})", lowest.row), (f"uint64 ({highest.value})", highest.row))


def _widen_floats(facts: Facts, forms: list[Form], place: Place) -> pa.DataType:
    floats = [form for form in forms if form.kind == FLOAT]
    for bound in filter(None, (facts.lowest, facts.highest)):
        if abs(bound.value) > MAX_EXACT_INT_IN_FLOAT:
            too_large = f"int64 ({bound.value}, beyond what a float holds exactly)"
            raise _clash(place, (too_large, bound.row), (_describe(floats[0]), facts.forms[floats[0]]))
    if len(floats) < len(forms):
        return pa.float64()
    return max((plain_type(form.type) for form in floats), key=lambda one: one.bit_width)


def _resolve_list(facts: Facts, forms: list[Form], place: Place) -> pa.DataType:
    item_facts, item_place = facts.item or Facts(), place.item()
    item_name = "item" if item_place.expected is None else item_place.expected.name
    item = resolve(item_name, item_facts, item_place, facts.item_slots)
    known = [form.field.type for form in forms if form.field_bytes]
    if place.expected is not None and place.expected_kind == LIST and not facts.misfits:
        old = place.expected.type
        holds_items = not types.is_map(old) or _are_map_entries(item, item_facts, facts.item_slots)
        if holds_items and all(one.id == old.id for one in known):
            return old if item.equals(item_field(old), check_metadata=True) else with_item(old, item)
    return pa.large_list(item) if any(map(is_large, known)) else pa.list_(item)


def _are_map_entries(item: pa.Field, facts: Facts, slots: int) -> bool:
    if kind_of(item.type) != STRUCT or [field.name for field in item.type] != ["key", "value"]:
        return False
    return not slots or facts.fields["key"].count == slots


def _resolve_struct(facts: Facts, forms: list[Form], place: Place) -> pa.DataType:
    check_width(len(facts.fields), place)
    old_names = []
    if place.expected is not None and place.expected_kind in (STRUCT, *MEDIA):
        old_names = [field.name for field in place.expected.type]
    if place.expected_kind in MEDIA and not facts.fields.keys() <= MEDIA_KEYS:
        place = Place(
            place.path, depth=place.depth
        )  # Or else it would read as a file, without its other keys.
    names = [name for name in old_names if name in facts.fields]
    names += sorted(facts.fields.keys() - set(names), key=lambda name: (facts.fields[name].position, name))
    return pa.struct([resolve(name, facts.fields[name], place.child(name), facts.count) for name in names])


def _resolve_audio(facts: Facts, forms: list[Form], place: Place) -> pa.DataType:
    fits_old = (
        place.expected_kind == AUDIO and not facts.misfits and all(form.origin != TYPED for form in forms)
    )
    if place.expected is not None and fits_old:
        return place.expected.type
    by_settings = {audio.settings_of(form.type): form for form in reversed(forms)}
    if len(by_settings) > 1:
        (first, first_form), (second, second_form) = list(by_settings.items())[:2]
        raise Conflict(
            f"column {place.path!r} has audio that is read as Audio{tuple(first)} at row {facts.forms[first_form]} "
            f"and as Audio{tuple(second)} at row {facts.forms[second_form]}.",
            "Declare one mapper.Audio for it, with schema= or cast_column.",
            (facts.forms[first_form], facts.forms[second_form]),
        )
    return audio.audio_type(*by_settings)


def _resolve_arrays(facts: Facts, forms: list[Form], place: Place) -> pa.DataType:
    arrays = [form for form in forms if form.kind == ARRAY]
    full = [form for form in arrays if not form.is_empty]
    # An empty array takes its neighbours' dtype, and their rank too unless it has a shape of its own.
    shaped = [form for form in arrays if not form.is_empty or tensors.rank_of(form.type) > 1]
    leader = (full or shaped or arrays)[0]
    name, rank = tensors.dtype_name_of(leader.type), tensors.rank_of(leader.type)
    for form in shaped:
        if tensors.rank_of(form.type) != rank or (form in full and tensors.dtype_name_of(form.type) != name):
            raise _conflict(facts, place, leader, form)
    natural = leader.type if name == "object" else tensors.array_type(name, rank)
    old = None if place.expected is None else place.expected.type
    if facts.item_slots:
        lists = [form for form in forms if form.kind == LIST]
        # Under the "numpy" format a list column is given as arrays, and some rows may be left as they are.
        if all(form.origin == INPUT for form in lists) and not facts.misfits and _nests(old, natural, rank):
            return old
        is_kept = all(form.origin == INPUT or form.type == old for form in arrays)
        if (
            place.expected_kind == ARRAY
            and is_kept
            and all(form.origin == PYTHON for form in lists)
            and not facts.misfits
        ):
            return old
        raise _conflict(facts, place, leader, lists[0])
    fits_old = place.expected_kind == ARRAY and not facts.misfits
    if fits_old and (not full or tensors.dtype_name_of(old) == name):
        return old
    return leader.type if len(forms) == len(arrays) and _share_type(arrays) else natural


def _nests(list_type: pa.DataType, array_type: pa.DataType, rank: int) -> bool:
    for _ in range(rank):
        if kind_of(list_type) != LIST:
            return False
        list_type = item_field(list_type).type
    return bool(list_type == tensors.element_type(array_type))


def _describe(form: Form) -> str:
    if form.kind == ARRAY:
        return f"a {tensors.rank_of(form.type)}-D {tensors.dtype_name_of(form.type)} array"
    return str(form.type) if form.field_bytes and form.kind not in (*MEDIA, JSON) else form.kind


def _conflict(facts: Facts, place: Place, first: Form, second: Form) -> Conflict:
    return _clash(place, (_describe(first), facts.forms[first]), (_describe(second), facts.forms[second]))


def _clash(place: Place, *witnesses: tuple[str, int]) -> Conflict:
    (first, first_row), (second, second_row) = sorted(witnesses, key=lambda witness: witness[1])
    return Conflict(
        f"column {place.path!r} has {first} at row {first_row} and {second} at row {second_row}, and no type "
        "holds both unchanged.",
        "Make the function return one type, or declare one with schema=, such as mapper.Json().",
        (first_row, second_row),
    )
