"""The interface that datasets, planners and workers read rows through."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..fs.interface import AnyPath
from ..values.batches import MAX_UNJOINED_PIECES, coalesce, reorder, rows_within, take_rows
from ..values.kinds import schema_from_bytes, schema_to_bytes

PIECE_BYTES = 4 << 20

Indices = NDArray[np.int64]


def as_array(numbers: Sequence[int] | Indices) -> Indices:
    if isinstance(numbers, range):  # NumPy would take it an item at a time.
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return np.asarray(numbers, np.int64)


class Source(ABC):
    """Immutable rows. A source pickles small, unless it holds them in memory."""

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
    def take_sorted(self, indices: Indices) -> list[pa.RecordBatch]:
        """The rows at these indices, which do not descend."""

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

    def take(self, indices: Indices) -> list[pa.RecordBatch]:
        if len(indices) and (indices[1:] >= indices[:-1]).all():
            return coalesce(self.take_sorted(indices))
        # Read in row order, so that no file is opened, and no Parquet row group decoded, twice.
        order = np.argsort(indices, kind="stable")
        return reorder(self.take_sorted(indices[order]), np.argsort(order)) if len(indices) else []

    def peek(self, row: int) -> list[Any] | None:
        """The row's values as Python's, where that is cheaper than `locate`. Otherwise None."""
        return None

    def table(self, start: int, stop: int) -> pa.Table:
        pieces, joined = self.batches(start, stop), []
        # Joined as they come: each small piece would otherwise keep its file mapped.
        while group := list(itertools.islice(pieces, MAX_UNJOINED_PIECES)):
            joined += coalesce(group)
        return pa.Table.from_batches(joined, self.schema)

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
        usual_rows = 1 + PIECE_BYTES * self.rows // max(self.size, 1)
        while start < stop:
            wanted = min(stop - start, usual_rows)
            batch, offset = self.locate(start, wanted)
            piece = batch.slice(offset, wanted)
            if batch.get_total_buffer_size() > 2 * PIECE_BYTES:
                piece = piece.slice(0, rows_within(piece, wanted, 2 * PIECE_BYTES))
            start += piece.num_rows
            yield piece

    def take_sorted(self, indices: Indices) -> list[pa.RecordBatch]:
        found: list[pa.RecordBatch] = []
        done = 0
        while done < len(indices):
            batch, offset = self.locate(first := int(indices[done]))
            start = first - offset
            # Within a few megabytes at a time, so that their pages can be given back in between.
            reach = min(start + batch.num_rows, first + 1 + PIECE_BYTES * self.rows // max(self.size, 1))
            end = int(np.searchsorted(indices, reach))
            found += take_rows(batch, indices[done:end] - start)
            done = end
        return found
