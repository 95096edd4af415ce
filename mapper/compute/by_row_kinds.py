"""`filter` and `flat_map`, a row at a time."""

import contextlib
import sys
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mapper_workers.protocol import POSITION

from ..errors import NotTheRowsFault
from ..values.batches import take_rows
from ..values.columns import OutputColumn, PassedColumn, arrow_column, columns_of
from ..values.facts import INPUT, Facts
from ..values.tables import RETURNED_VALUE, Rows, UnstorableRow
from .by_row import RowRunner, hold
from .calling import wrong_return
from .chunks import Chunk
from .row import Row, new_row
from .segment import OpenSegment
from .step import HELD_BYTES, Answered, Calls, Step
from .verdicts import doubt_about, never_answers

STREAMING_BYTES = 8 << 20
"""A row that yields more than this is written while it is still yielding."""


def kept_columns(table: pa.Table, mask: list[bool], segment: OpenSegment) -> dict[str, OutputColumn]:
    fields = segment.builder.rules.source_fields
    if segment.leaves_out_passed:
        return dict.fromkeys(fields, PassedColumn(sum(mask)))
    kept, start = [], 0
    for batch in table.to_batches():
        kept += take_rows(batch, np.flatnonzero(mask[start : (start := start + batch.num_rows)]))
    table = pa.Table.from_batches(kept, table.schema)
    return {name: arrow_column(table[name], INPUT, field) for name, field in fields.items()}


class FilterRunner(RowRunner):
    def __init__(self, segment: OpenSegment) -> None:
        super().__init__(segment)
        if never_answers(segment.context.payload.fn):
            segment.warn("the predicate returns nothing, so no row is kept. Is a `return` missing?")

    def _call_each(self, step: Step, end: int) -> None:
        call, takes_index, cell = self._call, self._takes_index, self._segment.context.cell
        results, clock, holders = step.results, time.monotonic, sys.getrefcount
        chunk, deadline = step.chunk, step.deadline
        row = new_row(self._row_class, chunk.columns, 0)
        for row._index, number in enumerate(chunk.numbers[step.end : end], step.end):
            cell[POSITION] = number
            verdict = call(row, number) if takes_index else call(row)
            results.append(verdict if type(verdict) is bool else self._truth_of(verdict))
            if row._changes is not None or holders(row) > self._most_holders:
                row = new_row(self._row_class, chunk.columns, 0)
            if clock() > deadline:
                return

    def _result_of(self, row: Row, returned: Any, chunk: Chunk) -> tuple[bool, int]:
        return self._truth_of(returned), 0

    def _truth_of(self, verdict: Any) -> bool:
        if isinstance(verdict, Mapping):
            raise wrong_return(verdict, "True or False")
        if doubt := doubt_about(verdict, is_batched=False):
            self._segment.warn(doubt)
        return bool(verdict)

    def _rows(self, calls: Calls, answered: Answered) -> Rows:
        mask, first_row = answered.results, answered.numbers[0]
        columns = kept_columns(pa.Table.from_batches([answered.batch]), mask, self._segment)
        return Rows(columns, sum(mask), lambda _: first_row, returns={RETURNED_VALUE: first_row})

    def _counts(self, results: list[Any]) -> Sequence[int]:
        return results

    def _shapes(self, calls: Calls, answered: Answered, rows: Rows) -> Iterable[Hashable]:
        return ()


class FlatMapRunner(RowRunner):
    """A result is the list of rows that one input row gave, less those already written."""

    def _call_each(self, step: Step, end: int) -> None:
        cell, chunk = self._segment.context.cell, step.chunk
        for index in range(step.end, end):
            cell[POSITION] = chunk.numbers[index]
            step.held_bytes += self._take(step, self._row(chunk, index))
            if step.held_bytes > HELD_BYTES or time.monotonic() > step.deadline:
                return

    def _take(self, step: Step, row: Row) -> int:
        """Call the function, add its result to the step, and return the bytes that this holds."""
        number, segment = step.chunk.numbers[row._index], self._segment
        returned = self._call(row, number) if self._takes_index else self._call(row)
        rows: list[Any] = []
        size, savepoint = 0, None
        with contextlib.ExitStack() as streaming:
            try:
                for one in _checked(returned):
                    rows.append(one)
                    if (size := size + hold(rows, -1, "any")) > STREAMING_BYTES:
                        with _ending_the_task():
                            if savepoint is None:
                                streaming.enter_context(self._course.writing())
                                self._store_step(step)
                                savepoint = segment.savepoint()
                            self._stream(rows, number, step)
                        rows, size = [], 0
                if savepoint is not None:
                    with _ending_the_task():
                        self._stream(rows, number, step)
                    rows = []
            except BaseException:
                if savepoint is not None:
                    segment.roll_back(savepoint)  # A row that fails leaves nothing behind.
                raise
            step.results.append(rows)
        return size if savepoint is None else STREAMING_BYTES

    def _result_of(self, row: Row, returned: Any, chunk: Chunk) -> tuple[list[Any], int]:
        rows, size = [], 0
        for one in _checked(returned):
            rows.append(one)
            size += hold(rows, -1, "any")
        return rows, size

    def _rows(self, calls: Calls, answered: Answered) -> Rows:
        return _as_rows(answered.results, answered.numbers)

    def _stream(self, rows: list[dict[Any, Any]], number: int, step: Step) -> None:
        self._segment.add(_as_rows([rows], [number]), [number], [len(rows)])
        step.streamed = (step.streamed or Facts()).merge(self._segment.builder.latest)

    def _counts(self, results: list[Any]) -> Sequence[int]:
        return list(map(len, results))

    def _shapes(self, calls: Calls, answered: Answered, rows: Rows) -> Iterable[Hashable]:
        return (tuple(row) for group in answered.results for row in group)


def _checked(returned: Any) -> Iterable[Any]:
    if returned is not None and (
        isinstance(returned, Mapping | str | bytes) or not isinstance(returned, Iterable)
    ):
        raise wrong_return(returned, "a list of rows, or yield them")
    return () if returned is None else map(_checked_row, returned)


def _checked_row(row: Any) -> Any:
    if not isinstance(row, Mapping):
        raise wrong_return(row, "or yield rows that are dicts")
    return row


def _as_rows(groups: list[list[dict[Any, Any]]], numbers: Sequence[int]) -> Rows:
    rows, first_row = [row for group in groups for row in group], numbers[0]
    owners = [number for number, group in zip(numbers, groups, strict=True) for _ in group] or [first_row]
    columns, first_rows = columns_of(rows)
    returns = {RETURNED_VALUE: first_row}
    return Rows(columns, len(rows), owners.__getitem__, first_rows, returns, keeps_column_order=False)


@contextlib.contextmanager
def _ending_the_task() -> Iterator[None]:
    """Errors of storage or of types that arise while a row is yielding are not that row's fault."""
    try:
        yield
    except UnstorableRow:
        raise
    except Exception as error:
        raise NotTheRowsFault(error) from None
