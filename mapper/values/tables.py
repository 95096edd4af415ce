"""Turn columns into record batches, under a schema that widens as rows come."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import pyarrow as pa

from ..errors import SchemaError
from .buffers import TooLarge
from .columns import OutputColumn, PassedColumn
from .conform import conform_columns
from .encode import Site, checked_name
from .facts import INPUT, OLD_COLUMN_ROW, PYTHON, Facts, Form
from .features import stored_field
from .inherited import still_holds, without_false_labels
from .kinds import NULL, STRUCT
from .metadata import metadata_for, overrides, tagged_fields, with_declared
from .place import Locate, Place, Unstorable
from .resolve import Conflict, TooWide, check_width, outline, resolve

RETURNED_NONE, RETURNED_VALUE = Form(NULL, PYTHON), Form(STRUCT, PYTHON)


class UnstorableRow(SchemaError):
    """One row is at fault on its own, whatever the others hold."""

    def __init__(self, reason: str, index: int = 0, row: int | None = None) -> None:
        super().__init__(reason)
        self.index = index
        """Among the rows that were being converted."""
        self.row = row
        """In the input, where that is known."""

    def for_user(self, fallback_row: int = 0) -> SchemaError:
        return SchemaError(f"row {fallback_row if self.row is None else self.row}: {self}")


@dataclass(frozen=True)
class SchemaRules:
    """All that decides a result's schema, apart from the facts."""

    source: pa.Schema = field(default_factory=lambda: pa.schema([]))
    declared: pa.Schema = field(default_factory=lambda: pa.schema([]))
    removed: frozenset[str] = frozenset()

    @cached_property
    def source_fields(self) -> dict[str, pa.Field]:
        return tagged_fields(self.source)

    @cached_property
    def declared_fields(self) -> dict[str, pa.Field]:
        return tagged_fields(self.declared)

    @cached_property
    def converted(self) -> frozenset[str]:
        """The input's columns that are declared as something else."""
        own, declared = self.source_fields, self.declared_fields
        return frozenset(
            name
            for name in own.keys() & declared.keys()
            if not own[name].equals(declared[name], check_metadata=True)
        )

    @cached_property
    def source_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.source.names)}

    def place(self, name: str) -> Place:
        return self._places.get(name) or Place(name)

    @cached_property
    def _places(self) -> dict[str, Place]:
        own = {name: Place(name, one) for name, one in self.source_fields.items()}
        return own | {name: Place(name, one, is_declared=True) for name, one in self.declared_fields.items()}

    def schema(self, facts: Facts) -> pa.Schema:
        """Raises `SchemaError` where the rows have no schema in common."""
        if RETURNED_NONE in facts.forms and RETURNED_VALUE in facts.forms:
            rows = facts.forms[RETURNED_NONE], facts.forms[RETURNED_VALUE]
            raise Conflict(
                f"the function returned None for row {rows[0]} but a value for row {rows[1]}.",
                "Return a mapping for every row, or None for every row. To drop rows, use pool.filter.",
            )
        columns = (
            facts.fields
            if facts.forms
            else {name: Facts() for name in self.source.names if name not in self.removed}
        )
        names = (
            sorted(columns, key=lambda name: (columns[name].position, name)) if facts.forms else list(columns)
        )
        fields = [self._field(name, columns[name], facts.count) for name in names]
        fields += [one for one in self.declared if one.name not in columns]
        described = fields if self.source.metadata else ()
        intact = {
            one.name: one.name for one in described if self._is_intact(one, columns.get(one.name) or Facts())
        }
        return with_declared(pa.schema(fields, metadata_for(self.source, intact)), self.declared)

    def _field(self, name: str, facts: Facts, slots: int) -> pa.Field:
        """A column that is still what it was gets its own field back, without the tags added to read it."""
        if name in self.declared_fields:
            return self.declared.field(name)
        if name in self.source_indices and all(form.origin == INPUT for form in facts.forms):
            own = self.source.field(self.source_indices[name])
            return own if own.nullable or facts.count >= slots else own.with_nullable(True)
        resolved = without_false_labels(resolve(name, facts, self.place(name), slots), facts)
        old = self.source_fields.get(name)
        if old is None or not old.type.equals(resolved.type, check_metadata=True):
            return stored_field(resolved)
        own = self.source.field(self.source_indices[name])
        is_same = resolved.metadata == old.metadata
        return own.with_nullable(resolved.nullable) if is_same else resolved.with_type(own.type)

    def _is_intact(self, field_: pa.Field, facts: Facts) -> bool:
        old, declared = self.source_fields.get(field_.name), self.declared_fields.get(field_.name)
        if old is None or field_.type != self.source.field(self.source_indices[old.name]).type:
            return False
        return still_holds(old, facts) and not (declared is not None and overrides(declared, old))


