"""`filter` and `flat_map`, a row at a time."""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from mapper_workers.protocol import POSITION

from ..values.batches import take_rows
from ..values.columns import OutputColumn, arrow_column, columns_of
from ..values.facts import INPUT
from ..values.tables import RETURNED_VALUE, Rows, UnstorableRow
from .by_row import HELD_BYTES, STEP_SECONDS, Chunk, RowRunner, Step, copy_of
from .calling import wrong_return
from .row import Row, new_row
from .segment import NotTheRowsFault, OpenSegment
from .verdicts import doubt_about, never_answers

STREAMING_BYTES = 8 << 20
"""A row that yields more than this is written while it is still yielding."""


def kept_columns(table: pa.Table, mask: Any, fields: Mapping[str, pa.Field]) -> dict[str, OutputColumn]:
    kept, start = [], 0
    for batch in table.to_batches():
        kept += take_rows(batch, np.flatnonzero(mask[start : (start := start + batch.num_rows)]))
    table = pa.Table.from_batches(kept, table.schema)
    return {name: arrow_column(table[name], INPUT, field) for name, field in fields.items()}


class _SimpleRunner(RowRunner):
    @abstractmethod
    def _take(self, chunk: Chunk, step: Step, row: Row) -> int:
        """Call the function, add its result to the step, and return the bytes that this holds."""

    def _call_each(self, chunk: Chunk, step: Step, end: int) -> None:
        cell, deadline, held_bytes = self._segment.context.cell, time.monotonic() + STEP_SECONDS, 0
        for index in range(step.begin, end):
            cell[POSITION] = chunk.first_row + index
            held_bytes += self._take(chunk, step, new_row(chunk.columns, index))
            if held_bytes > HELD_BYTES or time.monotonic() > deadline:
                return

    def _result(self, chunk: Chunk, row: Row) -> Any:
        return self._call(row, chunk.first_row + row._index) if self._takes_index else self._call(row)


class FilterRunner(_SimpleRunner):
    def __init__(self, segment: OpenSegment) -> None:
        super().__init__(segment)
        if never_answers(segment.context.payload.fn):
            segment.warn("the predicate returns nothing, so no row is kept. Is a `return` missing?")

    def _take(self, chunk: Chunk, step: Step, row: Row) -> int:
        verdict = self._result(chunk, row)
        if type(verdict) is not bool:
            if isinstance(verdict, Mapping):
                raise wrong_return(verdict, "True or False")
            if doubt := doubt_about(verdict, is_batched=False):
                self._segment.warn(doubt)
        step.results.append(bool(verdict))
        return 0

    def _rows(self, chunk: Chunk, step: Step, start: int, stop: int) -> Rows:
        mask, first_row = step.results[start - step.begin : stop - step.begin], chunk.first_row + start
        columns = kept_columns(pa.Table.from_batches([chunk.batch[start:stop]]), mask, self._fields)
        return Rows(columns, sum(mask), lambda _: first_row, returns={RETURNED_VALUE: first_row})


class FlatMapRunner(_SimpleRunner):
    """A result is the list of rows that one input row gave, less those already written."""

    def _take(self, chunk: Chunk, step: Step, row: Row) -> int:
        number, segment = chunk.first_row + row._index, self._segment
        returned = self._result(chunk, row)
        if returned is not None and (
            isinstance(returned, Mapping | str | bytes) or not isinstance(returned, Iterable)
        ):
            raise wrong_return(returned, "a list of rows, or yield them")
        rows: list[dict[Any, Any]] = []
        size, savepoint = 0, None
        try:
            for one in () if returned is None else returned:
                if not isinstance(one, Mapping):
                    raise wrong_return(one, "or yield rows that are dicts")
                copied, one_size = copy_of("any", one)
                rows.append(copied)
                if (size := size + one_size) > STREAMING_BYTES:
                    with _ending_the_task():
                        if savepoint is None:
                            self._store(chunk, step)
                            step.begin, step.results = row._index, []
                            savepoint = segment.savepoint()
                        segment.add(_as_rows([rows], number))
                    rows, size = [], 0
            if savepoint is not None:
                with _ending_the_task():
                    segment.add(_as_rows([rows], number))
                rows = []
        except BaseException:
            if savepoint is not None:
                segment.roll_back(savepoint)  # A row that fails leaves nothing behind.
            raise
        step.results.append(rows)
        return size if savepoint is None else STREAMING_BYTES

    def _rows(self, chunk: Chunk, step: Step, start: int, stop: int) -> Rows:
        return _as_rows(step.results[start - step.begin : stop - step.begin], chunk.first_row + start)


def _as_rows(groups: list[list[dict[Any, Any]]], first_row: int) -> Rows:
    rows = [row for group in groups for row in group]
    owners = [first_row + index for index, group in enumerate(groups) for _ in group] or [first_row]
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
