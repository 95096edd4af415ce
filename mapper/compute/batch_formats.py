"""A batch as the function gets it, in each format, and the columns that the call leaves."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from ..values.columns import KEEP, OutputColumn, arrow_column, as_column
from ..values.decode import decode_column
from ..values.embedding import exported_table
from ..values.facts import INPUT, TYPED
from ..values.kinds import contains, opens_files, same_type
from ..values.tables import UnstorableRow
from .calling import wrong_return
from .plan import Plan
from .row import DELETED, Row, Seen, UnreadColumn, new_row, updates_of

_TO_REMOVE = b"mapper.remove"


class Batch(ABC):
    """For one call."""

    argument: Any

    def __init__(
        self, table: pa.Table, fields: dict[str, pa.Field], plan: Plan, row_class: type[Row]
    ) -> None:
        self._table = self._as_given = table
        self._fields = fields
        self._removed = plan.removed
        self._shown = [name for name in fields if name not in plan.hidden_columns]
        self._open(plan, row_class)
        if not isinstance(self.argument, Row):  # What is read of a table cannot be seen.
            row_class._seen.read.update(plan.input_columns or self._shown)
            row_class._seen.lists |= plan.input_columns is None

    @abstractmethod
    def _open(self, plan: Plan, row_class: type[Row]) -> None:
        """Set `argument`."""

    @abstractmethod
    def _updates(self, returned: Mapping[Any, Any] | None) -> dict[Any, Any]:
        """By column: what the function gave for it, `KEEP` or `DELETED`."""

    def columns_after(self, returned: Any) -> tuple[dict[str, OutputColumn], bool]:
        """The output's columns, and whether they were merged into the batch or replace it."""
        if isinstance(returned, pa.Table | pa.RecordBatch):
            return self._from_table(returned), False
        pandas = sys.modules.get("pandas")
        if pandas is not None and isinstance(returned, pandas.DataFrame):
            return self._columns(self._from_frame(returned)), False
        polars = sys.modules.get("polars")
        if polars is not None and isinstance(returned, polars.DataFrame):
            return self._columns(self._from_polars(returned)), False
        if returned is not None and not isinstance(returned, Mapping):
            raise wrong_return(returned, "a dict of columns, an Arrow table, a DataFrame or None")
        untouched = {name: DELETED if name in self._removed else KEEP for name in self._fields}
        return self._columns({**untouched, **self._updates(returned)}), True

    def _columns(self, updates: dict[Any, Any]) -> dict[str, OutputColumn]:
        return {
            name: self._kept(name) if value is KEEP or self._is_given(name, value) else as_column(name, value)
            for name, value in updates.items()
            if value is not DELETED
        }

    def _as_arrow(self, plan: Plan) -> pa.Table:
        """Arrow data cannot read a file on first touch, so it comes with the bytes."""
        wanted = set(plan.input_columns or self._shown)
        media = [name for name in self._shown if name in wanted and opens_files(self._fields[name].type)]
        for name in media:
            whole = exported_table(self._table.select([name]))
            index = self._table.schema.get_field_index(name)
            self._as_given = self._as_given.set_column(index, whole.field(0), whole[0])
        return self._as_given.select(self._shown) if plan.hidden_columns else self._as_given

    def _kept(self, name: str) -> OutputColumn:
        return arrow_column(self._table[name], INPUT, self._fields[name])

    def _is_given(self, name: str, data: Any) -> bool:
        """Whether this is the input's own column, and not merely an equal one."""
        if not isinstance(data, pa.ChunkedArray) or name not in self._fields:
            return False
        own = self._as_given[name]
        return (
            same_type(data.type, own.type)
            and list(map(_memory, data.chunks)) == list(map(_memory, own.chunks))
            and (not contains(own.type, pa.types.is_dictionary) or data.equals(own))
        )

    def _from_table(self, table: pa.Table | pa.RecordBatch) -> dict[str, OutputColumn]:
        columns: dict[str, OutputColumn] = {}
        for field, data in zip(table.schema, table.columns, strict=True):
            metadata = dict(field.metadata or {})
            if metadata.pop(_TO_REMOVE, None) and field.name in self._removed:
                continue
            if field.name in columns:
                raise UnstorableRow(
                    f"the returned table has two columns named {field.name!r}. Use set_column."
                )
            field = pa.field(field.name, field.type, field.nullable, metadata or None)
            is_given = self._is_given(field.name, data) and field.equals(
                self._as_given.field(field.name), True
            )
            columns[field.name] = (
                self._kept(field.name) if is_given else arrow_column(data, TYPED, field.with_name(""))
            )
        return columns

    def _from_polars(self, frame: Any) -> dict[Any, Any]:
        return dict(frame.to_dict())

    def _from_frame(self, frame: Any) -> dict[Any, Any]:
        from ..values.frames import TrackedFrame, series_of

        try:
            series = series_of(frame)
        except ValueError as error:
            raise UnstorableRow(f"{error}. Rename one.") from None
        if isinstance(frame, TrackedFrame):
            dropped = self._removed - frame.assigned_columns
            return {name: one for name, one in series.items() if name not in dropped}
        return series


