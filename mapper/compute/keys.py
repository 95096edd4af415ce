"""Hash what a call was given. A job does so as it calls, and a later one to find those answers."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..results.answers import Scope
from ..results.segments import Given, digest_of
from ..sources.source import PIECE_BYTES, Source, as_array
from ..sources.views.columns import Projection
from ..values.batches import recut
from ..values.buffers import from_numbers
from ..values.formats import TABLE_FORMATS
from ..values.hashing import ColumnHasher, Keys, key_of, row_keys
from ..values.kinds import field_to_bytes
from ..values.metadata import tagged_fields
from ..values.tables import SchemaRules
from .plan import Plan

HASHED_ROWS = 8192
MANY_ROWS = 1 << 18


def scope_of(
    read: Collection[str], named: Collection[str], lists: bool, rules: SchemaRules, plan: Plan
) -> Scope:
    """A call holds for another input only if this gives the same there."""
    fields = rules.source_fields

    def described(name: str) -> object:
        field = fields.get(name)
        return field is not None and (field_to_bytes(field.with_nullable(True)).hex(), name in plan.removed)

    names = sorted(named)
    whole = lists and [list(fields), _shown_of(rules.source, plan)]
    return Scope(tuple(sorted(read)), tuple(names), lists, digest_of([list(map(described, names)), whole]))


def _shown_of(schema: pa.Schema, plan: Plan) -> object:
    """What only an Arrow table shows. Libraries' own notes hold row counts and fingerprints, which are no values."""
    notes = sorted(
        pair for pair in (schema.metadata or {}).items() if pair[0] not in (b"huggingface", b"pandas")
    )
    return plan.format == "arrow" and [ascii(notes), [field.nullable for field in schema]]


def _shows_dictionaries(plan: Plan) -> bool:
    return plan.format in TABLE_FORMATS


def keys_of_rows(batch: pa.RecordBatch, read: Sequence[str], numbers: Sequence[int], plan: Plan) -> Keys:
    columns = [batch.column(name) for name in read]
    indices = [from_numbers(as_array(numbers))] if plan.needs_indices else []
    return row_keys([*columns, *indices], batch.num_rows, _shows_dictionaries(plan))


def key_of_batch(table: pa.Table, read: Sequence[str], first_row: int, plan: Plan) -> Keys:
    place = from_numbers(np.array([table.num_rows, first_row * plan.needs_indices], np.int64))
    return key_of([place, *(table.column(name) for name in read)], _shows_dictionaries(plan))


def only(source: Source, names: Sequence[str]) -> Source:
    return Projection(source, {name: name for name in names})


def given_of(source: Source, columns: Collection[str], plan: Plan) -> Given:
    names = [name for name in source.schema.names if name in columns]
    digest = ColumnHasher(_shows_dictionaries(plan))
    for batch in (
        recut(only(source, names).batches(0, source.rows), MANY_ROWS, 2 * PIECE_BYTES) if names else ()
    ):
        for index, array in enumerate(batch.columns):
            digest.add(index, array)
    fields = [field_to_bytes(field).hex() for field in tagged_fields(source.schema).values()]
    return Given(tuple(names), digest_of([digest.key().tolist(), fields, _shown_of(source.schema, plan)]))


class KeyTask(NamedTuple):
    start: int
    source: Source
    """The columns that were read, from row `start` on."""
    plan: Plan
    is_by_batch: bool

    def run(self, _: Any) -> Keys:
        source, plan, row = self.source, self.plan, self.start
        read = source.schema.names
        if self.is_by_batch:
            starts = range(0, source.rows, plan.grid)
            tables = ((source.table(one, min(one + plan.grid, source.rows)), row + one) for one in starts)
            keys = np.stack([key_of_batch(table, read, first_row, plan) for table, first_row in tables])
        else:
            batches = recut(source.batches(0, source.rows), HASHED_ROWS, 2 * PIECE_BYTES)
            keys = np.concatenate(
                [keys_of_rows(one, read, range(row, row := row + one.num_rows), plan) for one in batches]
            )
        source.check()
        return keys
