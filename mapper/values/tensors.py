"""NumPy arrays as Arrow columns: a tagged list for rank 1, `arrow.variable_shape_tensor` above."""

import functools
import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from . import buffers
from .kinds import (
    ARRAY_TAG,
    FIXED_TENSOR,
    SHAPED_TAG,
    VARIABLE_TENSOR,
    extension_name,
    field_from_bytes,
    field_to_bytes,
    is_plain_number,
    item_field,
    storage_type,
)

_TEXT_TYPES = {"U": pa.large_string(), "S": pa.large_binary()}


def is_torch_tensor(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


def torch_to_numpy(tensor: Any) -> NDArray[Any]:
    """Shares the tensor's memory where it can."""
    torch = sys.modules["torch"]
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.float()  # NumPy has no bfloat16 or 8-bit floats.
    array: NDArray[Any] = tensor.to_dense().numpy(force=True)
    return array


def as_numpy(value: Any) -> Any:
    return torch_to_numpy(value) if is_torch_tensor(type(value)) else value


def to_torch(array: NDArray[Any]) -> Any:
    import torch

    return torch.from_numpy(array)


@functools.lru_cache(maxsize=256)  # NumPy works a dtype's name out in Python, each time.
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """The name under which arrays of this dtype are stored, if they can be."""
    if dtype.kind in "UST":
        return "S" if dtype.kind == "S" else "U"  # A text array's width is that of its longest item.
    is_supported = dtype.kind in "biufcMm" and dtype.itemsize <= (16 if dtype.kind == "c" else 8)
    return dtype.name if is_supported else None


def _storage_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return np.dtype(np.int64) if dtype.kind in "Mm" else dtype


@functools.cache
def array_type(name: str, rank: int) -> pa.DataType:
    dtype = np.dtype(name)
    element = _TEXT_TYPES.get(name) or pa.from_numpy_dtype(_storage_dtype(dtype))
    item = pa.field(
        "item", pa.list_(element, 2) if dtype.kind == "c" else element, metadata={ARRAY_TAG: name}
    )
    if rank == 1:
        return pa.large_list(item)
    shape = pa.field("shape", pa.list_(pa.int32(), rank))
    if dtype.kind not in "biuf":
        # The standard type would drop the tag, without which these elements are plain numbers.
        return pa.struct([pa.field("data", pa.list_(item), metadata={SHAPED_TAG: "1"}), shape])
    # pyarrow knows this type but has no constructor for it, so it is read back from its description.
    description = {"ARROW:extension:name": VARIABLE_TENSOR, "ARROW:extension:metadata": "{}"}
    storage = pa.struct([("data", pa.list_(element)), shape])
    return field_from_bytes(field_to_bytes(pa.field("", storage, metadata=description))).type


def _shape_type(type_: pa.DataType) -> pa.DataType | None:
    """The list type that holds each array's shape, if each has its own."""
    storage = storage_type(type_)
    return storage.field(1).type if pa.types.is_struct(storage) else None


def _data_type(type_: pa.DataType) -> pa.DataType:
    """The list type that holds the elements."""
    storage = storage_type(type_)
    return storage if _shape_type(type_) is None else storage.field(0).type


def element_type(type_: pa.DataType) -> pa.DataType:
    return item_field(_data_type(type_)).type


def dtype_name_of(type_: pa.DataType) -> str:
    item = item_field(_data_type(type_))
    if tag := (item.metadata or {}).get(ARRAY_TAG):
        return str(tag.decode())
    return (is_plain_number(item.type) and dtype_name(buffers.numpy_dtype(item.type))) or "object"


def rank_of(type_: pa.DataType) -> int:
    if (shape_type := _shape_type(type_)) is not None:
        return int(shape_type.list_size)
    return len(type_.shape) if extension_name(type_) else 1


def _details(type_: pa.DataType) -> dict[str, Any]:
    """The permutation and required sizes that another program's tensor type may carry."""
    if not (name := extension_name(type_)):
        return {}
    if name == FIXED_TENSOR:
        order = type_.permutation or []
        return {"permutation": None if order == sorted(order) else order, "uniform_shape": type_.shape}
    text = str(type_)
    keys = [key for key in ("permutation", "uniform_shape") if f"{key}=[" in text]
    return {key: json.loads(text.partition(f"{key}=")[2].partition("]")[0] + "]") for key in keys}


def _stored_order(type_: pa.DataType, array: NDArray[Any]) -> NDArray[Any]:
    permutation = _details(type_).get("permutation")
    return array.transpose(np.argsort(permutation)) if permutation else array


def fits_shape(type_: pa.DataType, array: NDArray[Any]) -> bool:
    if array.ndim != rank_of(type_):
        return False
    required = _details(type_).get("uniform_shape") or ()
    return all(
        size in (None, actual)
        for size, actual in zip(required, _stored_order(type_, array).shape, strict=False)
    )


def elements_of(arrays: Sequence[NDArray[Any]], name: str) -> pa.Array:
    """The elements of all the arrays, end to end."""
    flat = np.concatenate(arrays, axis=None)
    if name in _TEXT_TYPES:
        return pa.array(flat.tolist(), _TEXT_TYPES[name])
    dtype = np.dtype(name)
    numbers = buffers.from_numbers(np.ascontiguousarray(flat, dtype).view(_storage_dtype(dtype)))
    return (
        buffers.make_list(pa.list_(numbers.type, 2), np.full(len(flat), 2), numbers)
        if dtype.kind == "c"
        else numbers
    )


def to_column(arrays: Sequence[NDArray[Any]], type_: pa.DataType) -> pa.Array:
    """There must be at least one array, and all must fit the type."""
    if _details(type_).get("permutation"):
        arrays = [_stored_order(type_, one) for one in arrays]
    shapes = np.array([one.shape for one in arrays], np.int64)
    return assemble(type_, shapes, elements_of(arrays, dtype_name_of(type_)))


def takes_as_they_lie(type_: pa.DataType, shapes: NDArray[np.int64]) -> bool:
    """Whether `assemble` can be given row-major elements of these shapes."""
    details = _details(type_)
    required = [
        (axis, size) for axis, size in enumerate(details.get("uniform_shape") or ()) if size is not None
    ]
    return not details.get("permutation") and all((shapes[:, axis] == size).all() for axis, size in required)


def assemble(type_: pa.DataType, shapes: NDArray[np.int64], elements: pa.Array) -> pa.Array:
    column = buffers.make_list(_data_type(type_), shapes.prod(axis=1), elements)
    if (shape_type := _shape_type(type_)) is not None:
        sizes = buffers.from_numbers(shapes.astype(np.int32).reshape(-1))
        shape_column = buffers.make_list(shape_type, np.full(len(shapes), rank_of(type_)), sizes)
        column = buffers.make_struct(storage_type(type_), len(shapes), [column, shape_column])
    return type_.wrap_array(column) if extension_name(type_) else column


def to_arrays(column: pa.Array, type_: pa.DataType) -> list[NDArray[Any] | None]:
    """Views of the column's memory, which must not be written to."""
    data, valid = buffers.storage_of(column), buffers.validity(column)
    shapes: list[Any] | None = None
    if _shape_type(type_) is not None:
        shapes, data = data.field(1).to_pylist(), data.field(0)
    elif extension_name(type_):
        shapes = [type_.shape] * len(column)
    lengths, elements = buffers.list_parts(data)
    name, permutation = dtype_name_of(type_), _details(type_).get("permutation")
    flat = None if name in ("object", *_TEXT_TYPES) else _flat_view(elements, np.dtype(name))
    has_element = buffers.validity(elements)
    arrays: list[NDArray[Any] | None] = []
    start = 0
    for index, length in enumerate(lengths.tolist()):
        span = slice(start, start := start + length)
        if valid is not None and not valid[index]:
            arrays.append(None)
            continue
        if flat is not None and (has_element is None or has_element[span].all()):
            array = flat[span]
        else:
            array = np.array(elements[span].to_pylist(), name if name in _TEXT_TYPES else object)
        array = array.reshape(shapes[index]) if shapes else array
        arrays.append(array.transpose(permutation) if permutation else array)
    return arrays


def _flat_view(elements: pa.Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    return buffers.numbers_of(buffers.list_parts(elements)[1] if dtype.kind == "c" else elements).view(dtype)


def adapts_to_empty(type_: pa.DataType) -> bool:
    return fits_shape(type_, np.empty((0,) * rank_of(type_)))


def fixed_shape_of(type_: pa.DataType) -> tuple[int, ...] | None:
    """As the arrays are handed out, if all must have one shape."""
    if extension_name(type_) != FIXED_TENSOR:
        return None
    return tuple(type_.shape[axis] for axis in type_.permutation or range(len(type_.shape)))
