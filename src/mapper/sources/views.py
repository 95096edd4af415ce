"""Sources that show another source's rows differently, and copy none of them."""

from __future__ import annotations

import base64
import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ..errors import MissingColumnError, SchemaError, suggest
from ..storage.paths import AnyPath
from ..store.files import replacing
from ..values.batches import conform_in_pieces, cut
from ..values.buffers import make_batch
from ..values.kinds import schema_to_bytes
from ..values.metadata import metadata_for
from .source import PIECE_BYTES, Indices, Source

GATHER_BYTES = 16 << 20
MAX_GATHER_ROWS = 1 << 16


def check_columns(names: Sequence[str], schema: pa.Schema, argument: str) -> None:
    known = set(schema.names)
    for name in names:
        if name not in known:
            raise MissingColumnError(
                f"{argument} names {name!r}, but the dataset has no such column. {suggest(name, schema.names)}"
            )


class View(Source):
    def __init__(self, inner: Source, schema: pa.Schema, rows: int) -> None:
        self.inner = inner
        self.schema = schema
        self.rows = rows
        self.size = inner.size * rows // max(inner.rows, 1)

    def _over(self, inner: Source) -> View:
        view = copy.copy(self)
        view.inner = inner
        return view

    def check(self) -> None:
        self.inner.check()

    def paths(self) -> list[str]:
        return self.inner.paths()

    def on_disk(self, folder: AnyPath) -> Source:
        return self._over(self.inner.on_disk(folder))

    def pruned(self, names: Sequence[str]) -> Source:
        return self._over(self.inner.pruned(names))


class _ColumnView(View):
    """Has the same rows as its inner source."""

    @abstractmethod
    def _convert(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]: ...

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        return (piece for batch in self.inner.batches(start, stop) for piece in self._convert(batch))

    def locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        batch, offset = self.inner.locate(row)
        return self._convert(batch.slice(offset, 1))[0], 0

    def take_sorted(self, indices: Indices) -> list[pa.RecordBatch]:
        return [piece for batch in self.inner.take_sorted(indices) for piece in self._convert(batch)]

    def window(self, start: int, stop: int) -> Source:
        view = self._over(self.inner.window(start, stop))
        view.rows, view.size = view.inner.rows, view.inner.size
        return view


class Projection(_ColumnView):
    """Some of the columns, by their names in `inner`, under new names."""

    _names: dict[str, str]

    def __init__(self, inner: Source, names: dict[str, str]) -> None:
        if isinstance(inner, Projection):
            sources = {new: old for old, new in inner._names.items()}
            inner, names = inner.inner, {sources[old]: new for old, new in names.items()}
        fields = [inner.schema.field(old).with_name(new) for old, new in names.items()]
        super().__init__(
            inner.pruned(list(names)), pa.schema(fields, metadata_for(inner.schema, names)), inner.rows
        )
        self._names = names

    def _convert(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        return [make_batch(self.schema, batch.num_rows, [batch.column(name) for name in self._names])]

    def pruned(self, names: Sequence[str]) -> Source:
        return Projection(self.inner, {old: new for old, new in self._names.items() if new in names})

    def describe(self) -> dict[str, Any]:
        return {"kind": "columns", "names": list(map(list, self._names.items())), "of": self.inner.describe()}


class Cast(_ColumnView):
    """The rows under another schema: columns match by name, convert exactly, and are null if absent."""

    def __init__(self, inner: Source, schema: pa.Schema) -> None:
        super().__init__(inner, schema, inner.rows)

    def _convert(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        try:
            return conform_in_pieces(batch, self.schema)
        except SchemaError as error:
            raise SchemaError(f"in {next(iter(self.paths()), 'the table')}, {error}") from None

    def pruned(self, names: Sequence[str]) -> Source:
        view = self._over(self.inner.pruned([name for name in names if name in self.inner.schema.names]))
        view.schema = pa.schema([field for field in self.schema if field.name in names], self.schema.metadata)
        return view

    def describe(self) -> dict[str, Any]:
        schema = base64.b64encode(schema_to_bytes(self.schema)).decode()
        return {"kind": "cast", "schema": schema, "of": self.inner.describe()}


def cast(source: Source, schema: pa.Schema) -> Source:
    return source if source.schema.equals(schema, check_metadata=True) else Cast(source, schema)


class Selection(View):
    """Rows of another source, by index. A range takes no memory."""

    def __init__(self, inner: Source, indices: range | Indices) -> None:
        if isinstance(inner, Selection):
            indices = inner._pick(indices)
            inner = inner.inner
        super().__init__(inner, inner.schema, len(indices))
        self._indices = indices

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
        block = min(1 + GATHER_BYTES * self.rows // max(self.size, 1), MAX_GATHER_ROWS)
        for first in range(0, len(indices), block):
            for batch in self.inner.take(np.asarray(indices[first : first + block], np.int64)):
                yield from cut(batch, batch.num_rows, PIECE_BYTES)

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
        indices = self._indices
        if isinstance(indices, range):
            return {
                "kind": "range",
                "range": [indices.start, indices.stop, indices.step],
                "of": self.inner.describe(),
            }
        return {
            "kind": "rows",
            "digest": xxhash.xxh3_128_hexdigest(self._index_bytes()),
            "of": self.inner.describe(),
        }

    def _index_bytes(self) -> Any:
        return np.ascontiguousarray(self._indices, "<i8").view(np.uint8)

    def on_disk(self, folder: AnyPath) -> Source:
        if not isinstance(self._indices, range):
            folder.mkdir(exist_ok=True)
            data = self._index_bytes()
            with replacing(folder / f"{xxhash.xxh3_128_hexdigest(data)}.indices", durable=False) as file:
                file.write(data)
        return super().on_disk(folder)


class Described(_ColumnView):
    """Known by the files that the user named, however they were converted and joined to be read."""

    def __init__(self, inner: Source, description: dict[str, Any], originals: list[str]) -> None:
        super().__init__(inner, inner.schema, inner.rows)
        self._description = description
        self._originals = originals

    def _convert(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        return [batch]

    def locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        return self.inner.locate(row)

    def peek(self, row: int) -> list[Any] | None:
        return self.inner.peek(row)

    def window(self, start: int, stop: int) -> Source:
        return self.inner.window(start, stop)

    def describe(self) -> dict[str, Any]:
        return self._description

    def paths(self) -> list[str]:
        return self._originals


def declare(source: Source, declared: pa.Schema) -> Source:
    """The source with the declared types for those of its columns that have one."""
    types = {field.name: field for field in declared}
    fields = [types.get(field.name, field) for field in source.schema]
    intact = {
        old.name: old.name for old, new in zip(source.schema, fields, strict=True) if old.type == new.type
    }
    return cast(source, pa.schema(fields, metadata_for(source.schema, intact)))
