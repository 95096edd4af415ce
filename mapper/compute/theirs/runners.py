"""Our loops over rows and over batches, with the inputs and outputs of `datasets`."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from mapper_workers.protocol import POSITION

from ... import datasets_private
from ...errors import Unmatched
from ...values.columns import KEEP
from ...values.copies import BOXED_BYTES, SMALL_ATOMS
from ...values.tables import Rows
from ...values.their_rules import DRAWS, DREW, NOTHING
from ..by_batch import BatchRunner, Returned
from ..by_row import RowRunner
from ..chunks import Chunk
from ..draws import inherited_states
from ..manner import manner_from
from ..row import DELETED, SOLE_HOLDER
from ..segment import OpenSegment, Refused, RowFailed, is_rows_fault
from ..step import HELD_BYTES, Answered, Calls, Step
from .inputs import Result, RowInputs, TheirInputs, is_as_read
from .outputs import TheirOutputs

SAMPLED_ITEMS = 4


def _ends_of(segment: OpenSegment) -> tuple[TheirInputs, TheirOutputs]:
    inputs = TheirInputs(segment.plan, segment.context.payload.set_up or {})
    return inputs, TheirOutputs(inputs, segment.builder.rules.source_fields)


class _Effects:
    """What calls do beside returning values. Where `datasets` would give that another outcome, they go to it."""

    def __init__(self, segment: OpenSegment) -> None:
        self._notebook, self._stands_for_caller = segment.notebook, segment.plan.stands_for_caller
        self._generators = inherited_states()
        segment.context.payload.draws.happened()  # To import the library was no draw.

    def noted_in(self, rows: Rows) -> Rows:
        if self._stands_for_caller and any(form.origin == NOTHING for form in rows.returns):
            raise Unmatched(
                "the function returns nothing, so it may be meant to change the script's own state"
            )
        if not self._notebook.has_drawn:
            return rows
        if self._stands_for_caller or inherited_states() != self._generators:
            raise Unmatched(DRAWS)
        return dataclasses.replace(rows, returns={**rows.returns, DREW: 0})


def _size_of(value: Any) -> int:
    """About the bytes that a result holds."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size_of, value.values()))
    if isinstance(value, list | tuple):
        sample = value[:: len(value) // SAMPLED_ITEMS + 1]
        return sum(map(_size_of, sample)) * len(value) // max(len(sample), 1)
    if hasattr(value, "getbands"):
        return int(value.width * value.height * 4)
    return BOXED_BYTES + int(getattr(value, "nbytes", 0))


class TheirRowRunner(RowRunner):
    def __init__(self, segment: OpenSegment) -> None:
        super().__init__(segment)
        self._inputs, self._outputs = _ends_of(segment)
        self._effects = _Effects(segment)
        self._first_batch_rows = manner_from(segment.plan.as_datasets).first_batch_rows

    def _rows_in(self, chunk: Chunk) -> RowInputs:
        chunk.rows = rows = chunk.rows or RowInputs(self._inputs, chunk.batch)
        return rows

    def _row(self, chunk: Chunk, index: int) -> Any:
        return self._rows_in(chunk).row(index)

    def _store_answered(self, calls: Calls, answered: Answered, unrecorded: deque[RowFailed]) -> None:
        """The rows of the first batch are encoded apart from later ones."""
        edge, count = bisect.bisect_left(answered.numbers, self._first_batch_rows), len(answered.numbers)
        for start, stop in itertools.pairwise(sorted({0, edge, count})):
            super()._store_answered(calls, answered.part(start, stop), unrecorded)

    def _call_each(self, step: Step, end: int) -> None:
        call, takes_index, chunk = self._call, self._takes_index, step.chunk
        cell, new_row = self._segment.context.cell, self._rows_in(chunk).row
        unopened = datasets_private.lazy_row_class() if self._inputs.is_lazy else None
        results, clock, atoms, holders = step.results, time.monotonic, SMALL_ATOMS, sys.getrefcount
        deadline = step.deadline
        row: Any = None
        for index, number in enumerate(chunk.numbers[step.end : end], step.end):
            cell[POSITION] = number
            # A lazy row that is unopened, and that nothing else holds, can stand for the next.
            if type(row) is unopened and holders(row) == SOLE_HOLDER:
                row._index = index
            else:
                row = new_row(index)
            returned = call(row, number) if takes_index else call(row)
            if type(returned) is dict and type(row) is unopened:
                result: Any = returned.copy()
                for key in result:
                    if type(result[key]) not in atoms:
                        step.held_bytes += _size_of(result[key])
            else:
                result, size = self._result_of(row, returned, chunk)
                step.held_bytes += size
            results.append(result)
            if clock() > deadline or step.held_bytes > HELD_BYTES:
                return

    def _result_of(self, row: Any, returned: Any, chunk: Chunk) -> tuple[Result, int]:
        result = self._inputs.result_of(row, returned)
        if isinstance(result, pa.Table) and len(result) != 1:
            raise ValueError(
                f"the function returned a table of {len(result)} rows. Return one, or pass batched=True."
            )
        return result, _size_of(result)

    def _counts(self, results: list[Any]) -> Sequence[int] | None:
        return [0] * len(results) if results[0] is None else None

    def _rows(self, calls: Calls, answered: Answered) -> Rows:
        try:
            return self._effects.noted_in(self._encoded(calls.chunk, answered))
        except Exception as error:
            if not is_rows_fault(error):
                raise
            refusal = Refused(error, answered.numbers[0])
        for index in range(len(answered.results)):
            try:
                self._encoded(calls.chunk, answered.part(index, index + 1))
            except Exception as error:
                raise Refused(error, answered.numbers[index]) from None
        raise refusal

    def _encoded(self, chunk: Chunk, answered: Answered) -> Rows:
        results, step = answered.results, answered.numbers
        if len(kinds := set(map(type, results))) > 1:
            raise Unmatched(
                f"the function returns {' and '.join(sorted(one.__name__ for one in kinds))} by turns"
            )
        if results[0] is None:
            return self._outputs.of_nothing(step)
        if isinstance(results[0], pa.Table):
            if any(one.schema != results[0].schema for one in results):
                raise Unmatched("the function returns tables of several types")
            return self._outputs.of_table(pa.concat_tables(results).combine_chunks(), step)
        table, scalars = self._inputs.table_of([answered.batch]), self._rows_in(chunk).scalars
        columns, written = {}, set().union(*results)
        for name in dict.fromkeys([*self._fields, *results[0], *written]):
            absent = KEEP if name in self._fields and name not in self._plan.removed else DELETED
            columns[name] = absent
            if name in written:
                values = [one.get(name, absent) for one in results]
                if name in scalars:
                    read = map(scalars[name].__getitem__, answered.indices)
                    values = [KEEP if new is old else new for new, old in zip(values, read, strict=True)]
                columns[name] = _column_of(name, values, table)
        columns = {name: one for name, one in columns.items() if one is not DELETED}
        return self._outputs.of_columns(columns, table, step)


def _column_of(name: str, values: list[Any], table: pa.Table) -> Any:
    """`KEEP`, `DELETED` or the values. A row's value may also be one of those two, or an Arrow array."""
    kinds, arrow = set(map(type, values)), (pa.Array, pa.ChunkedArray)
    if object not in kinds and not any(issubclass(kind, arrow) for kind in kinds):
        return values
    if all(value is values[0] for value in values) and values[0] in (KEEP, DELETED):
        return values[0]
    if any(value is DELETED for value in values):
        raise Unmatched(f"the function returns the column {name!r} for only some rows")
    values = [table[name].slice(index, 1) if one is KEEP else one for index, one in enumerate(values)]
    if all(isinstance(one, arrow) for one in values):
        return pa.concat_arrays([chunk for one in values for chunk in getattr(one, "chunks", [one])])
    return [one.to_pylist()[0] if isinstance(one, arrow) else one for one in values]


class TheirBatchRunner(BatchRunner):
    def __init__(self, segment: OpenSegment) -> None:
        super().__init__(segment)
        self._inputs, self._outputs = _ends_of(segment)
        self._effects = _Effects(segment)

    def _start(self, table: pa.Table, rows: Sequence[int]) -> tuple[Any, Any]:
        theirs = self._inputs.table_of(table.to_batches())
        batch, originals = self._inputs.batch(theirs)
        return (theirs, batch, originals), self._call(batch, *[list(rows)] * self._plan.needs_indices)

    def _finish(
        self, table: pa.Table, rows: Sequence[int], is_held: bool, batch: Any, returned: Any
    ) -> Returned:
        theirs, given, originals = batch
        result = self._inputs.result_of(given, returned)
        if result is None:
            output = self._outputs.of_nothing(rows)
        elif isinstance(result, pa.Table):
            output = self._outputs.of_table(result, rows)
        else:
            kept = {name: KEEP for name in self._fields if name not in self._plan.removed}
            merged = {name: one for name, one in {**kept, **result}.items() if one is not DELETED}
            columns = {
                name: KEEP if is_as_read(one, originals.get(name)) else one for name, one in merged.items()
            }
            first: Any = next(iter(columns.values()), KEEP)
            if first is not KEEP and not len(first):  # The writer passes over such a batch unseen.
                output = Rows({}, 0, lambda _: rows[0], returns={})
            else:
                output = self._outputs.of_columns(columns, theirs, rows)
        return Returned(table, rows, output, None, _size_of(result) + table.nbytes if is_held else 0)

    def _keep(self, answers: list[Returned]) -> None:
        super()._keep([one._replace(output=self._effects.noted_in(one.output)) for one in answers])
