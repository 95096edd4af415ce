"""A result's shards. Apart from `results`, so that a worker reads them without importing pydantic."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pyarrow as pa

from ..errors import CorruptDataError, MapperError
from ..fs.errors import reading
from ..fs.interface import Location
from ..fs.paths import fs_of, parse_path, stamp_of
from ..results.layout import LAYERS_NAME, Layout
from ..results.segments import PLACE, Part
from ..stored import stored
from ..values.buffers import make_batch
from ..values.kinds import schema_from_bytes, schema_to_bytes
from .formats.arrow import FileReader
from .fragment import Fragment, Reader
from .fragments import FragmentSource
from .source import Indices, Source
from .views.rows import numbers_in

T = TypeVar("T")


@stored
@dataclass(frozen=True)
class Shard(Fragment):
    folder: str
    name: str
    rows: int
    size: int

    is_known_by_size: ClassVar[bool] = True

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.name}"

    def open(self) -> Reader:
        reader = self._reader()
        if reader.seek_rows[-1] != self.rows:
            raise pa.ArrowInvalid(f"it has {reader.seek_rows[-1]:,} rows instead of {self.rows:,}")
        return reader

    def _reader(self) -> Reader:
        return FileReader(self.path)

    def _present_size(self, is_open: bool) -> int:
        return os.stat(self.path).st_size

    def check(self, *, is_open: bool = False) -> None:
        try:
            size = self._present_size(is_open)
        except FileNotFoundError:
            if is_open:
                return  # The mapping still holds the old rows.
            raise CorruptDataError(
                f"the shard {self.path} is missing. If the result was replaced or moved since it was opened, "
                "load it again. Otherwise run its job again, which recomputes only what is missing."
            ) from None
        if size != self.size:
            raise self.unreadable(ValueError(f"it has {size:,} bytes instead of {self.size:,}"))

    def unreadable(self, error: Exception) -> MapperError:
        return CorruptDataError(
            f"the shard {self.path} is damaged: {error}. Run `mapper verify` on its folder, then its job "
            "again, which recomputes only the damaged shards."
        )


@stored
class RemoteShard(Shard):
    def _present_size(self, is_open: bool) -> int:
        if is_open:
            return self.size  # Nothing is mapped, and a fetch that comes short says so.
        with reading():
            return stamp_of(self.path).size


@stored
@dataclass(frozen=True)
class Layer(Shard):
    """Some columns of a shard, under other names."""

    columns: tuple[str, ...]
    schema_bytes: bytes
    """What they are read as, in the same order. If empty, they are read as they are."""

    def _reader(self) -> Reader:
        schema = schema_from_bytes(self.schema_bytes) if self.schema_bytes else None
        return self._wherever(lambda path: _LayerReader(path, self.columns, schema))

    def _present_size(self, is_open: bool) -> int:
        return self._wherever(os.stat).st_size

    def _wherever(self, use: Callable[[str], T]) -> T:
        """A result's layers move once, when its `path` is first used."""
        try:
            return use(self.path)
        except FileNotFoundError:
            if (aside := _aside_of(self.folder)) is None:
                raise
            return use(f"{aside}/{self.name}")

    def present_path(self) -> str:
        return present_path(self.path)

    def pruned(self, names: Sequence[str]) -> Fragment:
        return dataclasses.replace(self, **_narrowed(self.columns, self.schema_bytes, frozenset(names)))


@stored
class RemoteLayer(RemoteShard, Layer):
    pass


@functools.lru_cache(maxsize=1024)
def _aside_of(folder: str) -> Path | None:
    root, _, name = folder.rpartition("/")
    return Layout(parse_path(root)).layers_aside if name == LAYERS_NAME else None


def present_path(path: str) -> str:
    """Of a source's file, which may be a layer that has moved."""
    folder, _, name = path.rpartition("/")
    return f"{aside}/{name}" if (aside := _aside_of(folder)) and not os.path.exists(path) else path


@functools.lru_cache(maxsize=16)
def _narrowed(columns: tuple[str, ...], schema_bytes: bytes, names: frozenset[str]) -> dict[str, Any]:
    pairs = [
        pair for pair in zip(columns, schema_from_bytes(schema_bytes), strict=True) if pair[1].name in names
    ]
    schema = pa.schema([field for _, field in pairs])
    return {"columns": tuple(name for name, _ in pairs), "schema_bytes": schema_to_bytes(schema)}


class _LayerReader(FileReader):
    def __init__(self, path: str, columns: Sequence[str], schema: pa.Schema | None) -> None:
        super().__init__(path)
        self._indices = list(map(self.schema.get_field_index, columns))
        if -1 in self._indices:
            raise pa.ArrowInvalid(f"it lacks the column {columns[self._indices.index(-1)]!r}")
        self._shown = pa.schema(map(self.schema.field, self._indices)) if schema is None else schema

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        for batch in super().batches(seek_index):
            yield make_batch(self._shown, batch.num_rows, list(map(batch.column, self._indices)))


def _entry(path: Location, part: Part) -> tuple[str, str, int, int]:
    folder, _, name = str(path).rpartition("/")
    return folder, name, part.rows, part.size


def layer_source(
    files: Iterable[tuple[Location, Part]], schema: pa.Schema, stored_as: Mapping[str, str] | None = None
) -> Source:
    """The schema's columns from these files, end to end."""
    columns = tuple(stored_as[name] if stored_as else name for name in schema.names)
    data = schema_to_bytes(schema)
    layers = [
        (Layer if fs_of(path).can_map else RemoteLayer)(*_entry(path, part), columns, data)
        for path, part in files
    ]
    return FragmentSource(schema, layers, {})


def numbers_source(path: Location, part: Part) -> Source:
    """Its batches have whichever width of integer the file has."""
    kind = Layer if fs_of(path).can_map else RemoteLayer
    schema = pa.schema([(name, pa.int64()) for name in part.columns])
    return FragmentSource(schema, [kind(*_entry(path, part), part.columns, b"")], {})


def read_numbers(path: Location, part: Part, column: str = PLACE) -> Indices:
    return numbers_in(batch.select([column]) for batch in numbers_source(path, part).batches(0, part.rows))
