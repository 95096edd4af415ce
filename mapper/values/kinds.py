"""Sort Arrow types into kinds. Values may change type within a kind, and almost never across."""

import functools
from collections.abc import Callable

import pyarrow as pa
from pyarrow import types

# Tags sit on a child field, where they travel with the type into lists, structs and other tools.
ARRAY_TAG = b"mapper.array"
SHAPED_TAG = b"mapper.shaped"
IMAGE_TAG = b"mapper.image"
MODE_TAG = b"mapper.mode"
AUDIO_TAG = b"mapper.audio"
FILE_TAG = b"mapper.file"
THEIR_AUDIO_TAG = b"mapper.hf_audio"
"""Makes no kind: it tells only how a struct is read."""
# These two types have no child, so their tags sit on their own field.
JSON_TAG = b"mapper.json"
LABELS_TAG = b"mapper.labels"

JSON_VALUE = pa.opaque(pa.string(), "json", "mapper")
"""What `tagged_fields` makes of a `Json` field, so that its type alone tells it from text. Never stored."""
FIXED_TENSOR = "arrow.fixed_shape_tensor"
VARIABLE_TENSOR = "arrow.variable_shape_tensor"
MAX_SMALL_OFFSET = 2**31 - 1

NULL, BOOL, INT, FLOAT, DECIMAL, STRING, BYTES = "null", "bool", "int", "float", "decimal", "string", "bytes"
DATE, TIME, DURATION, NAIVE, AWARE = "date", "time", "duration", "naive datetime", "aware datetime"
LIST, STRUCT, ARRAY, IMAGE, JSON, OTHER = "list", "struct", "array", "image", "json", "other"
AUDIO, FILE = "audio", "file"
MEDIA = (IMAGE, AUDIO, FILE)
MEDIA_KEYS = frozenset({"bytes", "path"})
NUMBERS = (BOOL, INT, FLOAT)
CONTAINERS = (LIST, STRUCT, ARRAY, *MEDIA, JSON, OTHER)

_KINDS_OF_TYPES = {
    NULL: [pa.null()],
    BOOL: [pa.bool_()],
    INT: [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)],
    FLOAT: [pa.float16(), pa.float32(), pa.float64()],
    DECIMAL: [pa.decimal32(1), pa.decimal64(1), pa.decimal128(1), pa.decimal256(1)],
    STRING: [pa.string(), pa.large_string(), pa.string_view()],
    BYTES: [pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1)],
    DATE: [pa.date32(), pa.date64()],
    TIME: [pa.time32("s"), pa.time64("us")],
    DURATION: [pa.duration("s")],
    NAIVE: [pa.timestamp("s")],
    LIST: [
        *(make(pa.null()) for make in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)),
        pa.list_(pa.null(), 1),
        pa.map_(pa.int8(), pa.null()),
    ],
    STRUCT: [pa.struct([])],
}
_KIND_BY_ID = {example.id: kind for kind, examples in _KINDS_OF_TYPES.items() for example in examples}
_KIND_BY_TAG = {IMAGE_TAG: IMAGE, AUDIO_TAG: AUDIO, FILE_TAG: FILE, SHAPED_TAG: ARRAY}
_WITHOUT_PARAMETERS = {
    example.id: example for kind in (NULL, *NUMBERS, STRING, DATE) for example in _KINDS_OF_TYPES[kind]
}


def kind_of(type_: pa.DataType) -> str:
    kind = _KIND_BY_ID.get(type_.id, OTHER)
    if kind == NAIVE and type_.tz:
        return AWARE
    if kind == LIST and types.is_large_list(type_) and ARRAY_TAG in (type_.value_field.metadata or ()):
        return ARRAY
    if kind == STRUCT and type_.num_fields and (tags := type_.field(0).metadata):
        return next((tagged for tag, tagged in _KIND_BY_TAG.items() if tag in tags), STRUCT)
    if kind == OTHER and extension_name(type_) in (FIXED_TENSOR, VARIABLE_TENSOR):
        return ARRAY
    if kind == OTHER and type_ == JSON_VALUE:
        return JSON
    if kind == OTHER and is_encoded(type_) and kind_of(type_.value_type) not in CONTAINERS:
        return kind_of(type_.value_type)
    return kind


def extension_name(type_: pa.DataType) -> str | None:
    return type_.extension_name if isinstance(type_, pa.BaseExtensionType) else None


def storage_type(type_: pa.DataType) -> pa.DataType:
    return type_.storage_type if extension_name(type_) else type_


def storage_schema(schema: pa.Schema) -> pa.Schema:
    """Without extension types or metadata."""
    return pa.schema(map(storage_field, schema))


def storage_field(field: pa.Field) -> pa.Field:
    return with_fields(pa.field(field.name, storage_type(field.type)), storage_field)


def is_encoded(type_: pa.DataType) -> bool:
    return bool(types.is_dictionary(type_) or types.is_run_end_encoded(type_))


def is_view(type_: pa.DataType) -> bool:
    return bool(types.is_string_view(type_) or types.is_binary_view(type_))


def is_list_view(type_: pa.DataType) -> bool:
    return bool(types.is_list_view(type_) or types.is_large_list_view(type_))


