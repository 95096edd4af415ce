"""The interface that datasets, planners and workers read rows through."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..fs.interface import AnyPath
from ..values.batches import coalesce_as_they_come, own_size_of, reorder, rows_within, take_rows
from ..values.buffers import TooLarge
from ..values.kinds import schema_from_bytes, schema_to_bytes
from ..values.width import scale_for
from .scattered.gather import Gatherer
from .scattered.routes import Indices as Indices
from .scattered.routes import Route, renamed

PIECE_BYTES = 4 << 20


def as_array(numbers: Sequence[int] | Indices) -> Indices:
    if isinstance(numbers, range):  # NumPy would take it an item at a time.
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return np.asarray(numbers, np.int64)


class Source(ABC):
    """Immutable rows. A source pickles small, unless it holds them in memory."""

    __slots__ = ("_gatherer",)  # Outside `vars`, which are pickled and copied.
    _gatherer: Gatherer | None

    schema: pa.Schema
    rows: int
    size: int
    """Roughly the bytes that the rows take."""

    @abstractmethod
    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """The rows in order, in non-empty pieces of about `PIECE_BYTES` at most."""

    @abstractmethod
    def locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        """A batch that holds the row, and the row's place in it."""

    @abstractmethod
    def take_sorted(self, indices: Indices) -> Iterator[pa.RecordBatch]:
        """The rows at these indices, which do not descend, in pieces of a few times `PIECE_BYTES` at most."""

    @abstractmethod
    def window(self, start: int, stop: int) -> Source:
        """Just these rows, counted from 0, and nothing that a worker would not need to read them."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """JSON that differs whenever the rows may, and from which `restore` opens them again."""

    @abstractmethod
    def check(self) -> None:
        """Raise if the files behind the rows have changed."""

    @abstractmethod
    def paths(self) -> list[str]:
        """The files behind the rows."""

    def on_disk(self, folder: AnyPath) -> Source:
        """The same rows, readable by other processes: what is in memory is written to `folder`."""
        return self

    def pruned(self, names: Sequence[str]) -> Source:
        """The same source, except that its batches may lack columns other than these."""
        return self

    def narrowed(self, names: Sequence[str]) -> Source:
        """Of a source that is pruned to these columns: one that drops the others before it copies rows.

        It is only for reading, and is never pickled.
        """
        return self

    def routes(self) -> list[Route]:
        """Where the rows lie. Empty unless files hold the rows just as they are read."""
        return []

    def take(self, indices: Indices, max_bytes: int | None = None) -> list[pa.RecordBatch]:
        """The rows at these indices. Raises `TooLarge` as soon as they prove to be over `max_bytes`."""
        if not len(indices):
            return []
        try:
            gatherer = self._gatherer
        except AttributeError:
            gatherer = self._gatherer = Gatherer(self.schema, routes) if (routes := self.routes()) else None
        batch = None if gatherer is None else gatherer.take(indices, max_bytes)
        return self._take_from_batches(indices, max_bytes) if batch is None else [batch]

    def _take_from_batches(self, indices: Indices, max_bytes: int | None) -> list[pa.RecordBatch]:
        # In row order, so that no file is opened, and no Parquet row group decoded, twice.
        order = None if (indices[1:] >= indices[:-1]).all() else np.argsort(indices, kind="stable")
        found = self.take_sorted(indices if order is None else indices[order])
        pieces = coalesce_as_they_come(found if max_bytes is None else _up_to(max_bytes, found))
        return pieces if order is None else reorder(pieces, np.argsort(order))

    def peek(self, row: int) -> list[Any] | None:
        """The row's values as Python's, where that is cheaper than `locate`. Otherwise None."""
        return None

    def table(self, start: int, stop: int) -> pa.Table:
        joined = coalesce_as_they_come(self.batches(start, stop))
        # A pruned source's batches may lack columns, or have them in the order that was asked for.
        is_whole = not joined or joined[0].schema.names == self.schema.names
        return pa.Table.from_batches(joined, self.schema if is_whole else None)

    def __copy__(self) -> Source:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        # As IPC bytes, a schema does not need its extension types to be importable.
        return {**vars(self), "schema": schema_to_bytes(self.schema)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, schema=schema_from_bytes(state["schema"]))


class BatchSource(Source):
    """A source whose rows lie in record batches."""

    @abstractmethod
    def locate(self, row: int, wanted_rows: int = 1) -> tuple[pa.RecordBatch, int]:
        """At most `wanted_rows` of the batch will be read."""

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        piece_bytes = int(PIECE_BYTES * scale_for(len(self.schema)))
        usual_rows = 1 + piece_bytes * self.rows // max(self.size, 1)
        while start < stop:
            wanted = min(stop - start, usual_rows)
            batch, offset = self.locate(start, wanted)
            piece = batch.slice(offset, wanted)
            if batch.get_total_buffer_size() > 2 * piece_bytes:
                piece = piece.slice(0, rows_within(piece, wanted, 2 * piece_bytes))
            start += piece.num_rows
            yield piece

    def narrowed(self, names: Sequence[str]) -> Source:
        return self if set(names) >= set(self.schema.names) else _Narrowed(self, names)

    def take_sorted(self, indices: Indices) -> Iterator[pa.RecordBatch]:
        for batch, rows in self.by_batch(indices):
            yield from take_rows(batch, rows)

    def by_batch(self, indices: Indices, wanted_rows: int = 1) -> Iterator[tuple[pa.RecordBatch, Indices]]:
        """For indices that do not descend: each batch in turn, and their places in it. See `locate`."""
        usual_rows = 1 + PIECE_BYTES * self.rows // max(self.size, 1)
        has_repeats = bool(np.count_nonzero(indices[1:] == indices[:-1]))
        done = 0
        while done < len(indices):
            batch, offset = self.locate(first := int(indices[done]), wanted_rows)
            # Within a few megabytes at a time, so that their pages can be given back in between.
            reach = first + min(batch.num_rows - offset, usual_rows)
            rows = indices[done : indices.searchsorted(reach)] + (offset - first)
            while len(rows) > 1 and _may_be_large(batch, rows, has_repeats):
                rows = rows[: len(rows) // 2]
            yield batch, rows
            done += len(rows)


class _Narrowed(BatchSource):
    def __init__(self, whole: BatchSource, names: Sequence[str]) -> None:
        self._whole, self._names = whole, list(names)
        self.schema = pa.schema(map(whole.schema.field, names), whole.schema.metadata)
        self.rows, self.size = whole.rows, whole.size

    def locate(self, row: int, wanted_rows: int = 1) -> tuple[pa.RecordBatch, int]:
        batch, offset = self._whole.locate(row, wanted_rows)
        return batch.select(self._names), offset

    def routes(self) -> list[Route]:
        return renamed(self._whole.routes(), {name: name for name in self._names})

    def window(self, start: int, stop: int) -> Source:
        return self._whole.window(start, stop).narrowed(self._names)

    def describe(self) -> dict[str, Any]:
        return self._whole.describe()

    def check(self) -> None:
        self._whole.check()

    def paths(self) -> list[str]:
        return self._whole.paths()


def _up_to(max_bytes: int, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if (max_bytes := max_bytes - own_size_of(batch)) < 0:
            raise TooLarge
        yield batch


def _may_be_large(batch: pa.RecordBatch, rows: Indices, has_repeats: bool) -> bool:
    limit = 2 * PIECE_BYTES // (int(np.unique(rows, return_counts=True)[1].max()) if has_repeats else 1)
    return bool(batch.get_total_buffer_size() > limit and own_size_of(batch[rows[0] : rows[-1] + 1]) > limit)
