"""Sources that show another source's rows differently, and copy none of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..errors import MissingColumnError, suggest
from ..values.buffers import make_batch
from ..values.metadata import metadata_for
from .source import Source


def check_columns(names: Sequence[str], schema: pa.Schema, argument: str) -> None:
    known = set(schema.names)
    for name in names:
        if name not in known:
            raise MissingColumnError(
                f"{argument} names {name!r}, but the dataset has no such column. {suggest(name, schema.names)}"
            )


class Projection(Source):
    """Some of the columns, by their names in `inner`, under new names."""

    def __init__(self, inner: Source, names: dict[str, str]) -> None:
        check_columns(list(names), inner.schema, "the call")
        self._inner = inner
        self._names = names
        self.rows = inner.rows
        fields = [inner.schema.field(old).with_name(new) for old, new in names.items()]
        self.schema = pa.schema(fields, metadata_for(inner.schema, names.keys()))

    @property
    def size(self) -> int:
        return self._inner.size

    def _project(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return make_batch(self.schema, batch.num_rows, [batch.column(name) for name in self._names])

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        return map(self._project, self._inner.batches(start, stop))

    def take(self, indices: Sequence[int]) -> list[pa.RecordBatch]:
        return list(map(self._project, self._inner.take(indices)))

    def window(self, start: int, stop: int) -> Source:
        return Projection(self._inner.window(start, stop), self._names)

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "columns",
            "names": list(map(list, self._names.items())),
            "of": self._inner.describe(),
        }

    def check(self) -> None:
        self._inner.check()

    def paths(self) -> list[str]:
        return self._inner.paths()

    def on_disk(self, folder: Path) -> Source:
        return Projection(self._inner.on_disk(folder), self._names)
