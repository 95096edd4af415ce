"""Call the function once a batch. Batches lie on a grid over the whole input, whatever the shards."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from mapper_workers.protocol import COUNT, EXTENT, POSITION, Call

from ..errors import SchemaError
from ..sources.source import PIECE_BYTES, Source
from ..values.batches import in_groups, size_of
from ..values.columns import ArrowColumn, OutputColumn, PythonColumn
from ..values.embedding import in_pieces, media_types, outside_bytes
from ..values.facts import INPUT, Facts
from ..values.place import Unstorable
from ..values.tables import RETURNED_NONE, RETURNED_VALUE, Rows, TableBuilder, UnstorableRow
from .batch_formats import Batch, batch_class
from .by_row import ANSWER_BYTES, hold
from .by_row_kinds import kept_columns
from .calling import bind, wrong_return
from .in_order import InOrder
from .plan import PARTIAL_COLUMN
from .retrying import Attempt, Outcome, Settling
from .segment import OpenSegment, PromiseBroken, RowFailed, is_rows_fault, numbers_in
from .share import Settled, Unit
from .strands import Numbers
from .verdicts import doubt_about

ANY_ROWS = 1 << 16


class Returned(NamedTuple):
    """One call that returned."""

    table: pa.Table
    rows: Sequence[int]
    output: Rows
    mask: list[bool] | None
    """What a filter said."""
    size: int


_Accept = Callable[[list[Returned]], None]
"""Takes a batch's answers, or raises `RowFailed` if they cannot be stored."""


