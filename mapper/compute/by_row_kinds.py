"""`filter` and `flat_map`, a row at a time."""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mapper_workers.protocol import POSITION

from ..values.batches import take_rows
from ..values.columns import OutputColumn, PassedColumn, arrow_column, columns_of
from ..values.facts import INPUT, Facts
from ..values.tables import RETURNED_VALUE, Rows, UnstorableRow
from .by_row import HELD_BYTES, STEP_SECONDS, RowRunner, Step, copy_of
from .calling import wrong_return
from .chunks import Chunk
from .row import Row, new_row
from .segment import NotTheRowsFault, OpenSegment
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


class _SimpleRunner(RowRunner):
    @abstractmethod
    def _take(self, chunk: Chunk, step: Step, row: Row) -> int:
        """Call the function, add its result to the step, and return the bytes that this holds."""

    def _call_each(self, chunk: Chunk, step: Step, end: int) -> None:
        cell, deadline, held_bytes = self._segment.context.cell, time.monotonic() + STEP_SECONDS, 0
        for index in range(step.begin, end):
            cell[POSITION] = chunk.numbers[index]
            held_bytes += self._take(chunk, step, new_row(self._row_class, chunk.columns, index))
            if held_bytes > HELD_BYTES or time.monotonic() > deadline:
                return

    def _result(self, chunk: Chunk, row: Row) -> Any:
        return self._call(row, chunk.numbers[row._index]) if self._takes_index else self._call(row)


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
        mask, first_row = step.results[start - step.begin : stop - step.begin], chunk.numbers[start]
        columns = kept_columns(pa.Table.from_batches([chunk.batch[start:stop]]), mask, self._segment)
        return Rows(columns, sum(mask), lambda _: first_row, returns={RETURNED_VALUE: first_row})

    def _counts(self, results: list[Any]) -> Sequence[int]:
        return results

    def _shapes(self, results: list[Any], start: int, step: Step, rows: Rows) -> Iterable[Hashable]:
        return ()


class FlatMapRunner(_SimpleRunner):
    """A result is the list of rows that one input row gave, less those already written."""

    def _take(self, chunk: Chunk, step: Step, row: Row) -> int:
        number, segment = chunk.numbers[row._index], self._segment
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

    def _rows(self, chunk: Chunk, step: Step, start: int, stop: int) -> Rows:
        return _as_rows(step.results[start - step.begin : stop - step.begin], chunk.numbers[start:stop])

    def _stream(self, rows: list[dict[Any, Any]], number: int, step: Step) -> None:
        self._segment.add(_as_rows([rows], [number]), [number], [len(rows)])
        step.streamed = (step.streamed or Facts()).merge(self._segment.builder.latest)

    def _counts(self, results: list[Any]) -> Sequence[int]:
        return list(map(len, results))

    def _shapes(self, results: list[Any], start: int, step: Step, rows: Rows) -> Iterable[Hashable]:
        return (tuple(row) for group in results for row in group)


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
