"""The last step of `reduce`: join the partials that its job stored, one for each batch."""

import pickle
from collections.abc import Callable
from typing import Any

from ..compute.plan import PARTIAL_COLUMN
from ..errors import InputError
from .dataset import Dataset


def fold(partials: Dataset, combine: Callable[[Any, Any], Any]) -> Any:
    """Over a balanced tree whose shape depends only on the number of batches, so floats add up the same."""
    if not len(partials):
        raise InputError("there is nothing to reduce: the dataset has no rows, or all of them were skipped.")
    subtrees: list[tuple[int, Any]] = []
    for data in partials.with_format(None)[PARTIAL_COLUMN]:
        height, value = 0, pickle.loads(data)
        while subtrees and subtrees[-1][0] == height:
            height, value = height + 1, combine(subtrees.pop()[1], value)
        subtrees.append((height, value))
    _, value = subtrees.pop()
    while subtrees:
        value = combine(subtrees.pop()[1], value)
    return value
