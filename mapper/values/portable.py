"""Types that pyarrow, `datasets`, Polars and DuckDB all read from Parquet, and the way back from them."""

import base64
import uuid
from collections.abc import Collection

import pyarrow as pa
from pyarrow import types

from . import buffers, tensors
from .conform import conform, rebuild
from .kinds import (
    ARRAY,
    DECIMAL,
    LIST,
    STRUCT,
    extension_name,
    is_json_text,
    is_large,
    is_list_view,
    is_plain_number,
    is_view,
    item_field,
    kind_of,
    plain_type,
    same_type,
    schema_from_bytes,
    schema_to_bytes,
    storage_type,
    with_fields,
)
from .place import Place

ORIGINALS_KEY = b"mapper.originals"
MAX_DECIMAL_DIGITS = 38
_PLACEHOLDER = pa.field("_empty", pa.bool_())


class NeedsPlainer(Exception):
    """The usual form would lose some values of a column, or be unreadable."""

    def __init__(self, column: str) -> None:
        self.column = column


def portable_schema(schema: pa.Schema, plainer: Collection[str]) -> pa.Schema:
    """It notes the fields that it has changed."""
    fields = [_portable(field, field.name in plainer) for field in schema]
    changed = [old for old, new in zip(schema, fields, strict=True) if not same_type(old.type, new.type)]
    note = {ORIGINALS_KEY: base64.b64encode(schema_to_bytes(pa.schema(changed)))} if changed else {}
    return pa.schema(fields, {**(schema.metadata or {}), **note} or None)


def original_schema(schema: pa.Schema) -> pa.Schema | None:
    """Another program may have changed a column and kept the note."""
    metadata = dict(schema.metadata or {})
    if (note := metadata.pop(ORIGINALS_KEY, None)) is None:
        return None
    originals = {field.name: field for field in schema_from_bytes(base64.b64decode(note))}

    def original(field: pa.Field) -> pa.Field:
        old = originals.get(field.name, field)
        forms = (_outline(_portable(old, is_plainer).type) for is_plainer in (False, True))
        # Runs and views are ways to lay values out, which were never kept.
        return _laid_out_plainly(old) if _outline(field.type) in forms else field

    return pa.schema(map(original, schema), metadata or None)


def _outline(type_: pa.DataType) -> object:
    """Without the details that Parquet changes, such as units of seconds."""
    if kind_of(type_) in (LIST, STRUCT, ARRAY) and type_.num_fields:
        is_struct = types.is_struct(type_)
        return [
            (type_.field(i).name * is_struct, _outline(type_.field(i).type)) for i in range(type_.num_fields)
        ]
    return type_ if is_plain_number(type_) else kind_of(type_)


def _laid_out_plainly(field: pa.Field) -> pa.Field:
    if types.is_run_end_encoded(field.type) or is_list_view(field.type):
        return field.with_type(plain_type(field.type))
    return with_fields(field, _laid_out_plainly)


def _is_nestable(tensor: pa.DataType) -> bool:
    return bool(extension_name(tensor)) and is_plain_number(tensors.element_type(tensor))


def _portable(field: pa.Field, is_plainer: bool) -> pa.Field:
    field = _laid_out_plainly(field)
    type_, kind = field.type, kind_of(field.type)
    if kind == ARRAY and _is_nestable(type_) and not is_plainer:
        element = tensors.element_type(type_)
        for _ in range(tensors.rank_of(type_)):
            element = pa.list_(element)
        return field.with_type(element)
    if kind == ARRAY and (extension_name(type_) or types.is_struct(type_)):
        return _portable(field.with_type(_untagged(storage_type(type_))), is_plainer=True)
    if extension_name(type_) == "arrow.uuid":
        return field.with_type(pa.string())
    if extension_name(type_) and not is_json_text(type_):
        return _portable(field.with_type(type_.storage_type), is_plainer)
    if types.is_map(type_) or (types.is_fixed_size_list(type_) and (is_plainer or not type_.list_size)):
        field = field.with_type((pa.large_list if is_large(type_) else pa.list_)(item_field(type_).type))
    elif kind == STRUCT and not type_.num_fields:
        return field.with_type(pa.struct([_PLACEHOLDER]))
    elif kind == DECIMAL and not types.is_dictionary(type_):
        scale = max(type_.scale, 0)
        digits = max(type_.precision - type_.scale, 0) + scale
        return field.with_type(pa.decimal128(digits, scale) if digits <= MAX_DECIMAL_DIGITS else pa.string())
    elif is_view(type_):
        return field.with_type(plain_type(type_))
    elif types.is_fixed_size_binary(type_):
        return field.with_type(pa.binary())
    elif types.is_date64(type_):
        return field.with_type(pa.date32())
    elif types.is_timestamp(type_) and (type_.tz or "").startswith(("+", "-")):
        return field.with_type(pa.timestamp(type_.unit, "UTC"))
    return with_fields(field, lambda child: _portable(child, is_plainer))