def _memory(array: pa.Array) -> object:
    children = map(array.field, range(array.type.num_fields)) if pa.types.is_struct(array.type) else ()
    inner = [*children, *([array.values] if hasattr(array, "values") else ())]
    return (
        len(array),
        array.offset,
        [one and one.address for one in array.buffers()],
        list(map(_memory, inner)),
    )


class MappingBatch(Batch):
    def _open(self, plan: Plan, row_class: type[Row]) -> None:
        self._unread = {
            name: _unread_column(self._table, self._fields[name], plan, row_class._seen)
            for name in self._shown
        }
        self.argument = new_row(row_class, self._unread, 0)

    def _updates(self, returned: Mapping[Any, Any] | None) -> dict[Any, Any]:
        return updates_of(self.argument, returned, self._unread, self._removed)


def _unread_column(table: pa.Table, field: pa.Field, plan: Plan, seen: Seen) -> UnreadColumn:
    """Must not refer to its `Batch`: a cycle would keep the input until the garbage collector came."""
    options = plan.format_options
    format = options.format_of(field.name, plan.format)

    def decoded() -> list[Any]:
        return [options.typed(decode_column(table[field.name], field.type, format), format)]

    return UnreadColumn(seen.reading(field.name, decoded), False, format, opens_files(field.type))


class ArrowBatch(Batch):
    def _open(self, plan: Plan, row_class: type[Row]) -> None:
        self.argument = table = self._as_arrow(plan)
        if self._removed:
            # The mark survives a filter or an added column, but not the column being built anew.
            marked = [
                field.with_metadata({**(field.metadata or {}), _TO_REMOVE: "1"})
                if field.name in self._removed
                else field
                for field in table.schema
            ]
            self.argument = pa.Table.from_arrays(
                table.columns, schema=pa.schema(marked, table.schema.metadata)
            )

    def _updates(self, returned: Mapping[Any, Any] | None) -> dict[Any, Any]:
        return dict(returned or {})


class FrameBatch(Batch):
    def _open(self, plan: Plan, row_class: type[Row]) -> None:
        from ..values.frames import TrackedFrame, to_frame

        self._given = list(self._shown if plan.input_columns is None else dict.fromkeys(plan.input_columns))
        frame, self._originals = to_frame(self._table.select(self._given), self._fields, in_job=True)
        self.argument = TrackedFrame(frame) if self._removed else frame

    def _updates(self, returned: Mapping[Any, Any] | None) -> dict[Any, Any]:
        return {**dict.fromkeys(self._given, DELETED), **self._from_frame(self.argument), **(returned or {})}

    def _from_frame(self, frame: Any) -> dict[Any, Any]:
        from ..values.frames import is_as_given

        series = super()._from_frame(frame)
        for name in self._originals.keys() & series.keys():
            if is_as_given(self._originals[name], series[name]):
                series[name] = KEEP
        return series


class PolarsBatch(Batch):
    def _open(self, plan: Plan, row_class: type[Row]) -> None:
        import polars

        self._original: Any = polars.from_arrow(self._as_arrow(plan))
        self.argument = self._original.clone()

    def _updates(self, returned: Mapping[Any, Any] | None) -> dict[Any, Any]:
        return {**dict.fromkeys(self._shown, DELETED), **self._from_polars(self.argument), **(returned or {})}

    def _from_polars(self, frame: Any) -> dict[Any, Any]:
        """A column that is as it was keeps its Arrow type, which Polars would not give back."""
        columns = super()._from_polars(frame)
        for name in columns.keys() & set(self._shown):
            if columns[name].equals(self._original[name], check_dtypes=True):
                columns[name] = DELETED if name in self._removed else KEEP
        return columns


def batch_class(format: str) -> type[Batch]:
    return {"arrow": ArrowBatch, "pandas": FrameBatch, "polars": PolarsBatch}.get(format, MappingBatch)
