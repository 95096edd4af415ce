"""Call the function once a row. The loop in `_call_each` is the hot path of the whole package."""

import bisect
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mapper_workers.protocol import BETWEEN_CALLS, COUNT, EXTENT, POSITION

from ..sources.source import Source
from ..values.columns import KEEP, ArrowColumn, OutputColumn, PassedColumn, PythonColumn, arrow_column
from ..values.copies import SMALL_ATOMS, snapshot
from ..values.encode import keys_in_order
from ..values.facts import INPUT, Facts
from ..values.tables import RETURNED_NONE, RETURNED_VALUE, Rows, UnstorableRow
from .calling import bind, wrong_return
from .chunks import Chunk, Chunks
from .retrying import Outcome, retried
from .row import DELETED, Row, become, new_row, updates_of
from .segment import OpenSegment, RowFailed, is_rows_fault

HELD_BYTES = 4 << 20
STEP_SECONDS = 0.05


@dataclass
class Step:
    """The results of calls on consecutive rows of a chunk, from index `begin`."""

    begin: int
    results: list[Any] = field(default_factory=list)
    returned_none: set[int] = field(default_factory=set)
    streamed: Facts | None = None
    """Of what its one call has yielded and is already written."""


class RowRunner:
    def __init__(self, segment: OpenSegment) -> None:
        self._plan = plan = segment.plan
        self._segment = segment
        self._fields = segment.builder.rules.source_fields
        self._call = bind(plan, segment.context)
        self._takes_index = plan.needs_indices
        self._notebook = segment.notebook
        self._row_class = segment.notebook.seen.row_class()
        self._fatal = {call.position: failure for call, failure in segment.terms.fatal_calls.items()}

    def run(self, source: Source) -> None:
        cell = self._segment.context.cell
        cell[EXTENT] = cell[COUNT] = 1
        self._chunks = Chunks(source, self._segment)
        chunks = iter(self._chunks)
        with contextlib.ExitStack() as cleanup:
            if self._plan.is_async:
                from .lookahead import tee

                chunks, ahead = tee(chunks)
                cleanup.callback(self._look_ahead(ahead))
            for chunk in chunks:
                if not self._run_chunk(chunk):
                    return

    def _look_ahead(self, chunks: Iterator[Chunk]) -> Callable[[], None]:
        """From here on, a call only collects the result of one made earlier. Returns how to end those."""
        from .lookahead import Lookahead, Unit

        call, takes_index = self._call, self._takes_index

        def start(chunk: Chunk, index: int) -> tuple[Row, Any]:
            row = new_row(self._row_class, chunk.columns, index)
            return row, call(row, chunk.numbers[index]) if takes_index else call(row)

        def collect(row: Row, number: int) -> Any:
            used, returned = lookahead.take(number)
            become(row, used)
            return row if returned is used else returned

        units = (
            Unit(number, functools.partial(start, chunk, index))
            for chunk in chunks
            for index, number in enumerate(chunk.numbers)
            if number not in self._fatal
        )
        lookahead = Lookahead(units, self._segment)
        self._call, self._takes_index = collect, True
        return lookahead.close

    def _run_chunk(self, chunk: Chunk) -> bool:
        segment, index = self._segment, 0
        while index < chunk.batch.num_rows and not chunk.is_too_narrow:
            if failure := self._fatal.get(chunk.numbers[index]):
                segment.fail(RowFailed(failure))
                index += 1
            else:
                outcome = self._run_step(chunk, index, self._step_end(chunk, index))
                index = outcome.value
                if outcome.error is not None:
                    alone = functools.partial(self._run_step, chunk, index, index + 1)
                    if (error := retried(self._plan, outcome, alone, segment.context.cell).error) is not None:
                        segment.fail(RowFailed.by(error, chunk.numbers[index]))
                    index += 1
            if not segment.advance(chunk.done + index):
                return False
        return True

    def _step_end(self, chunk: Chunk, index: int) -> int:
        if chunk.done + index == 0:
            return index + 1  # Timed alone, to see whether the function sets itself up on first use.
        fatal_indices = (bisect.bisect_left(chunk.numbers, row) for row in self._fatal)
        return min([chunk.batch.num_rows, *(one for one in fatal_indices if one > index)])

    def _run_step(self, chunk: Chunk, begin: int, end: int) -> Outcome:
        """Calls and stores. The value is the index reached, and an error is that of the row there."""
        step, raised = Step(begin), None
        self._notebook.begin_calls()
        try:
            self._call_each(chunk, step, end)
        except BaseException as error:
            if not is_rows_fault(error):
                raise
            raised = error
        finally:
            self._segment.context.cell[POSITION] = BETWEEN_CALLS
        self._store(chunk, step)
        return Outcome(step.begin + len(step.results), raised)

    def _call_each(self, chunk: Chunk, step: Step, end: int) -> None:
        """Stops early to let the results so far be written: when they are large, or have waited long."""
        call, takes_index = self._call, self._takes_index
        cell, columns, row_class = self._segment.context.cell, chunk.columns, self._row_class
        append, clock, atoms = step.results.append, time.monotonic, SMALL_ATOMS
        deadline, held_bytes = clock() + STEP_SECONDS, 0
        for index, number in enumerate(chunk.numbers[step.begin : end], step.begin):
            cell[POSITION] = number
            row = row_class(columns)
            row._index = index
            row._changes = None
            returned = call(row, number) if takes_index else call(row)
            if type(returned) is dict and row._changes is None:
                updates = returned.copy()
            else:
                updates = self._unusual_updates(row, returned, chunk, step)
            for key in updates:  # Quicker than `items` for the usual few keys.
                if type(value := updates[key]) not in atoms:
                    updates[key], size = (value, len(value)) if type(value) is str else copy_of(key, value)
                    held_bytes += size
            append(updates)
            if held_bytes > HELD_BYTES or clock() > deadline:
                return

    def _unusual_updates(self, row: Row, returned: Any, chunk: Chunk, step: Step) -> dict[Any, Any]:
        if returned is None:
            step.returned_none.add(row._index)
        elif not isinstance(returned, Mapping):
            raise wrong_return(returned, 'a dict such as {"name": value}, or None')
        return updates_of(row, returned, chunk.columns, self._plan.removed)

    def _store(self, chunk: Chunk, step: Step) -> None:
        self._notebook.end_calls(len(step.results))
        used = chunk.left_out and chunk.left_out & (self._notebook.read | self._written(step.results))
        if not used:
            self._store_in(chunk, step)
            return
        self._chunks.widen(chunk, used)
        first = chunk.done + step.begin
        for wide in self._chunks.between(first, first + len(step.results)):
            moved = wide.done - chunk.done
            results = step.results[wide.done - first :][: len(wide.numbers)]
            self._store_in(wide, Step(0, results, {one - moved for one in step.returned_none}, step.streamed))

    def _written(self, results: list[Any]) -> set[Any]:
        return set().union(*results) if self._plan.kind == "map" else set()

    def _store_in(self, chunk: Chunk, step: Step) -> None:
        start, end = step.begin, step.begin + len(step.results)
        stop = end
        while start < end:
            try:
                self._add(chunk, step, start, stop)
                start, stop = stop, end
            except UnstorableRow as error:
                if error.row is not None and error.row > chunk.numbers[start]:
                    stop = bisect.bisect_left(chunk.numbers, error.row)  # First the rows before it.
                else:
                    self._segment.fail(RowFailed.by(error, chunk.numbers[start]))
                    start, stop = start + 1, end
            self._segment.reached = self._segment.row_at(chunk.done + start)

    def _add(self, chunk: Chunk, step: Step, start: int, stop: int) -> None:
        results, numbers = step.results[start - step.begin : stop - step.begin], chunk.numbers[start:stop]
        rows, counts = self._rows(chunk, step, start, stop), self._counts(results)
        self._segment.add(rows, numbers, counts)
        if step.streamed:
            self._segment.builder.latest = step.streamed
        self._notebook.note_rows(
            chunk.batch[start:stop],
            numbers,
            rows,
            counts,
            lambda: self._shapes(results, start, step, rows),
            lambda index: self._rows(chunk, step, start + index, start + index + 1),
        )

    def _counts(self, results: list[Any]) -> Sequence[int] | None:
        """The output rows of each call, unless that is always one."""
        return None

    def _shapes(self, results: list[Any], start: int, step: Step, rows: Rows) -> Iterable[Hashable]:
        """For each output row, its keys in order; and what it deleted or returned, which both may look like None."""
        shapes: Iterable[Hashable] = map(tuple, results)
        if overwritten := self._fields.keys() & rows.first_rows.keys():
            deleted = ([one.get(name) is DELETED for one in results] for name in overwritten)
            shapes = zip(shapes, *deleted, strict=True)
        if step.returned_none:
            shapes = zip(shapes, map(step.returned_none.__contains__, itertools.count(start)), strict=False)
        return shapes

    def _rows(self, chunk: Chunk, step: Step, start: int, stop: int) -> Rows:
        updates = step.results[start - step.begin : stop - step.begin]
        first_rows = keys_in_order(updates)
        columns: dict[str, OutputColumn] = {}
        for name, field_ in self._fields.items():
            is_removed = name in self._plan.removed
            if name in chunk.left_out:
                columns.update({} if is_removed else {name: PassedColumn(stop - start)})
            elif name in first_rows or not is_removed:
                original = arrow_column(chunk.batch.column(name).slice(start, stop - start), INPUT, field_)
                if name not in first_rows:
                    columns[name] = original
                    continue
                values = [one.get(name, DELETED if is_removed else KEEP) for one in updates]
                handed_out = chunk.columns[name].shared if name in chunk.columns else None
                if (column := _overwritten(values, original, handed_out, start)) is not None:
                    columns[name] = column
        for name in first_rows:
            if name not in self._fields:
                columns[name] = PythonColumn([one.get(name) for one in updates])
        first_none = min((index for index in step.returned_none if start <= index < stop), default=None)
        first_value = next((index for index in range(start, stop) if index not in step.returned_none), None)
        firsts = {RETURNED_NONE: first_none, RETURNED_VALUE: first_value}
        returns = {form: chunk.numbers[index] for form, index in firsts.items() if index is not None}
        return Rows(columns, stop - start, lambda index: chunk.numbers[start + index], first_rows, returns)


def _overwritten(
    values: list[Any], original: ArrowColumn, handed_out: Any, start: int
) -> OutputColumn | None:
    """None if every row dropped the column."""
    if all(value is DELETED for value in values):
        return None
    if isinstance(handed_out, list):
        # As in `{**row, "n": 1}`: a value that is handed back keeps its bytes.
        pairs = zip(values, handed_out[start : start + len(values)], strict=True)
        values = [KEEP if value is old else value for value, old in pairs]
    return PythonColumn([None if value is DELETED else value for value in values], original)


def copy_of(key: Any, value: Any) -> tuple[Any, int]:
    try:
        return snapshot(value)
    except RecursionError:
        raise UnstorableRow(
            f"column {key!r} cannot be stored: it contains itself, or is nested too deeply."
        ) from None
