"""The views of some rows, in any order."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ...errors import CorruptDataError
from ...fs.interface import AnyPath
from ...fs.paths import fs_of
from ...stored import stored
from ...values.batches import cut, own_size_of, take_columns
from ...values.buffers import TooLarge, numbers_of
from ...values.width import scale_for
from ..scattered.pieces import Allowance
from ..scattered.routes import Route
from ..source import PIECE_BYTES, BatchSource, Indices, Source, as_array
from .view import View

GATHER_BYTES = 8 << 20
"""What a block of rows should take. One that proves to take twice as much is given up for a smaller one."""
MAX_GATHER_ROWS = 1 << 16
MIN_STRETCH_ROWS = 16
LONG_RUN_BYTES = 1 << 18
"""Neighbouring rows of this size are read where they lie, and not copied."""


def _gathered(source: Source, indices: range | Indices) -> Iterator[pa.RecordBatch]:
    row_bytes = max(source.size / max(source.rows, 1), 1)
    scale = scale_for(len(source.schema))
    block_bytes, piece_bytes = int(GATHER_BYTES * scale), int(PIECE_BYTES * scale)
    block = min(1 + int(block_bytes / row_bytes), MAX_GATHER_ROWS)
    done = 0
    while done < len(indices):
        wanted = as_array(indices[done : done + block])
        breaks = (wanted[1:] - wanted[:-1] != 1).nonzero()[0]
        if not len(breaks) or len(wanted) * row_bytes >= (len(breaks) + 1) * LONG_RUN_BYTES:
            for run in np.split(wanted, breaks + 1):
                yield from source.batches(int(run[0]), int(run[-1]) + 1)
            size = 0  # Not known, so the next block is bolder.
        else:
            try:
                batches = source.take(wanted, 2 * block_bytes)
            except TooLarge:
                block = 1 + len(wanted) // 4
                continue
            size = sum(map(own_size_of, batches)) if done + block < len(indices) else 0
            while batches:
                is_small = (batch := batches.pop(0)).get_total_buffer_size() <= piece_bytes
                yield from [batch] if is_small else cut(batch, len(wanted), piece_bytes)
        done += len(wanted)
        block = min(1 + block * block_bytes // max(size, 1), 4 * block, MAX_GATHER_ROWS)


def _picked(indices: range | Indices, positions: Indices) -> Indices:
    return indices.start + indices.step * positions if isinstance(indices, range) else indices[positions]


@stored
class Selection(View):
    """Rows of another source, by index. A range takes no memory."""

    _chosen_by: Sequence[dict[str, Any]] = ()
    """The results from which the indices follow, for the rows' history."""

    def __init__(
        self, inner: Source, indices: range | Indices, chosen_by: Sequence[dict[str, Any]] = ()
    ) -> None:
        if isinstance(inner, Selection):
            indices, chosen_by = inner._pick(indices), [*inner._chosen_by, *chosen_by]
            inner = inner.inner
        super().__init__(inner, inner.schema, len(indices))
        self._indices = indices
        if chosen_by:  # Otherwise it pickles, and so hashes, as it always has.
            self._chosen_by = chosen_by

    @property
    def indices(self) -> range | Indices:
        return self._indices

    def _pick(self, positions: range | Indices) -> range | Indices:
        if isinstance(positions, range):
            stop = positions.stop if positions.stop >= 0 else None
            return self._indices[positions.start : stop : positions.step] if positions else range(0)
        return _picked(self._indices, positions)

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

    def take(self, indices: Indices, max_bytes: int | None = None) -> list[pa.RecordBatch]:
        return self.inner.take(_picked(self._indices, indices), max_bytes)

    def take_sorted(self, indices: Indices) -> Iterator[pa.RecordBatch]:
        return _gathered(self.inner, _picked(self._indices, indices))

    def routes(self) -> list[Route]:
        own, lookup = self._indices, functools.partial(_picked, self._indices)
        return [
            route._replace(first=route.first + own.start)
            if isinstance(own, range) and own.step == 1 and route.lookup is None
            else route.after(lookup)
            for route in self.inner.routes()
        ]

    def window(self, start: int, stop: int) -> Source:
        indices = self._indices[start:stop]
        if isinstance(indices, range) and indices.step == 1:
            return self.inner.window(indices.start, max(indices.start, indices.stop))
        wanted = np.asarray(indices, np.int64)
        low, high = (int(wanted.min()), int(wanted.max()) + 1) if len(wanted) else (0, 0)
        return Selection(self.inner.window(low, high), wanted - low)

    def describe(self) -> dict[str, Any]:
        indices, origin = self._indices, dict[str, Any](of=self.inner.describe())
        if self._chosen_by:
            origin["chosen_by"] = list(self._chosen_by)
        if isinstance(indices, range):
            return {"kind": "range", "range": [indices.start, indices.stop, indices.step], **origin}
        return {"kind": "rows", "digest": xxhash.xxh3_128_hexdigest(self._index_bytes()), **origin}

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


