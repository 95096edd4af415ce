"""Write the output of one range as Arrow files, flushed by bytes and checksummed on the way."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import SchemaError
from ..fs.interface import AnyPath
from ..values.batches import coalesce, compact, size_of, with_dictionaries_of
from ..values.buffers import TooLarge, from_numbers
from ..values.conform import conform_batch
from ..values.kinds import schema_to_bytes
from .layout import Layout, shard_names
from .segments import Checksum, Part

FLUSH_BYTES = 1 << 20
WRITEBACK_BYTES = 8 << 20
NUMBERS_A_BATCH = 1 << 18
_FORMAT = pa.ipc.IpcWriteOptions()
"""Given, or Arrow would take it from the environment."""


class Written(NamedTuple):
    """Shards that are not yet committed, and the different schemas among them."""

    parts: tuple[Part, ...]
    schemas: tuple[bytes, ...]
    rows: int
    passed: tuple[str, ...] = ()
    numbers: Part | None = None
    linked: int = 0
    """These three are as in a `Segment`."""


class ShardWriter:
    """Usually writes one file. It starts another when the schema widens or a dictionary changes."""

    def __init__(self, layout: Layout, start_row: int, durable: bool) -> None:
        self.parts: list[Part] = []
        self.schemas: set[bytes] = set()
        self._layout = layout
        self._names = shard_names(start_row)
        self._durable = durable
        self._file: _ShardFile | None = None
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts) + (self._file.size if self._file else 0)

    @property
    def written(self) -> Written:
        return Written(tuple(self.parts), tuple(self.schemas), sum(part.rows for part in self.parts))

    @property
    def is_flushed(self) -> bool:
        return not self._pending

    def add(self, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        if self._pending and not batch.schema.equals(self._pending[0].schema, check_metadata=True):
            try:
                self._pending = [conform_batch(one, batch.schema) for one in self._pending]
            except (SchemaError, TooLarge):
                self.flush()
        self._pending.append(batch := compact(batch))
        self._pending_bytes += size_of(batch)
        if self._pending_bytes >= FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        batches, self._pending, self._pending_bytes = coalesce(self._pending), [], 0
        for batch in batches:
            if self._file is None or not self._file.try_to_write(batch):
                self.start_file(batch.schema).try_to_write(batch)

    def add_numbers(self, columns: Mapping[str, NDArray[Any]]) -> Part:
        """Write row numbers as a file of their own, which is then the last of the parts."""
        self.close()
        largest = max(int(numbers.max(initial=0)) for numbers in columns.values())
        dtype = np.promote_types(np.min_scalar_type(largest), np.uint16)
        schema = pa.schema([(name, pa.from_numpy_dtype(dtype)) for name in columns])
        file = self._file = _ShardFile(self._layout, next(self._names), schema, self._durable)
        for start in range(0, len(next(iter(columns.values()))), NUMBERS_A_BATCH):
            arrays = [
                from_numbers(one[start : start + NUMBERS_A_BATCH].astype(dtype)) for one in columns.values()
            ]
            file.try_to_write(pa.RecordBatch.from_arrays(arrays, schema=schema))
        self._close_file()
        return self.parts[-1]

    def link(self, part: Part, path: AnyPath) -> Part:
        """Take another job's file for a part."""
        self.close()
        self.parts.append(linked := dataclasses.replace(part, path=next(self._names)))
        self._layout.fs.copy(path, self._layout.uncommitted(linked.path), durable=self._durable)
        return linked

    def drop(self, parts: Collection[Part]) -> None:
        self.parts = [part for part in self.parts if part not in parts]
        self._unlink([part.path for part in parts])

    def start_file(self, schema: pa.Schema) -> _ShardFile:
        self._close_file()
        self._file = _ShardFile(self._layout, next(self._names), schema, self._durable)
        self.schemas.add(schema_to_bytes(schema))
        return self._file

    def close(self) -> None:
        self.flush()
        self._close_file()

    def _close_file(self) -> None:
        if self._file is not None:
            self.parts.append(self._file.close())
            self._file = None

    def savepoint(self) -> int:
        """Ends the present file, so that all that follows can be taken back."""
        self.close()
        return len(self.parts)

    def discard(self) -> None:
        """Give the space back at once: a full disk is the likeliest reason to be here."""
        self.roll_back(0)

    def roll_back(self, savepoint: int) -> None:
        names = [part.path for part in self.parts[savepoint:]]
        del self.parts[savepoint:]
        self._pending, self._pending_bytes = [], 0
        if self._file is not None:
            names.append(self._file.name)
            self._file.abandon()
            self._file = None
        self._unlink(names)

    def _unlink(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                self._layout.uncommitted(name).unlink()


class _Sink:
    """What Arrow writes to. It must not lead back to its writer: no collector sees a cycle through C++."""

    closed = False

    def __init__(self, file: Any) -> None:
        self.file, self.size, self.checksum = file, 0, Checksum()

    def write(self, data: Any) -> None:
        self.checksum.update(data)
        self.size += self.file.write(data)


class _ShardFile:
    def __init__(self, layout: Layout, name: str, schema: pa.Schema, durable: bool) -> None:
        self.name = name
        self._schema = schema
        self._rows = 0
        self._model: pa.RecordBatch | None = None
        self._fs = layout.fs
        self._written_back = 0 if durable else sys.maxsize
        self._sink = _Sink(layout.fs.create(layout.uncommitted(name)))
        self._writer = pa.ipc.new_file(pa.PythonFile(self._sink, "w"), schema, options=_FORMAT)

    @property
    def size(self) -> int:
        return self._sink.size

    def try_to_write(self, batch: pa.RecordBatch) -> bool:
        if not batch.schema.equals(self._schema, check_metadata=True):
            return False
        if self._model is None:
            self._model = batch.slice(0, 0)
        elif (batch := with_dictionaries_of(self._model, batch)) is None:
            return False
        self._writer.write_batch(batch)
        self._rows += batch.num_rows
        if self.size - self._written_back >= WRITEBACK_BYTES:
            self._fs.start_sync(self._sink.file, self._written_back, self.size)
            self._written_back = self.size
        return True

    def close(self) -> Part:
        self._writer.close()
        self._sink.file.close()
        return Part(self.name, self._rows, tuple(self._schema.names), self.size, str(self._sink.checksum))

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._sink.file.close()
