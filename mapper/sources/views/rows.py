"""The views of some rows, in any order."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ...errors import CorruptDataError
from ...fs.interface import AnyPath
from ...fs.paths import fs_of
from ...stored import stored
from ...values.batches import cut
from ...values.buffers import numbers_of
from ..source import PIECE_BYTES, Indices, Source, as_array
from .view import View

GATHER_BYTES = 16 << 20
MAX_GATHER_ROWS = 1 << 16
LONG_RUN_BYTES = 1 << 18
"""Neighbouring rows of this size are read where they lie, and not copied."""


def _gathered(source: Source, indices: range | Indices) -> Iterator[pa.RecordBatch]:
    row_bytes = max(source.size / max(source.rows, 1), 1)
    block = min(1 + int(GATHER_BYTES / row_bytes), MAX_GATHER_ROWS)
    for first in range(0, len(indices), block):
        wanted = as_array(indices[first : first + block])
        breaks = np.flatnonzero(np.diff(wanted) != 1) + 1
        if not len(breaks) or len(wanted) * row_bytes >= (len(breaks) + 1) * LONG_RUN_BYTES:
            for run in np.split(wanted, breaks):
                yield from source.batches(int(run[0]), int(run[-1]) + 1)
        else:
            for batch in source.take(wanted):
                yield from cut(batch, batch.num_rows, PIECE_BYTES)


@stored
class Selection(View):
    """Rows of another source, by index. A range takes no memory."""

    def __init__(self, inner: Source, indices: range | Indices) -> None:
        if isinstance(inner, Selection):
            indices = inner._pick(indices)
            inner = inner.inner
        super().__init__(inner, inner.schema, len(indices))
        self._indices = indices

    @property
    def indices(self) -> range | Indices:
        return self._indices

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
        yield from _gathered(self.inner, indices)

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


def numbers_in(batches: Iterable[pa.RecordBatch]) -> Indices:
    """Of the first column."""
    pieces = [numbers_of(batch.column(0)) for batch in batches]
    return np.concatenate(pieces, dtype=np.int64, casting="unsafe") if pieces else np.empty(0, np.int64)


@stored
class Picked(View):
    """Rows of another source, by numbers that lie in a file and take no memory."""

    def __init__(self, inner: Source, numbers: Source) -> None:
        super().__init__(inner, inner.schema, numbers.rows)
        self._numbers = numbers

    def _checked(self, batches: Iterable[pa.RecordBatch]) -> Indices:
        indices = numbers_in(batches)
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.inner.rows:
            raise CorruptDataError(
                f"the row numbers in {self._numbers.paths()[0]} are damaged. Run `mapper verify` on its job's "
                "folder, then the job again."
            )
        return indices

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        for numbers in self._numbers.batches(start, stop):
            yield from _gathered(self.inner, self._checked([numbers]))

    def _index_of(self, row: int) -> int:
        if (found := self._numbers.peek(row)) and 0 <= found[0] < self.inner.rows:
            return int(found[0])
        batch, offset = self._numbers.locate(row)
        return int(self._checked([batch.slice(offset, 1)])[0])

    def locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        return self.inner.locate(self._index_of(row))

    def peek(self, row: int) -> list[Any] | None:
        return self.inner.peek(self._index_of(row))

    def take_sorted(self, indices: Indices) -> list[pa.RecordBatch]:
        return self.inner.take(self._checked(self._numbers.take_sorted(indices)))

    def window(self, start: int, stop: int) -> Source:
        if stop - start > MAX_GATHER_ROWS:
            return Picked(self.inner, self._numbers.window(start, stop))
        # A few numbers are less to send than the names of all the files.
        indices = self._checked(self._numbers.batches(start, stop))
        return Selection(self.inner, indices).window(0, len(indices))

    def describe(self) -> dict[str, Any]:
        """Only a result holds one, and its own description stands for this view."""
        return self.inner.describe()

    def check(self) -> None:
        self._numbers.check()
        self.inner.check()
