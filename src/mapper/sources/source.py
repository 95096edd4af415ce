"""The interface that datasets, planners and workers read rows through."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..values.batches import coalesce
from ..values.kinds import schema_from_bytes, schema_to_bytes

PIECE_BYTES = 4 << 20


class Source(ABC):
    """Immutable rows. A source pickles small, unless it holds them in memory."""

    schema: pa.Schema
    rows: int

    @property
    @abstractmethod
    def size(self) -> int:
        """Roughly the bytes that the rows take."""

    @abstractmethod
    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """The rows in order, in non-empty pieces of about `PIECE_BYTES` at most."""

    @abstractmethod
    def take(self, indices: Sequence[int]) -> list[pa.RecordBatch]:
        """The rows at these indices, in this order."""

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

    def on_disk(self, folder: Path) -> Source:
        """The same rows, readable by other processes: what is in memory is written to `folder`."""
        return self

    def table(self, start: int, stop: int) -> pa.Table:
        return pa.Table.from_batches(coalesce(list(self.batches(start, stop))), self.schema)

    def __getstate__(self) -> dict[str, Any]:
        # As IPC bytes, a schema does not need its extension types to be importable.
        return {**vars(self), "schema": schema_to_bytes(self.schema)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, schema=schema_from_bytes(state["schema"]))
