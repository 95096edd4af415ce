"""Convert values that are all of one sort, which `pa.array` would convert alike in any grouping."""

import datetime
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...values import plain
from ...values.buffers import TooLarge, from_numbers, make_list, make_struct, spread

_SCALARS = (bool, int, float, str, bytes, datetime.date, datetime.timedelta, np.str_)


class _Mixed(Exception):
    pass


def uniform_array(values: Any) -> pa.Array | None:
    """`values` is a list, or an array or a tensor whose first axis is the rows."""
    try:
        return _array(values) if type(values) is list else _array([values]).values
    except (_Mixed, TooLarge, OverflowError, UnicodeError, RecursionError):
        return None


def _array(values: list[Any]) -> pa.Array:
    if values and (numbers := plain.numbers(values)) is not None:
        return numbers
    kinds = set(map(type, values))
    if kinds <= {type(None)}:
        return pa.nulls(len(values))
    if type(None) in kinds:
        is_present = np.array([one is not None for one in values])
        return spread(_array(list(itertools.compress(values, is_present))), is_present)
    if len(kinds) > 1:
        raise _Mixed
    [kind] = kinds
    if kind is list:
        return _lists(values)
    if kind is dict:
        return _dicts(values)
    if kind is np.ndarray:
        return _arrays(values)
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return _array([_numpy_of(one) for one in values])
    is_naive = kind is datetime.datetime and not any(one.tzinfo for one in values)
    if not (kind in _SCALARS or is_naive or issubclass(kind, np.integer | np.floating | np.bool_)):
        raise _Mixed
    if not isinstance(array := pa.array(values), pa.Array):
        raise TooLarge
    return array


def _numpy_of(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    array = (tensor.float() if tensor.dtype is sys.modules["torch"].bfloat16 else tensor).numpy()
    return array if array.ndim else array[()]


def _lengths(values: Sequence[Any]) -> Any:
    return np.fromiter(map(len, values), np.int64, len(values))


def _lists(values: list[list[Any]]) -> pa.Array:
    items = plain.int_items(values, lengths := _lengths(values))
    items = _array(list(itertools.chain.from_iterable(values))) if items is None else items
    return make_list(pa.list_(items.type), lengths, items)


def _dicts(values: list[dict[Any, Any]]) -> pa.Array:
    keys, *others = set(map(tuple, values))
    if others or {*map(type, keys)} != {str}:
        raise _Mixed
    children = [_array([one[key] for one in values]) for key in keys]
    return make_struct(
        pa.struct(zip(keys, (one.type for one in children), strict=True)), len(values), children
    )


def _arrays(values: list[Any]) -> pa.Array:
    (dtype, rank), *others = {(one.dtype, one.ndim) for one in values}
    if others or not rank or dtype.kind not in "biuf" or not dtype.isnative:
        raise _Mixed
    shapes = np.array([one.shape for one in values])
    if not shapes[:, :-1].all():
        raise _Mixed
    lists = from_numbers(np.concatenate(values, axis=None))
    for axis in reversed(range(rank)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        lists = make_list(pa.list_(lists.type), lengths, lists)
    return lists
