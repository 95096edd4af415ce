"""The view of some rows, in any order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ...fs.interface import AnyPath
from ...fs.paths import fs_of
from ...stored import stored
from ...values.batches import cut
from ..source import PIECE_BYTES, Indices, Source
from .view import View

GATHER_BYTES = 16 << 20
MAX_GATHER_ROWS = 1 << 16


@stored
class Selection(View):
    """Rows of another source, by index. A range takes no memory."""

    def __init__(self, inner: Source, indices: range | Indices) -> None:
        if isinstance(inner, Selection):
            indices = inner._pick(indices)
            inner = inner.inner
        super().__init__(inner, inner.schema, len(indices))
        self._indices = indices

    def _pick(self, positions: range | Indices) -> range | Indices:
        if isinstance(positions, range):
            stop = positions.stop if positions.stop >= 0 else None
            return self._indices[positions.start : stop : positions.step] if positions else range(0)
        if isinstance(self._indices, range):
            return self._indices.start + self._indices.step * positions
        return self._indices[positions]

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        indices = self._indices[start:stop]
        if isinstance(indices, range) and indices.step == 1:
            yield from self.inner.batches(indices.start, indices.stop)
            return
        block = min(1 + GATHER_BYTES * self.rows // max(self.size, 1), MAX_GATHER_ROWS)
        for first in range(0, len(indices), block):
            for batch in self.inner.take(np.asarray(indices[first : first + block], np.int64)):
                yield from cut(batch, batch.num_rows, PIECE_BYTES)

    def locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        return self.inner.locate(int(self._indices[row]))

    def peek(self, row: int) -> list[Any] | None:
        return self.inner.peek(int(self._indices[row]))

    def take(self, indices: Indices) -> list[pa.RecordBatch]:
        return self.inner.take(np.asarray(self._pick(indices)))

    take_sorted = take

    def window(self, start: int, stop: int) -> Source:
        indices = self._indices[start:stop]
        if isinstance(indices, range) and indices.step == 1:
            return self.inner.window(indices.start, max(indices.start, indices.stop))
        wanted = np.asarray(indices, np.int64)
        low, high = (int(wanted.min()), int(wanted.max()) + 1) if len(wanted) else (0, 0)
        return Selection(self.inner.window(low, high), wanted - low)

    def describe(self) -> dict[str, Any]:
        indices, inner = self._indices, self.inner.describe()
        if isinstance(indices, range):
            return {"kind": "range", "range": [indices.start, indices.stop, indices.step], "of": inner}
        return {"kind": "rows", "digest": xxhash.xxh3_128_hexdigest(self._index_bytes()), "of": inner}

    def _index_bytes(self) -> Any:
        return np.ascontiguousarray(self._indices, "<i8").view(np.uint8)

    def on_disk(self, folder: AnyPath) -> Source:
        if not isinstance(self._indices, range):
            folder.mkdir(exist_ok=True)
            data = self._index_bytes()
            with fs_of(folder).replacing(
                folder / f"{xxhash.xxh3_128_hexdigest(data)}.indices", durable=False
            ) as file:
                file.write(data)
        return super().on_disk(folder)
