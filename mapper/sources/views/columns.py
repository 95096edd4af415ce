"""Views that keep the rows, and choose, rename or convert the columns."""

import base64
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from ...errors import MissingColumnError, SchemaError, suggest
from ...stored import stored
from ...values.batches import conform_in_pieces
from ...values.buffers import make_batch
from ...values.kinds import schema_to_bytes
from ...values.metadata import metadata_for
from ..source import Indices, Source
from .view import View


def check_columns(names: Sequence[str], schema: pa.Schema, argument: str) -> None:
    known = set(schema.names)
    for name in names:
        if name not in known:
            raise MissingColumnError(
                f"{argument} names {name!r}, but the dataset has no such column. {suggest(name, schema.names)}"
            )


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


@stored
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


@stored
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


@stored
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
