"""Row numbers as users give them."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import OptionError
from ..sources.source import Indices
from ..validation import whole_number

DEFAULT_TEST_SHARE = 0.25


def checked_index(key: Any, rows: int) -> int:
    if type(key) is not int:
        if isinstance(key, bool) or str(getattr(key, "dtype", "")).endswith("bool"):
            raise TypeError("a dataset takes row numbers, not a mask: use np.flatnonzero(mask)")
        try:
            key = operator.index(key)
        except TypeError:
            raise TypeError(f"a dataset takes row numbers, a slice or a column's name, not {key!r}") from None
    if not -rows <= key < rows:
        raise IndexError(f"there is no row {key} in a dataset of {rows:,} rows")
    return int(key % rows)


def checked_indices(keys: Iterable[Any], rows: int) -> Indices:
    if type(keys) is list and set(map(type, keys)) == {int} and min(keys) >= 0 and max(keys) < rows:
        return np.array(keys, np.int64)
    array = np.asarray(keys) if hasattr(keys, "__array__") or isinstance(keys, range) else None
    if array is None or array.ndim != 1 or array.dtype.kind not in "iu" or not len(array):
        return np.array([checked_index(key, rows) for key in keys], np.int64)
    for extreme in (array.min(), array.max()):
        checked_index(extreme, rows)
    return array.astype(np.int64) % rows


def permutation(rows: int, seed: int | None) -> Indices:
    return np.random.default_rng(None if seed is None else whole_number("seed", seed, 0)).permutation(rows)


def split_sizes(rows: int, train_size: float | None, test_size: float | None) -> tuple[int, int]:
    def count(name: str, size: float, rounding: Any) -> int:
        is_share = isinstance(size, numbers.Real) and 0 < size < 1
        return (
            int(rounding(size * rows))
            if is_share
            else whole_number(f"{name}, unless a share below 1,", size, 1)
        )

    if train_size is None and test_size is None:
        test_size = DEFAULT_TEST_SHARE
    train = None if train_size is None else count("train_size", train_size, math.floor)
    test = rows - (train or 0) if test_size is None else count("test_size", test_size, math.ceil)
    train = rows - test if train is None else train
    if min(train, test) < 1 or train + test > rows:
        raise OptionError(f"{rows:,} rows cannot be split into {train:,} to train and {test:,} to test.")
    return train, test