class BatchRunner:
    def __init__(self, segment: OpenSegment) -> None:
        self._plan = plan = segment.plan
        self._segment = segment
        self._fields = segment.builder.rules.source_fields
        self._call = bind(plan, segment.context)
        self._notebook = segment.notebook
        self._row_class = segment.notebook.seen.row_class()

    def run(self, source: Source, todo: Numbers, course: InOrder) -> None:
        """One call at a time."""
        self._call = course.paced(self._call)
        for table, rows in self._batches(source, todo):
            settling, outcome = self._settling(table, rows, self._keep), None
            while True:
                try:
                    attempt = settling.send(outcome)  # type: ignore[arg-type]
                except StopIteration as end:
                    failures = end.value
                    break
                once = functools.partial(self._call_once, attempt, course)
                outcome = course.retried(once(), once)
            for failed in failures:
                self._segment.fail(failed)
            if not course.advance():
                return

    def _call_once(self, attempt: Attempt, course: InOrder) -> Outcome:
        cell, call = self._segment.context.cell, attempt.call
        with course.calling() as began_at:
            cell[EXTENT], cell[COUNT], cell[POSITION] = call.extent, call.size, call.position
            try:
                outcome = Outcome(attempt.finish(*attempt.start()))
            except BaseException as error:
                if not is_rows_fault(error):
                    raise
                outcome = Outcome(None, error)
        self._segment.count_calls(1, began_at, time.monotonic() - began_at)
        return outcome

    def units(self, source: Source, todo: Numbers) -> Iterator[list[Unit]]:
        """For calls that overlap. `keep` takes what becomes of them."""
        for table, rows in self._batches(source, todo):
            yield [Unit(_call_on(rows), functools.partial(self._settling_for_later, table, rows))]

    def _settling_for_later(self, table: pa.Table, rows: Sequence[int]) -> Settling[Settled]:
        held: list[Returned] = []

        def accept(answers: list[Returned]) -> None:
            if self._plan.on_error == "skip":  # Only now can the batch still be halved.
                self._try_out(answers, Facts())
            held.extend(answers)

        failures = yield from self._settling(table, rows, accept)
        return Settled(held, failures, ANSWER_BYTES + sum(one.size for one in held))

    def keep(self, settled: Sequence[Settled]) -> None:
        for one in settled:
            failures = list(one.failed)
            try:
                self._keep(one.content)
            except RowFailed as failed:
                failures.append(failed)
            for failure in failures:
                self._segment.fail(failure)

    def _batches(self, source: Source, todo: Numbers) -> Iterator[tuple[pa.Table, Sequence[int]]]:
        """A batch leaves out the rows that are answered already."""
        start, grid = 0, self._plan.grid
        if self._plan.feed == "any_rows" and grid == 1:  # A `save` of the first release has a grid.
            for table in self._as_they_come(source):
                yield table, numbers_in(todo, start, start := start + table.num_rows)
        while start < source.rows:
            stop = bisect.bisect_left(todo, todo[start] - todo[start] % grid + grid)
            yield source.table(start, stop), numbers_in(todo, start, stop)
            start = stop

    def _as_they_come(self, source: Source) -> Iterator[pa.Table]:
        most_rows = ANY_ROWS if self._plan.batch_size == "auto" else self._plan.batch_size
        for table in in_groups(source.batches(0, source.rows), most_rows, PIECE_BYTES):
            if not media_types(source.schema):
                yield table
                continue
            for batch in table.to_batches():  # A few bytes of references become their files.
                yield from (pa.Table.from_batches([one]) for one in in_pieces(batch, outside_bytes(batch)))

    def _settling(self, table: pa.Table, rows: Sequence[int], accept: _Accept) -> Settling[list[RowFailed]]:
        """Ends with the rows that failed, in order."""
        try:
            accept([(yield from self._answer(table, rows))])
            return []
        except RowFailed as failed:
            failures = [failed]
        if self._plan.on_error != "skip":
            return failures
        answers, failures = yield from self._halve(table, rows, failures.pop())
        good = [row for one in answers for row in one.rows]
        try:
            # Where calls are paid for, or rows are promised not to depend on each other, the parts stand.
            if answers[1:] and not self._plan.is_paid and self._plan.reuse != "rows":
                together = _select(table, [bisect.bisect_left(rows, row) for row in good])
                answers = [(yield from self._answer(together, good))]
            accept(answers)
        except RowFailed as failed:  # They fail together though none does alone.
            failures += [
                RowFailed(dataclasses.replace(failed.failure, row=row), failed.cause) for row in good
            ]
        return sorted(failures, key=lambda one: one.failure.row)

    def _halve(
        self, table: pa.Table, rows: Sequence[int], failure: RowFailed
    ) -> Settling[tuple[list[Returned], list[RowFailed]]]:
        """Halve a failed batch until the rows at fault stand alone."""
        if len(rows) == 1:
            return [], [failure]
        middle, answers, failures = len(rows) // 2, list[Returned](), list[RowFailed]()
        for half, half_rows in ((table[:middle], rows[:middle]), (table[middle:], rows[middle:])):
            try:
                self._try_out([answer := (yield from self._answer(half, half_rows, is_held=True))], Facts())
                answers.append(answer)
                continue
            except RowFailed as failed:
                failure = failed
            good, bad = yield from self._halve(half, half_rows, failure)
            answers, failures = answers + good, failures + bad
        return answers, failures

    def _answer(self, table: pa.Table, rows: Sequence[int], is_held: bool = False) -> Settling[Returned]:
        if failure := self._segment.terms.fatal_calls.get(call := _call_on(rows)):
            raise RowFailed(failure)
        finish = functools.partial(self._finish, table, rows, is_held or self._plan.overlaps)
        value, error = yield Attempt(call, functools.partial(self._start, table, rows), finish)
        if error is not None:
            raise RowFailed.by(error, rows[0])
        answered: Returned = value
        _check_lengths(answered.output.columns, rows)
        return answered

    def _start(self, table: pa.Table, rows: Sequence[int]) -> tuple[Batch, Any]:
        with _blaming_the_batch():
            batch = batch_class(self._plan.format)(table, self._fields, self._plan, self._row_class)
        return batch, self._call(batch.argument, *([list(rows)] if self._plan.needs_indices else []))

    def _finish(
        self, table: pa.Table, rows: Sequence[int], is_held: bool, batch: Batch, returned: Any
    ) -> Returned:
        form, is_merged, mask = RETURNED_VALUE, True, None
        with _blaming_the_batch():
            if self._plan.kind == "filter":
                mask = _mask(returned, len(rows), self._segment.warn)
                columns = kept_columns(table, mask, self._segment)
            elif self._plan.kind == "reduce":
                columns, is_merged = {PARTIAL_COLUMN: PythonColumn([_pickled(returned)])}, False
            else:
                columns, is_merged = batch.columns_after(returned)
                form = RETURNED_NONE if returned is None else RETURNED_VALUE
        size = sum(map(size_of, table.to_batches())) + _held(columns) if is_held else 0
        count = max(map(len, columns.values()), default=0)
        locate = rows.__getitem__ if count == len(rows) else lambda _: rows[0]
        output = Rows(columns, count, locate, returns={form: rows[0]}, keeps_column_order=is_merged)
        return Returned(table, rows, output, mask, size)

    def _try_out(self, answers: list[Returned], beside: Facts) -> None:
        builder = TableBuilder(self._segment.builder.rules)
        builder.facts = beside
        for one in answers:
            try:
                builder.add(one.output)
            except UnstorableRow as error:
                raise RowFailed.by(error, one.rows[0]) from None

    def _keep(self, answers: list[Returned]) -> None:
        """All or none."""
        if answers[1:]:
            self._try_out(answers, self._segment.builder.facts)
        for table, rows, output, mask, _ in answers:
            counts: Sequence[int] | None = mask
            if mask is None and output.count != len(rows):
                if self._segment.terms.has_split_batches:
                    raise PromiseBroken
                counts = [output.count] + [0] * (len(rows) - 1)
            try:
                self._segment.add(output, rows, counts)
            except UnstorableRow as error:
                raise RowFailed.by(error, rows[0]) from None
            self._notebook.note_batch(table, rows, output, mask)


@contextlib.contextmanager
def _blaming_the_batch() -> Iterator[None]:
    try:
        yield
    except (Unstorable, UnstorableRow) as error:
        raise UnstorableRow(str(error)) from None


def _held(columns: dict[str, OutputColumn]) -> int:
    """Copy what the function may change in its next call. Returns about how many bytes they hold."""
    size = 0
    for name, column in columns.items():
        if isinstance(column, PythonColumn):
            size += hold(holder := [column.values], 0, name)
            columns[name] = dataclasses.replace(column, values=holder[0])
        elif isinstance(column, ArrowColumn) and column.origin != INPUT:
            size += column.data.get_total_buffer_size()
    return size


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
