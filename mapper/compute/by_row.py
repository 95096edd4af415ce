"""Call the function once a row. The loop in `_call_each` is the hot path of the whole package."""

import bisect
import contextlib
import functools
import itertools
import operator
import sys
import time
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mapper_workers.protocol import COUNT, EXTENT, POSITION, Call

from ..sources.source import Source
from ..values.batches import size_of
from ..values.columns import KEEP, ArrowColumn, OutputColumn, PassedColumn, PythonColumn, arrow_column
from ..values.copies import SMALL_ATOMS, snapshot
from ..values.encode import keys_in_order
from ..values.facts import INPUT
from ..values.tables import RETURNED_NONE, RETURNED_VALUE, Rows, UnstorableRow
from .calling import bind, wrong_return
from .chunks import Chunk, Chunks
from .in_order import InOrder
from .retrying import Attempt, Outcome, Settling, wait_asked
from .row import DELETED, SOLE_HOLDER, Row, new_row, updates_of
from .segment import OpenSegment, RowFailed, is_rows_fault
from .share import Settled, Unit
from .step import HELD_BYTES, Answered, Calls, Step
from .strands import Numbers

ANSWER_BYTES = 1000
"""What it takes to hold one that has come out of order, apart from its values."""


class RowRunner:
    def __init__(self, segment: OpenSegment) -> None:
        self._plan = plan = segment.plan
        self._segment = segment
        self._fields = segment.builder.rules.source_fields
        self._call = bind(plan, segment.context)
        self._takes_index = plan.needs_indices
        self._notebook = segment.notebook
        self._row_class = segment.notebook.seen.row_class()
        # A row that is unchanged, and that nothing else holds, can stand for the next.
        self._most_holders = 0 if segment.context.payload.passes_row_on else SOLE_HOLDER
        self._fatal = {call.position: failure for call, failure in segment.terms.fatal_calls.items()}

    def run(self, source: Source, todo: Numbers, course: InOrder) -> None:
        """One call at a time."""
        cell = self._segment.context.cell
        cell[EXTENT] = cell[COUNT] = 1
        self._course, self._call = course, course.paced(self._call)
        self._chunks = Chunks(source, todo, self._segment)
        for chunk in self._chunks:
            if not self._run_chunk(chunk):
                return

    def units(self, source: Source, todo: Numbers) -> Iterator[list[Unit]]:
        """For calls that overlap. `keep` takes what becomes of them."""
        for chunk in Chunks(source, todo, self._segment):
            size = ANSWER_BYTES + size_of(chunk.batch) // len(
                chunk.numbers
            )  # An answer holds on to its input.
            yield [
                Unit(Call(number, 1, 1), functools.partial(self._settling, chunk, index, size))
                for index, number in enumerate(chunk.numbers)
            ]

    def _settling(self, chunk: Chunk, index: int, size: int) -> Settling[Settled]:
        number = chunk.numbers[index]

        def start() -> tuple[Row, Any]:
            row = self._row(chunk, index)
            return row, self._call(row, number) if self._takes_index else self._call(row)

        def finish(row: Row, returned: Any) -> Settled:
            result, result_size = self._result_of(row, returned, chunk)
            return Settled((chunk, index, result, returned is None), (), size + result_size)

        if failure := self._fatal.get(number):
            return Settled((chunk,), [RowFailed(failure)], size)
        settled, error = yield Attempt(Call(number, 1, 1), start, finish)
        return settled if error is None else Settled((chunk,), [RowFailed.by(error, number)], size)

    def _row(self, chunk: Chunk, index: int) -> Row:
        return new_row(self._row_class, chunk.columns, index)

    def _result_of(self, row: Row, returned: Any, chunk: Chunk) -> tuple[Any, int]:
        """As `_call_each` would hold it, and its bytes."""
        updates = self._updates(row, returned, chunk)
        return updates, sum(hold(updates, key, key) for key in updates)

    def keep(self, settled: Sequence[Settled]) -> None:
        """They are in row order."""
        for _, group in itertools.groupby(settled, lambda one: id(one.content[0])):
            own = list(group)
            chunk, answers = own[0].content[0], [one.content[1:] for one in own if not one.failed]
            indices, results = [one[0] for one in answers], [one[1] for one in answers]
            nones = {chunk.numbers[index] for index, _, is_none in answers if is_none}
            self._store(Calls(chunk, indices, results, [row for one in own for row in one.failed], nones))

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
                    if (error := self._course.retried(outcome, alone).error) is not None:
                        segment.fail(RowFailed.by(error, chunk.numbers[index]))
                    index += 1
            if not self._course.advance():
                return False
        return True

    def _step_end(self, chunk: Chunk, index: int) -> int:
        if chunk.done + index == 0:
            return index + 1  # Timed alone, to see whether the function sets itself up on first use.
        fatal_indices = (bisect.bisect_left(chunk.numbers, row) for row in self._fatal)
        return min([chunk.batch.num_rows, *(one for one in fatal_indices if one > index)])

    def _run_step(self, chunk: Chunk, begin: int, end: int) -> Outcome:
        """Calls and stores. The value is the index reached, and an error is that of the row there."""
        step = Step(chunk, begin, len(self._segment.builder.facts.fields))
        while (raised := self._error_of_calls(step, end)) is not None and self._can_pass_over(step, raised):
            failed = step.failed[step.end] = RowFailed.by(raised, chunk.numbers[step.end])
            if self._segment.failed or len(step.failed) > 1:
                failed.cause = None  # Only the first is reported, and each holds its call's frames.
        self._store_step(step)
        return Outcome(step.end, raised)

    def _error_of_calls(self, step: Step, end: int) -> BaseException | None:
        with self._course.calling(functools.partial(self._store_step, step)):
            try:
                self._call_each(step, end)
            except BaseException as error:
                if not is_rows_fault(error):
                    raise
                return error
        return None

    def _can_pass_over(self, step: Step, error: BaseException) -> bool:
        """Whether the step may go on past a failed row. To end it costs as much as hundreds of cheap calls."""
        return (
            self._plan.on_error == "skip"
            and not self._plan.retries
            and len(step.failed) < self._segment.errors_left
            and step.streamed is None
            and time.monotonic() < step.deadline
            and wait_asked(self._plan, error) is None
        )

    def _call_each(self, step: Step, end: int) -> None:
        """Stops early to let the results so far be written: when they are large, or have waited long."""
        call, takes_index, chunk = self._call, self._takes_index, step.chunk
        cell, columns, row_class = self._segment.context.cell, chunk.columns, self._row_class
        results, clock, atoms = step.results, time.monotonic, SMALL_ATOMS
        holders, most_holders = sys.getrefcount, self._most_holders
        deadline, row = step.deadline, new_row(row_class, columns, 0)
        for row._index, number in enumerate(chunk.numbers[step.end : end], step.end):
            cell[POSITION] = number
            returned = call(row, number) if takes_index else call(row)
            if type(returned) is dict and row._changes is None:
                updates = returned.copy()
                if holders(row) > most_holders:
                    row = new_row(row_class, columns, 0)
            else:
                updates = self._unusual_updates(row, returned, step)
                row = new_row(row_class, columns, 0)
            del returned  # Or its arrays would look shared, and be copied.
            for key in updates:  # Quicker than `items` for the usual few keys.
                if (kind := type(updates[key])) not in atoms:
                    step.held_bytes += len(updates[key]) if kind is str else hold(updates, key, key)
                    if step.held_bytes > HELD_BYTES:
                        deadline = 0.0
            results.append(updates)
            if clock() > deadline:
                return

    def _unusual_updates(self, row: Row, returned: Any, step: Step) -> dict[Any, Any]:
        if returned is None:
            step.returned_none.add(step.chunk.numbers[row._index])
        return self._updates(row, returned, step.chunk)

    def _updates(self, row: Row, returned: Any, chunk: Chunk) -> dict[Any, Any]:
        if returned is not None and returned is not row and not isinstance(returned, Mapping):
            raise wrong_return(returned, 'a dict such as {"name": value}, or None')
        return updates_of(row, returned, chunk.columns, self._plan.removed)

    def _store_step(self, step: Step) -> None:
        calls, began_at = step.take(), step.began_at
        if count := len(calls.results) + len(calls.failed):
            step.began_at = time.monotonic()
            self._segment.count_calls(count, began_at, step.began_at - began_at)
            self._store(calls)

    def _store(self, calls: Calls) -> None:
        chunk, indices = calls.chunk, calls.indices
        inputs: Iterable[Chunk] = [chunk]
        if used := chunk.left_out and chunk.left_out & (self._notebook.read | self._written(calls.results)):
            self._chunks.widen(chunk, used)
            inputs = (
                self._chunks.between(chunk.done + indices[0], chunk.done + indices[-1] + 1) if indices else ()
            )
        unrecorded = deque(calls.failed)
        for answered in calls.answered(inputs):
            self._store_answered(calls, answered, unrecorded)
        while unrecorded:
            self._segment.fail(unrecorded.popleft())

    def _written(self, results: list[Any]) -> set[Any]:
        return set().union(*results) if self._plan.kind == "map" else set()

    def _store_answered(self, calls: Calls, answered: Answered, unrecorded: deque[RowFailed]) -> None:
        """Wherever an error ends this, each row up to `last_row` is either stored or on record as failed."""
        numbers, start = answered.numbers, 0
        stop = end = len(numbers)
        while start < end:
            unstorable = None
            try:
                self._add(calls, answered.part(start, stop))
            except UnstorableRow as error:
                if error.row is not None and error.row > numbers[start]:
                    stop = bisect.bisect_left(numbers, error.row)  # First the rows before it.
                    continue
                unstorable, stop = RowFailed.by(error, numbers[start]), start + 1
            while unrecorded and unrecorded[0].failure.row < numbers[stop - 1]:
                self._segment.fail(unrecorded.popleft())
            if unstorable:
                self._segment.fail(unstorable)
            start, stop = stop, end

    def _add(self, calls: Calls, answered: Answered) -> None:
        rows, counts = self._rows(calls, answered), self._counts(answered.results)
        self._segment.add(rows, answered.numbers, counts)
        if calls.streamed:
            self._segment.builder.latest = calls.streamed
        self._notebook.note_rows(
            answered.batch,
            answered.numbers,
            rows,
            counts,
            lambda: self._shapes(calls, answered, rows),
            lambda index: self._rows(calls, answered.part(index, index + 1)),
        )

    def _counts(self, results: list[Any]) -> Sequence[int] | None:
        """The output rows of each call, unless that is always one."""
        return None

    def _shapes(self, calls: Calls, answered: Answered, rows: Rows) -> Iterable[Hashable]:
        """For each output row, its keys in order; and what it deleted or returned, which both may look like None."""
        results = answered.results
        shapes: Iterable[Hashable] = map(tuple, results)
        if overwritten := self._fields.keys() & rows.first_rows.keys():
            deleted = ([one.get(name) is DELETED for one in results] for name in overwritten)
            shapes = zip(shapes, *deleted, strict=True)
        if calls.returned_none:
            shapes = zip(shapes, map(calls.returned_none.__contains__, answered.numbers), strict=True)
        return shapes

    def _rows(self, calls: Calls, answered: Answered) -> Rows:
        updates, numbers = answered.results, answered.numbers
        first_rows, complete = _keys_and_full_columns(updates)
        columns: dict[str, OutputColumn] = {}
        for name, field in self._fields.items():
            is_removed = name in self._plan.removed
            if name in answered.left_out:
                columns.update({} if is_removed else {name: PassedColumn(len(updates))})
            elif name in first_rows or not is_removed:
                original = arrow_column(answered.batch.column(name), INPUT, field)
                if name not in first_rows:
                    columns[name] = original
                    continue
                absent = DELETED if is_removed else KEEP
                values = complete.get(name) or [one.get(name, absent) for one in updates]
                given = calls.chunk.columns[name].shared if name in calls.chunk.columns else None
                handed_out = map(given.__getitem__, answered.indices) if isinstance(given, list) else None
                if (column := _overwritten(values, original, handed_out)) is not None:
                    columns[name] = column
        for name in first_rows:
            if name not in self._fields:
                columns[name] = PythonColumn(complete.get(name) or [one.get(name) for one in updates])
        is_none = calls.returned_none.__contains__
        firsts = {
            RETURNED_NONE: next(filter(is_none, numbers), None) if calls.returned_none else None,
            RETURNED_VALUE: next(itertools.filterfalse(is_none, numbers), None),
        }
        returns = {form: number for form, number in firsts.items() if number is not None}
        return Rows(columns, len(updates), numbers.__getitem__, first_rows, returns)


