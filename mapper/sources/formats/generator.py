"""Rows that come one at a time, from a generator or Hugging Face's `IterableDataset`."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from ...errors import InputError
from ...warning import warn
from ..drafts import RowDrafter


def is_generator(data: Any) -> bool:
    return isinstance(data, Iterator) or inspect.isgeneratorfunction(data)


def reader_of(data: Any, declared: pa.Schema) -> RowDrafter:
    def rows() -> Iterator[Mapping[str, Any]]:
        count = 0
        for count, row in enumerate(data() if inspect.isgeneratorfunction(data) else data, 1):
            if not isinstance(row, Mapping):
                raise InputError(
                    f"item {count - 1} of the generator is a {type(row).__name__}. Yield a dict a row."
                )
            yield row
        if not count and isinstance(data, Iterator):
            warn("the generator gave no rows. If it has been read before, load its function instead.")

    return RowDrafter(rows, declared)
