"""Views that keep the rows, and choose, rename or convert the columns."""

import base64
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from ...errors import MissingColumnError, OptionError, SchemaError, suggest
from ...stored import stored
from ...values.batches import conform_in_pieces
from ...values.buffers import make_batch
from ...values.columns import arrow_column
from ...values.embedding import in_pieces, outside_bytes
from ...values.encode import Site
from ...values.facts import INPUT
from ...values.intake import must_convert
from ...values.kinds import opens_files, same_type, schema_to_bytes
from ...values.metadata import features_of, metadata_for, overrides, tagged_fields, with_declared
from ...values.place import Place
from ...values.portable import from_portable, original_schema
from ..scattered.routes import Route, renamed
from ..source import Indices, Source
from .view import View


def check_columns(names: Sequence[str], schema: pa.Schema, argument: str) -> None:
    known = set(schema.names)
    for name in names:
        if name not in known:
            raise MissingColumnError(
                f"{argument} names {name!r}, but the dataset has no such column. {suggest(name, schema.names)}"
            )


def named_columns(given: Any, schema: pa.Schema, call: str) -> list[str]:
    """From one name, or a list of them."""
    names = list(given) if isinstance(given, list | tuple) else [given]
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise OptionError(f"{call} takes a column's name, or a list of different ones, not {given!r:.60}.")
    check_columns(names, schema, call)
    return names