def _keys_and_full_columns(updates: list[dict[Any, Any]]) -> tuple[dict[Any, int], dict[Any, list[Any]]]:
    """As `keys_in_order`; and the values by key if, as is usual, every row has the same keys."""
    first = updates[0]
    if sum(map(len, updates)) == len(first) * len(updates):
        with contextlib.suppress(KeyError):
            return dict.fromkeys(first, 0), {key: [*map(operator.itemgetter(key), updates)] for key in first}
    return keys_in_order(updates), {}


def _overwritten(
    values: list[Any], original: ArrowColumn, handed_out: Iterable[Any] | None
) -> OutputColumn | None:
    """None if every row dropped the column."""
    if all(value is DELETED for value in values):
        return None
    if handed_out is not None:
        # As in `{**row, "n": 1}`: a value that is handed back keeps its bytes.
        pairs = zip(values, handed_out, strict=True)
        values = [KEEP if value is old else value for value, old in pairs]
    return PythonColumn([None if value is DELETED else value for value in values], original)


def hold(holder: dict[Any, Any] | list[Any], key: Any, column: Any) -> int:
    """As `snapshot`."""
    try:
        return snapshot(holder, key)
    except RecursionError:
        raise UnstorableRow(
            f"column {column!r} cannot be stored: it contains itself, or is nested too deeply."
        ) from None
