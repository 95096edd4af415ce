"""Call the function once a batch. Batches lie on a grid over the whole input, whatever the shards."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from mapper_workers.protocol import BETWEEN_CALLS, COUNT, EXTENT, POSITION, Call

from ..errors import SchemaError
from ..sources.source import Source
from ..values.columns import ArrowColumn, OutputColumn, PythonColumn
from ..values.facts import INPUT
from ..values.place import Unstorable
from ..values.tables import RETURNED_NONE, RETURNED_VALUE, Rows, TableBuilder, UnstorableRow
from .batch_formats import Batch, batch_class
from .by_row_kinds import kept_columns
from .calling import bind, wrong_return
from .plan import PARTIAL_COLUMN
from .retrying import Outcome, retried
from .segment import LoanRefused, OpenSegment, RowFailed, is_rows_fault
from .verdicts import doubt_about

if TYPE_CHECKING:
    from .lookahead import Lookahead


class BatchRunner:
    def __init__(self, segment: OpenSegment) -> None:
        self._plan = plan = segment.plan
        self._segment = segment
        self._fields = segment.builder.rules.source_fields
        self._call = bind(plan, segment.context)
        self._notebook = segment.notebook
        self._row_class = segment.notebook.seen.row_class()
        self._mask: list[bool] | None = None
        """What a filter last answered."""
        self._lookahead: Lookahead | None = None
        self._is_first_try = True

    def run(self, source: Source) -> None:
        batches = self._batches(source)
        with contextlib.ExitStack() as cleanup:
            if self._plan.is_async:
                from .lookahead import Lookahead, Unit, tee

                batches, ahead = tee(batches)
                fatal = self._segment.terms.fatal_calls
                live = ((table, rows) for table, rows in ahead if _call_on(rows) not in fatal)
                units = (Unit(rows[0], functools.partial(self._start, table, rows)) for table, rows in live)
                self._lookahead = cleanup.enter_context(contextlib.closing(Lookahead(units, self._segment)))
            done = 0
            for table, rows in batches:
                self._is_first_try = _call_on(rows) not in self._segment.terms.fatal_calls
                self._run_batch(table, rows)
                if not self._segment.advance(done := done + len(rows)):
                    return

    def _batches(self, source: Source) -> Iterator[tuple[pa.Table, Sequence[int]]]:
        """A batch leaves out the rows that an earlier job has answered."""
        segment, start = self._segment, 0
        while start < source.rows:
            stop = bisect.bisect_left(segment.todo, segment.row_at(start) + self._plan.grid)
            yield source.table(start, stop), segment.numbers(start, stop)
            start = stop

    def _start(self, table: pa.Table, rows: Sequence[int]) -> tuple[Batch, Any]:
        batch = batch_class(self._plan.format)(table, self._fields, self._plan, self._row_class)
        return batch, self._call(batch.argument, *([list(rows)] if self._plan.needs_indices else []))

    def _result(self, table: pa.Table, rows: Sequence[int]) -> tuple[Batch, Any]:
        if self._lookahead is None:
            return self._start(table, rows)
        from .lookahead import Unit

        is_first_try, self._is_first_try = self._is_first_try, False
        if is_first_try:
            return self._lookahead.take(rows[0])
        return self._lookahead.run_now(Unit(rows[0], functools.partial(self._start, table, rows)))

    def _output(self, table: pa.Table, rows: Sequence[int], batch: Batch, returned: Any) -> Rows:
        form, is_merged = RETURNED_VALUE, True
        if self._plan.kind == "filter":
            self._mask = _mask(returned, len(rows), self._segment.warn)
            columns = kept_columns(table, self._mask, self._segment)
        elif self._plan.kind == "reduce":
            columns, is_merged = {PARTIAL_COLUMN: PythonColumn([_pickled(returned)])}, False
        else:
            columns, is_merged = batch.columns_after(returned)
            form = RETURNED_NONE if returned is None else RETURNED_VALUE
        count = max(map(len, columns.values()), default=0)
        locate = rows.__getitem__ if count == len(rows) else lambda _: rows[0]
        return Rows(columns, count, locate, returns={form: rows[0]}, keeps_column_order=is_merged)

    def _run_batch(self, table: pa.Table, rows: Sequence[int]) -> None:
        try:
            self._attempt(table, rows, keep=True)
            return
        except RowFailed as failed:
            if self._plan.on_error != "skip":
                self._segment.fail(failed)
            failures = {one.failure.row: one for one in self._bad_rows(table, rows, failed)}
        if good := [row for row in rows if row not in failures]:
            try:
                self._attempt(
                    _select(table, [bisect.bisect_left(rows, row) for row in good]), good, keep=True
                )
            except RowFailed as failed:  # They fail together though none does alone.
                for row in good:
                    failures[row] = RowFailed(dataclasses.replace(failed.failure, row=row), failed.cause)
        for row in sorted(failures):
            self._segment.fail(failures[row])

    def _bad_rows(self, table: pa.Table, rows: Sequence[int], failure: RowFailed) -> Iterator[RowFailed]:
        """Halve a failed batch until the rows at fault stand alone."""
        if len(rows) == 1:
            yield failure
            return
        middle = len(rows) // 2
        for half, half_rows in ((table[:middle], rows[:middle]), (table[middle:], rows[middle:])):
            try:
                self._attempt(half, half_rows, keep=False)
                continue
            except RowFailed as failed:
                failure = failed
            yield from self._bad_rows(half, half_rows, failure)

    def _attempt(self, table: pa.Table, rows: Sequence[int], *, keep: bool) -> None:
        call = _call_on(rows)
        if failure := self._segment.terms.fatal_calls.get(call):
            raise RowFailed(failure)
        once = functools.partial(self._call_once, table, rows, call)
        self._notebook.begin_calls()
        output, raised = retried(self._plan, once(), once, self._segment.context.cell)
        self._notebook.end_calls(1)
        if raised is not None:
            raise RowFailed.by(raised, rows[0])
        try:
            _check_lengths(output.columns, rows)
            if keep:
                self._keep(table, rows, output)
            else:
                TableBuilder(self._segment.builder.rules).add(output)
        except UnstorableRow as error:
            raise RowFailed.by(error, rows[0]) from None

    def _keep(self, table: pa.Table, rows: Sequence[int], output: Rows) -> None:
        if self._mask is not None or output.count == len(rows):
            self._segment.add(output, rows, self._mask)
        elif self._segment.has_split_batches:
            raise LoanRefused
        else:
            self._segment.add(output, rows[:1], [output.count])
        self._notebook.note_batch(table, rows, output, self._mask)

    def _call_once(self, table: pa.Table, rows: Sequence[int], call: Call) -> Outcome:
        cell = self._segment.context.cell
        cell[EXTENT], cell[COUNT], cell[POSITION] = call.extent, call.size, call.position
        try:
            return Outcome(self._output(table, rows, *self._result(table, rows)))
        except (Unstorable, UnstorableRow) as error:
            return Outcome(None, UnstorableRow(str(error)))
        except BaseException as error:
            if not is_rows_fault(error):
                raise
            return Outcome(None, error)
        finally:
            cell[POSITION] = BETWEEN_CALLS


def _call_on(rows: Sequence[int]) -> Call:
    return Call(rows[0], rows[-1] - rows[0] + 1, len(rows))


def _mask(returned: Any, count: int, warn: Callable[[str], None]) -> list[bool]:
    values = returned.to_pylist() if isinstance(returned, pa.Array | pa.ChunkedArray) else returned
    values = values.tolist() if hasattr(values, "tolist") else values
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
    if (
        not is_list
        or len(values := list(values)) != count
        or any(isinstance(one, list | dict) for one in values)
    ):
        raise wrong_return(returned, f"True or False for each of the batch's {count} rows")
    for doubt in filter(None, (doubt_about(one, is_batched=True) for one in values if type(one) is not bool)):
        warn(doubt)
    return [type(one).__name__ != "NAType" and bool(one) for one in values]


def _pickled(partial: Any) -> bytes:
    """By name where that can be done, so that the caller gets an instance of its own class."""
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        return pickle.dumps(partial)
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(partial))
    except Exception as error:
        raise UnstorableRow(
            f"the partial cannot be pickled: {error}. Return plain values or arrays."
        ) from None


def _check_lengths(columns: Mapping[str, OutputColumn], rows: Sequence[int]) -> None:
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) <= 1:
        return
    kept = [name for name, one in columns.items() if isinstance(one, ArrowColumn) and one.origin == INPUT]
    first = kept[0] if kept else next(iter(lengths))
    other = next(name for name in lengths if lengths[name] != lengths[first])
    advice = (
        f"To change the number of rows, pass remove_columns={kept!r}" if kept else "Give all the same length"
    )
    raise SchemaError(
        f"for the batch at row {rows[0]}, column {other!r} has {lengths[other]} values, but "
        f"{'the input column ' if kept else ''}{first!r} has {lengths[first]}. {advice}."
    )


def _select(table: pa.Table, indices: list[int]) -> pa.Table:
    """By slices, which work for every type."""
    runs = [
        [index for _, index in run]
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    ]
    return pa.concat_tables([table.slice(run[0], len(run)) for run in runs])
