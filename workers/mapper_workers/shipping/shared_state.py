"""Notice a function that changes what it captured. Each worker has its own copy, and no other sees the change."""

import collections
import contextlib
import itertools
import operator
from collections.abc import Iterator
from types import CellType
from typing import Any

CONTAINERS = (list, dict, set, bytearray, collections.deque, itertools.count)
NUMBERS = (int, float)
MAX_WATCHED = 1_000
MAX_COMPARED_ITEMS = 1_000

Watched = tuple[str, Any, str | None]
"""A name for the user, and a container; or a number's name, what holds it, and its key there."""


class Copies:
    def __init__(self, watched: list[Watched]) -> None:
        self._watched = {index: (one, _state(one)) for index, one in enumerate(watched)}

    def newly_changed(self) -> Iterator[str]:
        for index, (one, (measures, items)) in list(self._watched.items()):
            measures_now, items_now = _state(one)
            if measures != measures_now or not all(map(operator.is_, items, items_now)):
                del self._watched[index]
                yield one[0]


def _state(watched: Watched) -> tuple[list[Any], list[Any]]:
    """Values to compare by equality, and objects to compare by identity."""
    _, holder, key = watched
    if key is not None:
        value = holder.cell_contents if isinstance(holder, CellType) else _attributes(holder).get(key)
        return [repr(value) if isinstance(value, NUMBERS) else None], []
    if isinstance(holder, itertools.count):
        return [repr(holder)], []
    items: list[Any] = []
    with contextlib.suppress(RuntimeError):  # A thread of the function's is changing it.
        items += itertools.islice(holder.values() if isinstance(holder, dict) else holder, MAX_COMPARED_ITEMS)
    return [len(holder), *(len(item) for item in items if isinstance(item, CONTAINERS[:-1]))], items


def _attributes(holder: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = getattr(holder, "__globals__", None) or vars(holder)
    return attributes
