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

from ..errors import InputError
from ..fs.errors import writing_to
from ..fs.interface import AnyPath
from ..fs.paths import fs_of, stamp_of
from ..results.converted import converted_path, make_once
from ..results.segments import feed
from ..stored import stored
from ..values.batches import size_of
from .formats.arrow import inspect_stream
from .fragments import FragmentSource, of_files
from .source import BatchSource, Source
from .streams import write_stream
from .views.columns import Described

_CHANGED = (
    "the data in memory changed after the call began: a table may share memory with an array or a DataFrame. "
    "Leave that as it is until the job is done, or pass a copy."
)


@stored
class MemorySource(BatchSource):
    def __init__(self, table: pa.Table) -> None:
        self.schema, self.rows = table.schema, table.num_rows
        self._table = table
        self._batches = table.to_batches()
        self._starts = [0, *itertools.accumulate(batch.num_rows for batch in self._batches)]
        self.size = sum(map(size_of, self._batches))
        self._latest_digest: str | None = None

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
        digest = self._latest_digest = _digest_of_stream(self.schema, self._batches)
        return {"kind": "memory", "digest": digest}

    def on_disk(self, folder: AnyPath) -> Source:
        """The rows as they were last described. They are hashed as they are written, to be sure of that."""
        digest = self._latest_digest or self.describe()["digest"]
        path = folder / f"{digest}.arrows"
        folder.mkdir(exist_ok=True)
        # Never synced, since it is always checked before it is relied on.
        if not is_intact(path):
            with fs_of(path).replacing(path, durable=False) as file:
                if _digest_of_stream(self.schema, self._batches, file) != digest:
                    raise InputError(_CHANGED)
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


def check_spilled(source: Source, description: dict[str, Any]) -> None:
    """A later call may have described the same table again, after a change, and so decided what was written."""
    if (digests := _digests_in(description)) and digests != _digests_in(source.describe()):
        raise InputError(_CHANGED)


def _digests_in(description: Any) -> list[str]:
    if isinstance(description, list):
        return [digest for part in description for digest in _digests_in(part)]
    is_memory = description["kind"] == "memory"
    return [description["digest"]] if is_memory else _digests_in(description.get("of", []))


def keep(schema: pa.Schema, batches: Iterable[pa.RecordBatch], cache_dir: Path) -> tuple[Path, str]:
    """Write rows that can be read only once into the cache, under their hash."""
    with writing_to(cache_dir):
        cache_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_dir) as scratch:
            digest = _digest_of_stream(schema, batches, scratch)
            scratch.seek(0)
            path = converted_path(cache_dir, digest)
            return make_once(path, lambda file: shutil.copyfileobj(scratch, file)), digest


@stored
class Kept(Described):
    """Rows from `keep`. As those in memory, they are known by their hash, and a job holds them itself."""

    def __init__(self, path: Path, digest: str) -> None:
        schema, fragment = inspect_stream(stamp_of(path))
        super().__init__(
            FragmentSource(schema, [fragment], {}), {"kind": "memory", "digest": digest}, [str(path)]
        )

    def on_disk(self, folder: AnyPath) -> Source:
        path, kept = folder / f"{self._description['digest']}.arrows", Path(self._originals[0])
        folder.mkdir(exist_ok=True)
        if not is_intact(path):
            path.unlink(missing_ok=True)
            if fs_of(path).can_link(kept, folder):
                fs_of(path).copy(kept, path, durable=False)
            else:
                with fs_of(path).replacing(path, durable=False) as copy, open(kept, "rb") as file:
                    shutil.copyfileobj(file, copy)
        return open_spilled(path)


def spill(schema: pa.Schema, batches: Iterable[pa.RecordBatch], cache_dir: Path) -> Source:
    """As `Kept`, but known as a file, which is how stored jobs over a long query know it."""
    stamp = stamp_of(keep(schema, batches, cache_dir)[0])
    return of_files(schema, [inspect_stream(stamp)[1]])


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
        if copy is not None:
            copy.write(data)
        hasher.update(data)  # Afterwards, so that a change during the write shows.

    write_stream(types.SimpleNamespace(write=write, closed=False), schema, batches)
    return hasher.hexdigest()