def is_large(type_: pa.DataType) -> bool:
    checks = (types.is_large_list, types.is_large_list_view, types.is_large_string, types.is_large_binary)
    return any(check(type_) for check in checks)


def is_plain_number(type_: pa.DataType) -> bool:
    return _KIND_BY_ID.get(type_.id) in NUMBERS


def item_field(list_type: pa.DataType) -> pa.Field:
    """For a map, the field of its key-value entries."""
    return list_type.field(0)


def with_item(list_type: pa.DataType, item: pa.Field) -> pa.DataType:
    """The same sort of list, of other items."""
    if types.is_map(list_type):
        key, value = item.type
        return pa.map_(key.with_nullable(False), value, list_type.keys_sorted)
    if types.is_fixed_size_list(list_type):
        return pa.list_(item, list_type.list_size)
    if is_list_view(list_type):
        return pa.large_list_view(item) if is_large(list_type) else pa.list_view(item)
    return pa.large_list(item) if is_large(list_type) else pa.list_(item)


def inner_fields(type_: pa.DataType) -> list[pa.Field]:
    """Of a list or a struct."""
    return (
        [type_.field(index) for index in range(type_.num_fields)] if kind_of(type_) in (LIST, STRUCT) else []
    )


def with_fields(field: pa.Field, change: Callable[[pa.Field], pa.Field]) -> pa.Field:
    """With each of its inner fields changed."""
    old = inner_fields(field.type)
    new = list(map(change, old))
    if all(one.equals(other, check_metadata=True) for one, other in zip(old, new, strict=True)):
        return field
    return field.with_type(with_item(field.type, *new) if kind_of(field.type) == LIST else pa.struct(new))


def contains(type_: pa.DataType, test: Callable[[pa.DataType], bool]) -> bool:
    if test(type_):
        return True
    if type_.id in _WITHOUT_PARAMETERS:
        return False
    if extension_name(type_):
        return contains(type_.storage_type, test)
    return any(contains(type_.field(index).type, test) for index in range(type_.num_fields))


def is_json_text(type_: pa.DataType) -> bool:
    return extension_name(type_) == "arrow.json"


def has_json(type_: pa.DataType) -> bool:
    return contains(type_, lambda one: kind_of(one) == JSON)


def without_view_dictionaries(field: pa.Field) -> pa.Field:
    """Polars makes its categories so, and Arrow can do next to nothing with them."""
    type_ = field.type
    if types.is_dictionary(type_) and is_view(type_.value_type):
        return field.with_type(pa.dictionary(type_.index_type, plain_type(type_.value_type), type_.ordered))
    return with_fields(field, without_view_dictionaries) if type_.num_fields else field


def is_bytes_and_path(type_: pa.DataType) -> bool:
    return bool(types.is_struct(type_) and type_.num_fields == 2 and set(type_.names) == MEDIA_KEYS)


def is_their_audio(type_: pa.DataType) -> bool:
    return bool(is_bytes_and_path(type_) and THEIR_AUDIO_TAG in (type_.field(0).metadata or ()))


def is_media(type_: pa.DataType) -> bool:
    return kind_of(type_) in MEDIA or is_their_audio(type_)


def has_media(type_: pa.DataType) -> bool:
    return contains(type_, is_media)


def opens_files(type_: pa.DataType) -> bool:
    """Whether handing a value out reads or decodes a file."""
    return contains(type_, lambda one: kind_of(one) in MEDIA)


def plain_type(type_: pa.DataType) -> pa.DataType:
    """The type without dictionaries, runs and views, which Arrow cannot always join or reorder."""
    kind = kind_of(type_)
    if kind == LIST:
        item = item_field(type_)
        item = item.with_type(plain_type(item.type))
        return pa.large_list(item) if is_list_view(type_) else with_item(type_, item)
    if kind == STRUCT:
        return pa.struct([field.with_type(plain_type(field.type)) for field in type_])
    if is_view(type_):
        return pa.large_string() if kind == STRING else pa.large_binary()
    return plain_type(type_.value_type) if is_encoded(type_) and kind != OTHER else type_


def same_type(first: pa.DataType, second: pa.DataType) -> bool:
    """Unlike `==`, tells a tagged type from a plain one."""
    return bool(first.equals(second, check_metadata=True))


def schema_to_bytes(schema: pa.Schema) -> bytes:
    return bytes(schema.serialize())


def schema_from_bytes(data: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(data))


def field_to_bytes(field: pa.Field) -> bytes:
    if (type_id := field.type.id) in _WITHOUT_PARAMETERS and field.metadata is None:
        return _simple_field_bytes(type_id, field.nullable)
    return schema_to_bytes(pa.schema([field.with_name("")]))


@functools.cache
def _simple_field_bytes(type_id: int, nullable: bool) -> bytes:
    return schema_to_bytes(pa.schema([pa.field("", _WITHOUT_PARAMETERS[type_id], nullable)]))


@functools.lru_cache(maxsize=4096)
def field_from_bytes(data: bytes) -> pa.Field:
    return schema_from_bytes(data).field(0)
