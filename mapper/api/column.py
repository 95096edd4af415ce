"""One column of a dataset, read only where it is asked for."""

import reprlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..stored import stored

SHOWN_VALUES = 5


@stored
class Column(Sequence[Any]):
    """Acts as a read-only list: `column[3]`, `column[:10]`, `list(column)`, `column == [1, 2]`."""

    def __init__(self, dataset: Any, name: str) -> None:
        """`dataset` is a `Dataset` that has this column alone, unless it has a transform."""
        self._dataset = dataset
        self._name = name

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise TypeError(f"a column takes row numbers, not {key!r}: index a row first")
        found = self._dataset[key]
        is_one_row_table = np.ndim(key) == 0 and not isinstance(key, slice) and not isinstance(found, dict)
        return found[self._name][0] if is_one_row_table else found[self._name]

    def __iter__(self) -> Iterator[Any]:
        yield from self._dataset._values(self._name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence) or isinstance(other, str | bytes):
            return NotImplemented
        return len(self) == len(other) and all(map(_equal, self, other))

    __hash__ = None  # type: ignore[assignment]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        dataset = self._dataset if self._dataset._transform else self._dataset.with_format("numpy")
        return np.asarray(dataset[:][self._name], dtype)

    def __repr__(self) -> str:
        shown = [reprlib.repr(value) for value in islice(self, SHOWN_VALUES)]
        more = f", ... {len(self):,} in all" if len(self) > SHOWN_VALUES else ""
        return f"Column({self._name!r}, [{', '.join(shown)}{more}])"


def _equal(first: Any, second: Any) -> bool:
    if hasattr(first, "shape") or hasattr(second, "shape"):
        return np.array_equal(first, second)
    return bool(first == second)
