"""Convert an Arrow array to a given type, or refuse: no field is dropped and no value is altered."""

import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from . import buffers, casts, tensors
from .kinds import (
    ARRAY,
    BYTES,
    CONTAINERS,
    JSON,
    LIST,
    MEDIA,
    OTHER,
    STRUCT,
    extension_name,
    is_plain_number,
    item_field,
    kind_of,
    opens_files,
    same_type,
)
from .media import StoredMedia, bytes_of, rewritten
from .pickled import PICKLED_TYPE, pickled
from .place import Place, Unstorable


def conform_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return conform_columns(columns, batch.num_rows, schema)


def conform_columns(columns: dict[str, pa.Array], count: int, schema: pa.Schema) -> pa.RecordBatch:
    arrays = []
    for field in schema:
        place = Place(field.name)
        array = columns.get(field.name)
        array = buffers.nulls(count, field.type) if array is None else conform(array, field.type, place)
        _check_nulls(array.null_count, field, place)
        arrays.append(array)
    return buffers.make_batch(schema, count, arrays)


def conform(array: pa.Array, target: pa.DataType, place: Place) -> pa.Array:
    if same_type(array.type, target) or (array.type == target and not _tags_differ(array.type, target)):
        return array
    source_kind, target_kind = kind_of(array.type), kind_of(target)
    if array.null_count == len(array):
        return buffers.nulls(len(array), target)
    if target == PICKLED_TYPE:
        return pickled(array.to_pylist())
    if target_kind == ARRAY and source_kind in (ARRAY, LIST):
        return _to_tensors(array, target, place)
    if target_kind == LIST and source_kind in (ARRAY, LIST):
        return _to_list(array if source_kind == LIST else _tensors_as_lists(array, place), target, place)
    if source_kind in MEDIA and target_kind == STRUCT:
        array = rewritten(array, StoredMedia.unpinned)  # A plain struct holds no reference.
    if source_kind in MEDIA and target_kind == BYTES:
        return conform(bytes_of(rewritten(array, lambda one: (one.contents(), None))), target, place)
    if {source_kind, target_kind} <= {STRUCT, *MEDIA}:
        return _to_struct(array, target, place)
    if source_kind in (JSON, OTHER) and extension_name(array.type):
        return conform(array.storage, target, place)
    if target_kind in (JSON, OTHER) and extension_name(target):
        return target.wrap_array(conform(array, target.storage_type, place))
    if source_kind in CONTAINERS or target_kind in CONTAINERS:
        raise _refusal(array, target, place)
    try:
        return casts.cast(array, target)
    except casts.Inexact:
        raise _refusal(array, target, place) from None


Leaf = Callable[[pa.Array, pa.DataType, pa.DataType], pa.Array | None]


def rebuild(array: pa.Array, source: pa.DataType, target: pa.DataType, leaf: Leaf, place: Place) -> pa.Array:
    """As `conform`, but `leaf` has the first say at every depth. `source` is the array's type, perhaps with tags."""
    if (done := leaf(array, source, target)) is not None:
        return done
    valid = buffers.validity(array) if kind_of(source) in (LIST, STRUCT) else None
    if kind_of(source) == kind_of(target) == LIST:
        lengths, items = buffers.list_parts(array)
        items = rebuild(items, item_field(source).type, item_field(target).type, leaf, place.item())
        return buffers.make_list(target, lengths, items, valid)
    if kind_of(source) == kind_of(target) == STRUCT:
        found = {
            field.name: (child, field.type) for field, child in zip(source, array.flatten(), strict=True)
        }
        children = [
            rebuild(*found[field.name], field.type, leaf, place.child(field.name))
            if field.name in found
            else buffers.nulls(len(array), field.type)
            for field in target
        ]
        return buffers.make_struct(target, len(array), children, valid)
    return conform(array, target, place)


def _tags_differ(source: pa.DataType, target: pa.DataType) -> bool:
    if opens_files(source) and not opens_files(target):
        return True
    both_arrays = kind_of(source) == kind_of(target) == ARRAY
    return both_arrays and tensors.dtype_name_of(source) != tensors.dtype_name_of(target)


def _refusal(array: pa.Array, target: pa.DataType, place: Place) -> Unstorable:
    shown = f"{reprlib.repr(array[0].as_py())} ({array.type})" if len(array) == 1 else f"a {array.type} value"
    return place.refuse(
        f"{shown} does not fit {target} exactly. Convert it in the function, or change schema="
    )


def _check_nulls(null_count: int, field: pa.Field, place: Place) -> None:
    if null_count > 0 and not field.nullable:
        raise place.refuse("it is missing or None, and its field is not nullable")


