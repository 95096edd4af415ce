"""Rows held in the caller's memory. A job writes them to a file once, for its workers to map."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from ..errors import InputError, MapperError
from ..store.files import replacing
from ..values.batches import compact, cut
from .fragment import Fragment, Reader, Stamp
from .fragments import FragmentSource
from .ipc import inspect_stream
from .source import PIECE_BYTES, Source


class MemorySource(FragmentSource):
    def __init__(self, table: pa.Table) -> None:
        self._table = table
        super().__init__(table.schema, [_Table(table)], {})

    def describe(self) -> dict[str, Any]:
        # Hashed every time: the table may share memory with an array that its owner has changed.
        sink = _HashingSink()
        self._write(sink)
        return {"kind": "memory", "digest": sink.hasher.hexdigest()}

    def on_disk(self, folder: Path) -> Source:
        path = spilled_path(folder, self.describe())
        folder.mkdir(exist_ok=True)
        # Never synced: it is checked against its digest before a later process relies on it.
        with replacing(path, durable=False) as file:
            self._write(file)
        return open_spilled(path)

    def _write(self, sink: Any) -> None:
        with pa.ipc.new_stream(pa.PythonFile(sink, "w"), self.schema) as writer:
            for batch in self._table.to_batches():
                for piece in cut(batch, batch.num_rows, PIECE_BYTES):
                    writer.write_batch(compact(piece))

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled by Arrow, a slice would carry the whole of its table.
        sink = pa.BufferOutputStream()
        self._write(sink)
        return _from_stream, (sink.getvalue(),)


def _from_stream(data: pa.Buffer) -> MemorySource:
    return MemorySource(pa.ipc.open_stream(data).read_all())


def spilled_path(folder: Path, description: dict[str, Any]) -> Path:
    return folder / f"{description['digest']}.arrows"


def open_spilled(path: Path) -> Source:
    schema, fragment = inspect_stream(Stamp.of(str(path)))
    return FragmentSource(schema, [fragment], {"kind": "memory", "digest": path.stem})


def is_intact(spilled: Path) -> bool:
    hasher = xxhash.xxh3_128()
    try:
        with spilled.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    except OSError:
        return False
    return hasher.hexdigest() == spilled.stem


class _HashingSink:
    closed = False

    def __init__(self) -> None:
        self.hasher = xxhash.xxh3_128()
        self.write = self.hasher.update


class _Table(Fragment, Reader):
    path = None

    def __init__(self, table: pa.Table) -> None:
        self._batches = table.to_batches()
        self.rows = table.num_rows
        self.size = table.get_total_buffer_size()
        self.seek_rows = [0, *itertools.accumulate(batch.num_rows for batch in self._batches)]

    def open(self) -> Reader:
        return self

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        return map(self._batches.__getitem__, range(seek_index, len(self._batches)))

    def check(self, *, is_open: bool = False) -> None:
        pass

    def unreadable(self, error: Exception) -> MapperError:
        return InputError(f"the table is not valid Arrow data: {error}")