class _ColumnView(View):
    """Has the same rows as its inner source."""

    @abstractmethod
    def _convert(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]: ...

    @property
    def _read(self) -> Source:
        """The inner source, as it is best read."""
        return self.inner

    def _convert_all(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (piece for batch in batches for piece in self._convert(batch))

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        return self._convert_all(self._read.batches(start, stop))

    def locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        batch, offset = self.inner.locate(row)
        return self._convert(batch.slice(offset, 1))[0], 0

    def take_sorted(self, indices: Indices) -> Iterator[pa.RecordBatch]:
        return self._convert_all(self._read.take_sorted(indices))

    def _take_from_batches(self, indices: Indices, max_bytes: int | None) -> list[pa.RecordBatch]:
        return list(self._convert_all(self._read.take(indices, max_bytes)))

    def window(self, start: int, stop: int) -> Source:
        view = self._over(self.inner.window(start, stop))
        view.rows, view.size = view.inner.rows, view.inner.size
        return view


@stored
class Projection(_ColumnView):
    """Some of the columns, by their names in `inner`, under new names."""

    __slots__ = ("_narrowed",)
    _narrowed: Source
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

    @property
    def names(self) -> dict[str, str]:
        return self._names

    def _convert(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        return [make_batch(self.schema, batch.num_rows, [batch.column(name) for name in self._names])]

    @property
    def _read(self) -> Source:
        try:
            return self._narrowed
        except AttributeError:
            self._narrowed = self.inner.narrowed(list(self._names))
            return self._narrowed

    def table(self, start: int, stop: int) -> pa.Table:
        if not self._names:
            return super().table(start, stop)
        table = self._read.table(start, stop)
        return pa.Table.from_arrays(list(map(table.column, self._names)), schema=self.schema)

    def routes(self) -> list[Route]:
        return renamed(self.inner.routes(), self._names)

    def narrowed(self, names: Sequence[str]) -> Source:
        return self

    def pruned(self, names: Sequence[str]) -> Source:
        wanted = set(names)
        return Projection(self.inner, {old: new for old, new in self._names.items() if new in wanted})

    def describe(self) -> dict[str, Any]:
        return {"kind": "columns", "names": list(map(list, self._names.items())), "of": self.inner.describe()}


@stored
class Cast(_ColumnView):
    """The rows under another schema: columns match by name, convert exactly, and are null if absent."""

    __slots__ = ("_unpinned",)
    _unpinned: list[str]

    def __init__(self, inner: Source, schema: pa.Schema) -> None:
        super().__init__(inner, schema, inner.rows)

    def _convert(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        try:
            return conform_in_pieces(self._prepared(batch), self.schema)
        except SchemaError as error:
            raise SchemaError(f"in {next(iter(self.paths()), 'the table')}, {error}") from None

    def _prepared(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch

    @property
    def _media_made_plain(self) -> list[str]:
        try:
            return self._unpinned
        except AttributeError:
            media = {one.name for one in self.inner.schema if opens_files(one.type)}
            self._unpinned = [
                one.name for one in self.schema if one.name in media and not opens_files(one.type)
            ]
            return self._unpinned

    def _convert_all(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        if lost := self._media_made_plain:
            # A few bytes of references become their files.
            batches = (piece for one in batches for piece in in_pieces(one, outside_bytes(one.select(lost))))
        return super()._convert_all(batches)

    def pruned(self, names: Sequence[str]) -> Source:
        wanted, stored_names = set(names), set(self.inner.schema.names)
        view = self._over(self.inner.pruned([name for name in names if name in stored_names]))
        view.schema = pa.schema(
            [field for field in self.schema if field.name in wanted], self.schema.metadata
        )
        return view

    def narrowed(self, names: Sequence[str]) -> Source:
        return self._narrowed_to_schema()

    def routes(self) -> list[Route]:
        """Those of the inner source, if only the order of columns or their metadata changes."""
        old = {field.name: field for field in self.inner.schema}
        is_same = type(self) is Cast and all(
            field.name in old
            and same_type(old[field.name].type, field.type)
            and field.nullable >= old[field.name].nullable
            for field in self.schema
        )
        return renamed(self.inner.routes(), {name: name for name in self.schema.names}) if is_same else []

    def describe(self) -> dict[str, Any]:
        schema = base64.b64encode(schema_to_bytes(self.schema)).decode()
        return {"kind": "cast", "schema": schema, "of": self.inner.describe()}


@stored
class FeatureCast(Cast):
    """Some columns gain a feature, which takes values of other types: names, paths or text."""

    def _prepared(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        old = tagged_fields(self.inner.schema)
        for name, field in tagged_fields(self.schema).items():
            if must_convert(old[name], field):
                site = Site(Place(name, field, is_declared=True), int)
                encoded = arrow_column(batch[name], INPUT, old[name]).encode(site)
                batch = batch.set_column(batch.schema.get_field_index(name), name, encoded.array)
        return batch

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "kind": "features"}


@stored
class Restored(Cast):
    """The types that `to_parquet` had to give up."""

    def _prepared(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return make_batch(
            self.schema, batch.num_rows, [from_portable(batch[one.name], one) for one in self.schema]
        )


def restored(source: Source) -> Source:
    return source if (schema := original_schema(source.schema)) is None else Restored(source, schema)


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

    def take(self, indices: Indices, max_bytes: int | None = None) -> list[pa.RecordBatch]:
        return self.inner.take(indices, max_bytes)

    def table(self, start: int, stop: int) -> pa.Table:
        return self.inner.table(start, stop)

    def routes(self) -> list[Route]:
        return self.inner.routes()

    def peek(self, row: int) -> list[Any] | None:
        return self.inner.peek(row)

    def window(self, start: int, stop: int) -> Source:
        return self.inner.window(start, stop)

    def describe(self) -> dict[str, Any]:
        return self._description

    def paths(self) -> list[str]:
        return self._originals


def has_layers(source: Source) -> bool:
    """Whether it is a result that is read from its layers."""
    return isinstance(source, Described) and source.describe()["kind"] == "result"


def declare(source: Source, declared: pa.Schema, ends_features: bool = False) -> Source:
    """The source with the declared types for those of its columns that have one."""
    if not len(declared):
        return source
    old, new = tagged_fields(source.schema), tagged_fields(declared)
    fields = [declared.field(one.name) if one.name in new else one for one in source.schema]
    intact = {
        one.name: one.name
        for one, field in zip(source.schema, fields, strict=True)
        if one.type == field.type
        and not (one.name in new and (ends_features or overrides(new[one.name], old[one.name])))
    }
    schema = pa.schema(fields, metadata_for(source.schema, intact))
    if features_of(declared):
        schema = with_declared(schema, declared)
    gains_feature = any(must_convert(old[name], new[name]) for name in old.keys() & new.keys())
    return FeatureCast(source, schema) if gains_feature else cast(source, schema)
