"""The view that adds columns which a file does not hold: its partition's values, or a range of numbers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...stored import stored
from ...values.buffers import from_numbers, make_batch
from ..source import Indices, Source
from .view import View


@stored
class Extended(View):
    def __init__(self, inner: Source, added: dict[str, pa.Scalar | range]) -> None:
        fields = [(name, pa.int64() if isinstance(one, range) else one.type) for name, one in added.items()]
        super().__init__(inner, pa.schema([*inner.schema, *fields], inner.schema.metadata), inner.rows)
        self._added = added

    def _extend(self, batch: pa.RecordBatch, rows: Indices) -> pa.RecordBatch:
        def column(name: str) -> pa.Array:
            if (added := self._added.get(name)) is None:
                return batch.column(name)
            is_range = isinstance(added, range)
            return from_numbers(added.start + added.step * rows) if is_range else pa.repeat(added, len(rows))

        return make_batch(self.schema, batch.num_rows, list(map(column, self.schema.names)))

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        for batch in self.inner.batches(start, stop):
            yield self._extend(batch, np.arange(start, start := start + batch.num_rows))

    def locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        batch, offset = self.inner.locate(row)
        return self._extend(batch.slice(offset, 1), np.array([row])), 0

    def take_sorted(self, indices: Indices) -> Iterator[pa.RecordBatch]:
        return self._extend_all(self.inner.take_sorted(indices), indices)

    def _take_from_batches(self, indices: Indices, max_bytes: int | None) -> list[pa.RecordBatch]:
        return list(self._extend_all(self.inner.take(indices, max_bytes), indices))

    def _extend_all(self, batches: Iterable[pa.RecordBatch], rows: Indices) -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in batches:
            yield self._extend(batch, rows[done : (done := done + batch.num_rows)])

    def window(self, start: int, stop: int) -> Source:
        view = self._over(self.inner.window(start, stop))
        assert isinstance(view, Extended)
        view.rows, view.size = view.inner.rows, view.inner.size
        view._added = {
            name: one[start:stop] if isinstance(one, range) else one for name, one in self._added.items()
        }
        return view

    def pruned(self, names: Sequence[str]) -> Source:
        wanted = set(names)
        view = self._over(self.inner.pruned([name for name in names if name not in self._added]))
        view.schema = pa.schema(
            [field for field in self.schema if field.name in wanted], self.schema.metadata
        )
        return view

    def narrowed(self, names: Sequence[str]) -> Source:
        return self._narrowed_to_schema()

    def describe(self) -> dict[str, Any]:
        """The added columns follow from the files, whose own description stands for this view."""
        return self.inner.describe()
