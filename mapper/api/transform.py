"""The format of a dataset that has a transform: Python's values, passed through a function a batch at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from ..errors import FunctionError
from ..sources.source import Source
from .formatter import Formatter

Transform = Callable[[dict[str, list[Any]]], Any]


class TransformFormatter(Formatter):
    def __init__(self, schema: pa.Schema, transform: Transform) -> None:
        super().__init__(schema, "python")
        self._transform = transform

    def table(self, table: pa.Table) -> Any:
        return self._transform(super().table(table))

    def row(self, source: Source, row: int) -> Any:
        batch, offset = source.locate(row)
        return next(self.rows(batch.slice(offset, 1)))

    def rows(self, batch: pa.RecordBatch) -> Iterator[Any]:
        """A call for each, so that no more is decoded than is used."""
        return (self.together([batch.slice(index, 1)])[0] for index in range(batch.num_rows))

    def together(self, batches: list[pa.RecordBatch]) -> list[Any]:
        if not (count := sum(batch.num_rows for batch in batches)):
            return []
        columns = self.table(pa.Table.from_batches(batches))
        if not isinstance(columns, Mapping):
            raise FunctionError(
                f"the transform returned a {type(columns).__name__}. Return a dict of columns."
            )
        for name, values in columns.items():
            if not hasattr(values, "__len__") or isinstance(values, str | bytes) or len(values) != count:
                raise FunctionError(
                    f"the transform's column {name!r} lacks one value for each row. It is given a batch, here of "
                    f"{count:,}, and must return one: a list or a tensor for each column."
                )
        return [{name: values[index] for name, values in columns.items()} for index in range(count)]
