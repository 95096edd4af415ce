"""Casts between types that hold single values. They refuse what `Array.cast` would let through."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from .buffers import TooLarge, from_numbers, numbers_of, numpy_dtype, validity
from .kinds import DATE, DECIMAL, FLOAT, INT, is_view, kind_of, plain_type

_NUMERIC = {INT, FLOAT, DECIMAL}


class Inexact(Exception):
    """The cast would alter a value."""


def decoded(array: pa.Array) -> pa.Array:
    """Without its dictionary or run-end encoding."""
    if types.is_dictionary(array.type):
        return array.dictionary_decode()
    if types.is_run_end_encoded(array.type):
        import pyarrow.compute as pc

        return pc.run_end_decode(array)
    return array


def cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Exact, except that a float target may round."""
    if types.is_dictionary(array.type) and is_view(array.type.value_type):
        values = array.dictionary.cast(plain_type(array.type.value_type))
        array = pa.DictionaryArray.from_arrays(array.indices, values, ordered=array.type.ordered)
        if array.type == target:
            return array
    array = decoded(array)
    if array.type == target:
        return array
    source_kind, target_kind = kind_of(array.type), kind_of(target)
    if source_kind != target_kind and not {source_kind, target_kind} <= _NUMERIC:
        raise Inexact
    try:
        if types.is_dictionary(target):
            return _with_dictionary(cast(array, target.value_type), target)
        if types.is_run_end_encoded(target):
            import pyarrow.compute as pc

            return pc.run_end_encode(cast(array, target.value_type), run_end_type=target.run_end_type)
        if target_kind == FLOAT:
            return _to_float(array, target)
        if source_kind == INT and target_kind == DECIMAL:
            # Arrow goes by the width of the integer type, not by the values.
            array = array.cast(pa.decimal128(20))
        result = (array.cast(pa.float64()) if source_kind == FLOAT else array).cast(target)
        if is_view(target):  # pyarrow 24 leaves a hole for the data of short values, and then crashes on it.
            nulls, views, *data = result.buffers()
            buffers = [nulls, views, *(one for one in data if one is not None)]
            return pa.Array.from_buffers(target, len(result), buffers, offset=result.offset)
        if source_kind in (FLOAT, DATE) and not _equal_values(array, result):
            raise Inexact
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError) as error:
        raise Inexact from error
    return result


def fits_exactly(array: pa.Array, target: pa.DataType) -> bool:
    """Leaves out how many different values a dictionary can number: that is a fact of all the rows."""
    if types.is_dictionary(target) and target.ordered:
        return bool(types.is_dictionary(array.type) and array.type.ordered)
    target = plain_type(target)
    try:
        result = cast(array, target)
    except Inexact:
        return False
    return kind_of(target) != FLOAT or result is array or _equal_values(decoded(array), result)


def _equal_values(source: pa.Array, result: pa.Array) -> bool:
    if kind_of(source.type) == FLOAT == kind_of(result.type):
        valid = validity(source)
        keep = slice(None) if valid is None else valid
        return np.array_equal(numbers_of(source)[keep], numbers_of(result)[keep], equal_nan=True)
    return bool(source.to_pylist() == result.to_pylist())


def _to_float(array: pa.Array, target: pa.DataType) -> pa.Array:
    if kind_of(array.type) == DECIMAL:
        # Arrow's own conversion can miss the nearest float.
        array = pa.array([None if one is None else float(one) for one in array.to_pylist()], pa.float64())
    source, valid = numbers_of(array), validity(array)
    with np.errstate(over="ignore", invalid="ignore"):
        result = source.astype(numpy_dtype(target))
    overflowed = np.isinf(result) & np.isfinite(source)
    if (overflowed if valid is None else overflowed & valid).any():
        raise Inexact
    return from_numbers(result, valid)


def _with_dictionary(array: pa.Array, target: pa.DataType) -> pa.Array:
    encoded = array.dictionary_encode()
    if len(encoded.dictionary) > dictionary_capacity(target):
        raise TooLarge
    indices = encoded.indices.cast(target.index_type)
    return pa.DictionaryArray.from_arrays(indices, encoded.dictionary, ordered=target.ordered)


def dictionary_capacity(type_: pa.DataType) -> int:
    return int(np.iinfo(numpy_dtype(type_.index_type)).max) + 1