@dataclass(frozen=True)
class Rows:
    """Output rows on their way to being stored."""

    columns: Mapping[str, OutputColumn]
    count: int
    locate: Locate
    first_rows: Mapping[str, int] = field(default_factory=dict)
    """Where a new column first appears, if that is not the first row."""
    returns: Mapping[Form, int] = field(default_factory=lambda: {RETURNED_VALUE: 0})
    """The first input row for which the function returned None, and a value."""
    keeps_column_order: bool = True
    """False where a returned table brings its own order."""

    def without(self, passed: Container[str]) -> "Rows":
        """With these of the input's columns as mere names."""
        columns = {
            name: PassedColumn(self.count) if name in passed else one for name, one in self.columns.items()
        }
        return replace(self, columns=columns)


def without_columns(schema: pa.Schema, names: Container[str]) -> pa.Schema:
    return pa.schema([one for one in schema if one.name not in names])


class TableBuilder:
    def __init__(self, rules: SchemaRules) -> None:
        self.rules = rules
        self.facts = Facts()
        self.latest = Facts()
        """Of the rows last added."""
        self._resolved: tuple[Hashable, pa.Schema] = (None, None)

    def add(self, rows: Rows) -> list[pa.RecordBatch]:
        """All or nothing: after `UnstorableRow` or `Conflict` the facts are as they were."""
        cuts = sorted({0, rows.count, *(cut for one in rows.columns.values() for cut in one.cuts())})
        pending = list(pairwise(cuts))[::-1] or [(0, 0)]
        facts, latest, batches = self.facts, Facts(dict(rows.returns)), []
        while pending:
            start, stop = pending.pop()
            try:
                arrays, seen = self._encode(rows, start, stop)
                merged = self.facts.merge(seen := latest.merge(seen))
                batches.append(self._batch(arrays, stop - start, merged))
                facts, latest = merged, seen
            except (SchemaError, TooLarge) as error:
                # Halve the rows until they fit in one batch, or until the one at fault stands alone.
                if isinstance(error, TooWide) and stop - start > 1:
                    raise
                if stop - start <= 1:
                    raise self._blame(error, rows, start, stop) from None
                middle = (start + stop) // 2
                pending += [(middle, stop), (start, middle)]
        self.facts, self.latest = facts, latest
        return batches

    def facts_of(self, rows: Rows) -> Facts:
        """Of a single row, which is not added."""
        return Facts(dict(rows.returns)).merge(self._encode(rows, 0, rows.count)[1])

    def _blame(self, error: Exception, rows: Rows, start: int, stop: int) -> SchemaError:
        try:
            arrays, seen = self._encode(rows, start, stop)
            self._batch(arrays, stop - start, Facts({RETURNED_VALUE: 0}).merge(seen))
        except SchemaError as own_error:
            return UnstorableRow(str(own_error), start, rows.locate(start))
        except TooLarge:
            return UnstorableRow(
                "a value is too large for its type. Declare a large type in schema=.",
                start,
                rows.locate(start),
            )
        return error if isinstance(error, Conflict) else Conflict(f"row {rows.locate(start)}: {error}")

    def _encode(self, rows: Rows, start: int, stop: int) -> tuple[dict[str, pa.Array | None], Facts]:
        def locate(index: int) -> int:
            return rows.locate(start + index)

        check_width(len(rows.columns.keys() | self.facts.fields.keys()), Place(""))
        arrays, seen = {}, Facts(count=stop - start)
        for ordinal, (key, column) in enumerate(rows.columns.items()):
            if not isinstance(key, str):
                raise Unstorable(f"column names must be strings, and {key!r} is not.")
            name = key if type(key) is str and key.isascii() else checked_name(key, Place(ascii(key)))
            site = Site(self.rules.place(name), locate, may_be_large=stop - start == 1)
            whole = column if (start, stop) == (0, rows.count) else column.slice(start, stop)
            arrays[name], seen.fields[name] = whole.encode(site)
            if rows.keeps_column_order and name in self.rules.source_indices:
                seen.fields[name].position = (OLD_COLUMN_ROW, self.rules.source_indices[name])
            else:
                seen.fields[name].position = (rows.locate(rows.first_rows.get(key, 0)), ordinal)
        return arrays, seen

    def _batch(self, arrays: dict[str, pa.Array | None], count: int, facts: Facts) -> pa.RecordBatch:
        schema = self._schema(facts)
        if passed := {name for name, array in arrays.items() if array is None}:
            schema = without_columns(schema, passed)
        return conform_columns(arrays, count, schema)

    def _schema(self, facts: Facts) -> pa.Schema:
        if (key := outline(facts, facts.count)) != self._resolved[0]:
            self._resolved = key, self.rules.schema(facts)
        return self._resolved[1]