def _to_list(array: pa.Array, target: pa.DataType, place: Place) -> pa.Array:
    lengths, items = buffers.list_parts(array)
    valid = buffers.validity(array)
    if types.is_fixed_size_list(target):
        present = lengths if valid is None else lengths[valid]
        if (wrong := present[present != target.list_size]).size:
            raise place.refuse(f"a list of {wrong[0]} does not fit {target}")
    item = item_field(target)
    _check_nulls(items.null_count, item, place.item())
    return buffers.make_list(target, lengths, conform(items, item.type, place.item()), valid)


def _to_struct(array: pa.Array, target: pa.DataType, place: Place) -> pa.Array:
    children = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    conformed = []
    for field in target:
        child = children.pop(field.name, None)
        child = buffers.nulls(len(array), pa.null()) if child is None else child
        _check_nulls(child.null_count - array.null_count, field, place.child(field.name))
        conformed.append(conform(child, field.type, place.child(field.name)))
    for name, child in children.items():
        if child.null_count < len(child):
            raise place.refuse(f"its key {name!r} is not in {target}. Add it to schema=, or drop it")
    return buffers.make_struct(target, len(array), conformed, buffers.validity(array))


def _to_tensors(array: pa.Array, target: pa.DataType, place: Place) -> pa.Array:
    valid = buffers.validity(array)
    if kind_of(array.type) == ARRAY:
        arrays = [one for one in tensors.to_arrays(array, array.type) if one is not None]
    else:
        shapes, elements = _flattened(array, target, place)
        shapes = shapes if valid is None else shapes[valid]
        if tensors.takes_as_they_lie(target, shapes):
            column = tensors.assemble(target, shapes, elements)
            return column if valid is None else buffers.spread(column, valid)
        flat = np.array(elements.to_pylist(), tensors.dtype_name_of(target))
        arrays = list(map(np.reshape, np.split(flat, np.cumsum(shapes.prod(axis=1))[:-1]), shapes))
    column = tensors.to_column([_fit_array(one, target, place) for one in arrays], target)
    return column if valid is None else buffers.spread(column, valid)


def _flattened(lists: pa.Array, target: pa.DataType, place: Place) -> tuple[NDArray[np.int64], pa.Array]:
    """The shape of each row's nested lists, and all their elements end to end."""
    shapes = np.zeros((len(lists), tensors.rank_of(target)), np.int64)
    owners = np.arange(len(lists))
    for axis in range(shapes.shape[1]):
        lists = buffers.storage_of(lists)
        if not len(lists):
            break
        if kind_of(lists.type) != LIST or (axis and lists.null_count):
            raise place.refuse(f"the lists are not nested as deeply as {target}")
        lengths, lists = buffers.list_parts(lists)
        shapes[owners, axis] = lengths
        if (shapes[owners, axis] != lengths).any():
            raise place.refuse(f"lists of uneven lengths do not fit {target}")
        owners = np.repeat(owners, lengths) if axis + 1 < shapes.shape[1] else owners
    return shapes, conform(lists, tensors.element_type(target), place)


def _fit_array(array: NDArray[Any], target: pa.DataType, place: Place) -> NDArray[Any]:
    name, wanted = tensors.dtype_name(array.dtype), tensors.dtype_name_of(target)
    if not array.size:
        array = np.empty((0,) * tensors.rank_of(target) if array.ndim == 1 else array.shape, wanted)
    elif name != wanted:
        element = tensors.element_type(target)
        if name is None or array.dtype.kind not in "biuf" or not is_plain_number(element):
            raise place.refuse(f"an array of {array.dtype} does not fit {target}")
        converted = conform(tensors.elements_of([array], name), element, place)
        array = buffers.numbers_of(converted).reshape(array.shape)
    if not tensors.fits_shape(target, array):
        raise place.refuse(f"an array of shape {array.shape} does not fit {target}")
    return array


def _tensors_as_lists(column: pa.Array, place: Place) -> pa.Array:
    name, rank = tensors.dtype_name_of(column.type), tensors.rank_of(column.type)
    if name == "object" or np.dtype(name).kind in "cMm":
        raise place.refuse(f"an array of {name} does not fit a list type")
    if pa.types.is_large_list(column.type) or (rank == 1 and tensors.fixed_shape_of(column.type)):
        return buffers.storage_of(column)
    arrays = [one for one in tensors.to_arrays(column, column.type) if one is not None]
    shapes = np.array([one.shape for one in arrays], np.int64)
    lists = tensors.elements_of(arrays, name)
    for axis in reversed(range(rank)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        lists = buffers.make_list(pa.large_list(lists.type), lengths, lists)
    valid = buffers.validity(column)
    return lists if valid is None else buffers.spread(lists, valid)