def _untagged(storage: pa.DataType) -> pa.DataType:
    if types.is_struct(storage):
        return pa.struct([(child.name, child.type) for child in storage])
    return storage


def to_portable(column: pa.Array, target: pa.Field) -> pa.Array:
    place = Place(target.name)

    def leaf(array: pa.Array, source: pa.DataType, wanted: pa.DataType) -> pa.Array | None:
        if types.is_fixed_size_list(wanted) and array.null_count:
            raise NeedsPlainer(target.name)  # pyarrow 25 writes these, and cannot read them.
        if extension_name(source) == "arrow.uuid":
            return pa.array([one and str(one) for one in array.to_pylist()], wanted)
        if kind_of(source) == DECIMAL and types.is_string(wanted):
            return pa.array([None if one is None else f"{one:f}" for one in array.to_pylist()], wanted)
        if kind_of(source) == ARRAY and _is_nestable(source) and _depth(wanted) == tensors.rank_of(source):
            arrays = (one for one in tensors.to_arrays(array, source) if one is not None)
            if not any(one.dtype == object or not all(one.shape[:-1]) for one in arrays):
                return conform(array, wanted, place)
            if tensors.rank_of(source) > 1:  # No list tells that an empty array has three columns.
                raise NeedsPlainer(target.name)
        if kind_of(source) == ARRAY and types.is_struct(wanted):
            return _struct_as(buffers.storage_of(array), wanted, place)
        if extension_name(source) and not extension_name(wanted):
            return rebuild(array.storage, source.storage_type, wanted, leaf, place)
        return None

    return rebuild(column, column.type, target.type, leaf, place)


def from_portable(column: pa.Array, target: pa.Field) -> pa.Array:
    place = Place(target.name)

    def leaf(array: pa.Array, source: pa.DataType, wanted: pa.DataType) -> pa.Array | None:
        if extension_name(wanted) == "arrow.uuid":
            return pa.array([one and uuid.UUID(one).bytes for one in array.to_pylist()], wanted)
        if kind_of(wanted) == DECIMAL and types.is_string(source):
            return array.cast(wanted)
        is_nested = (
            kind_of(wanted) == ARRAY
            and _is_nestable(wanted)
            and _depth(source) == tensors.rank_of(wanted) > 1
        )
        if kind_of(wanted) == ARRAY and types.is_struct(source):
            stored = _struct_as(array, storage_type(wanted), place)
            return wanted.wrap_array(stored) if extension_name(wanted) else stored
        if extension_name(wanted) and not extension_name(source) and not is_nested and not _is_ragged(wanted):
            return wanted.wrap_array(rebuild(array, source, wanted.storage_type, leaf, place))
        return None

    return rebuild(column, column.type, target.type, leaf, place)


def _is_ragged(type_: pa.DataType) -> bool:
    return kind_of(type_) == ARRAY and bool(types.is_struct(storage_type(type_)))


def _depth(type_: pa.DataType) -> int:
    return 1 + _depth(type_.value_type) if types.is_list(type_) else 0


def _struct_as(array: pa.Array, target: pa.DataType, place: Place) -> pa.Array:
    """A tensor's elements and shape, under tags or without."""
    children = [
        conform(child, field.type, place) for child, field in zip(array.flatten(), target, strict=True)
    ]
    return buffers.make_struct(target, len(array), children, buffers.validity(array))
