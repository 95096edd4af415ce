"""Rows held in the caller's memory. A job writes them to a file once, for its workers to map."""

import bisect
import itertools
import shutil
import tempfile
import types
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import xxhash

from ..fs.errors import writing_to
from ..fs.interface import AnyPath
from ..fs.paths import fs_of, stamp_of
from ..results.converted import converted_path, make_once
from ..results.segments import feed
from ..stored import stored
from ..values.batches import size_of
from .formats.arrow import inspect_stream, write_stream
from .fragments import FragmentSource
from .source import BatchSource, Source


@stored
class MemorySource(BatchSource):
    def __init__(self, table: pa.Table) -> None:
        self.schema, self.rows = table.schema, table.num_rows
        self._table = table
        self._batches = table.to_batches()
        self._starts = [0, *itertools.accumulate(batch.num_rows for batch in self._batches)]
        self.size = sum(map(size_of, self._batches))

    def locate(self, row: int, wanted_rows: int = 1) -> tuple[pa.RecordBatch, int]:
        index = bisect.bisect_right(self._starts, row) - 1
        return self._batches[index], row - self._starts[index]

    def window(self, start: int, stop: int) -> Source:
        return MemorySource(self._table.slice(start, stop - start))

    def check(self) -> None:
        pass

    def paths(self) -> list[str]:
        return []

    def describe(self) -> dict[str, Any]:
        # Hashed every time: the table may share memory with an array that its owner has changed.
        return {"kind": "memory", "digest": _digest_of_stream(self.schema, self._batches)}

    def on_disk(self, folder: AnyPath) -> Source:
        path = folder / f"{self.describe()['digest']}.arrows"
        folder.mkdir(exist_ok=True)
        # Never synced, since it is always checked before it is relied on.
        if not is_intact(path):
            with fs_of(path).replacing(path, durable=False) as file:
                write_stream(file, self.schema, self._batches)
        return open_spilled(path)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled by Arrow, a slice would carry the whole of its table.
        sink = pa.BufferOutputStream()
        write_stream(sink, self.schema, self._batches)
        return _from_stream, (sink.getvalue(),)


@stored
def _from_stream(data: pa.Buffer) -> MemorySource:
    return MemorySource(pa.ipc.open_stream(data).read_all())


def open_spilled(path: AnyPath) -> Source:
    schema, fragment = inspect_stream(stamp_of(path))
    return FragmentSource(schema, [fragment], {"kind": "memory", "digest": _digest_in(path)})


def spill(schema: pa.Schema, batches: Iterable[pa.RecordBatch], cache_dir: Path) -> Source:
    """Rows that can be read only once, kept in the cache under their hash."""
    with writing_to(cache_dir):
        cache_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_dir) as scratch:
            digest = _digest_of_stream(schema, batches, scratch)
            scratch.seek(0)
            path = make_once(
                converted_path(cache_dir, digest), lambda file: shutil.copyfileobj(scratch, file)
            )
    stamp = stamp_of(path)
    fragment = inspect_stream(stamp)[1]
    return FragmentSource(
        schema, [fragment], {"kind": "files", "files": [{**vars(stamp), "rows": fragment.rows}]}
    )


def _digest_in(spilled: AnyPath) -> str:
    return spilled.name.partition(".")[0]


def is_intact(spilled: AnyPath) -> bool:
    """A spilled file is named by its hash."""
    hasher = xxhash.xxh3_128()
    try:
        feed(hasher.update, spilled)
    except FileNotFoundError:
        return False
    return hasher.hexdigest() == _digest_in(spilled)


def _digest_of_stream(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], copy: IO[bytes] | None = None
) -> str:
    hasher = xxhash.xxh3_128()

    def write(data: Any) -> None:
        hasher.update(data)
        if copy is not None:
            copy.write(data)

    write_stream(types.SimpleNamespace(write=write, closed=False), schema, batches)
    return hasher.hexdigest()