def _checked(indices: Indices, rows: int, numbers: Source) -> Indices:
    if np.count_nonzero(indices.view(np.uint64) >= rows):  # Unsigned, a negative number is too large.
        raise CorruptDataError(
            f"the row numbers in {numbers.paths()[0]} are damaged. Run `mapper verify` on its job's "
            "folder, then the job again."
        )
    return indices


class _Numbers(Allowance):
    """Looks up a view's numbers, in a copy if there is room.

    It does not refer to the view, which holds it: a circle would keep the files mapped.
    """

    def __init__(self, numbers: Source, rows: int) -> None:
        super().__init__()
        self._numbers, self._rows = numbers, rows
        self._files = [leg.fragment for route in numbers.routes() for leg in route.legs]
        self._copy: Indices | None = None

    def __call__(self, positions: Indices | slice) -> Indices:
        numbers = self._numbers
        if self._copy is None and self.reserve(8 * numbers.rows):
            self._copy = _checked(numbers_in(numbers.batches(0, numbers.rows)), self._rows, numbers)
        if self._copy is None:
            if isinstance(positions, slice):
                return _checked(
                    numbers_in(numbers.batches(positions.start, positions.stop)), self._rows, numbers
                )
            return _checked(numbers_in(numbers.take(positions)), self._rows, numbers)
        for file in self._files:
            file.check(is_open=True)
        return self._copy[positions]


@stored
class Picked(View):
    """Rows of another source, by numbers that lie in a file, and take memory only while there is room."""

    __slots__ = ("_lookup",)
    _lookup: _Numbers

    def __init__(self, inner: Source, numbers: Source) -> None:
        super().__init__(inner, inner.schema, numbers.rows)
        self._numbers = numbers

    @property
    def _look_up(self) -> _Numbers:
        try:
            return self._lookup
        except AttributeError:
            self._lookup = _Numbers(self._numbers, self.inner.rows)
            return self._lookup

    def _over(self, inner: Source) -> View:
        view = super()._over(inner)
        assert isinstance(view, Picked)
        view._lookup = self._look_up  # Or each `dataset[name]` would copy the numbers anew.
        return view

    def _checked(self, batches: Iterable[pa.RecordBatch]) -> Indices:
        return _checked(numbers_in(batches), self.inner.rows, self._numbers)

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        for numbers in self._numbers.batches(start, stop):
            yield from _gathered(self.inner, self._checked([numbers]))

    def table(self, start: int, stop: int) -> pa.Table:
        """What a filter leaves mostly ascends, so each stored batch gives its rows at once, with little copying."""
        if not MIN_STRETCH_ROWS <= stop - start <= MAX_GATHER_ROWS or not isinstance(self.inner, BatchSource):
            return super().table(start, stop)
        indices = self._look_up(slice(start, stop))
        descents = ((indices[1:] <= indices[:-1]).nonzero()[0] + 1).tolist()
        if len(descents) * MIN_STRETCH_ROWS > len(indices):
            return super().table(start, stop)
        pieces = []
        for first, last in itertools.pairwise([0, *descents, len(indices)]):
            for batch, rows in self.inner.by_batch(indices[first:last], last - first):
                pieces.append(take_columns(batch, rows))
        columns = [pa.chunked_array(list(itertools.chain(*chunks))) for chunks in zip(*pieces, strict=True)]
        return pa.Table.from_arrays(columns, schema=batch.schema)

    def _index_of(self, row: int) -> int:
        if (found := self._numbers.peek(row)) and 0 <= found[0] < self.inner.rows:
            return int(found[0])
        batch, offset = self._numbers.locate(row)
        return int(self._checked([batch.slice(offset, 1)])[0])

    def locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        return self.inner.locate(self._index_of(row))

    def peek(self, row: int) -> list[Any] | None:
        return self.inner.peek(self._index_of(row))

    def take_sorted(self, indices: Indices) -> Iterator[pa.RecordBatch]:
        return _gathered(self.inner, self._look_up(indices))

    def routes(self) -> list[Route]:
        return [route.after(self._look_up) for route in self.inner.routes()]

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
