"""The output of one task as it grows: how far it has come, what it skipped, and when to stop."""

from __future__ import annotations

import bdb
import bisect
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mapper_workers.exceptions import format_traceback, summarise
from mapper_workers.protocol import BYTES_WRITTEN, ITEMS_WRITTEN, Call, Context
from mapper_workers.shipping.disk import SourceChanged

from ..errors import Failure
from ..results.layout import Layout
from ..results.writer import ShardWriter
from ..sources.source import Indices
from ..values.embedding import embedded
from ..values.facts import Facts
from ..values.kinds import has_media
from ..values.tables import Rows, TableBuilder, UnstorableRow
from .notebook import Notebook, passed_in
from .plan import Plan
from .strands import File, Numbers, Strand, in_files

FLUSH_SECONDS = 0.5


class CallTimedOut(TimeoutError):
    pass


class NotTheRowsFault(BaseException):
    """Carries an error that ends the task past the handlers that would blame the row in hand."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class LoanRefused(Exception):
    """The answers of earlier jobs cannot be used after all. The task's rows run again without them."""


class RowFailed(Exception):
    def __init__(self, failure: Failure, cause: BaseException | None = None) -> None:
        self.failure = failure
        self.cause = cause

    @classmethod
    def by(cls, error: BaseException, row: int) -> RowFailed:
        if isinstance(error, UnstorableRow):
            return cls(Failure(row, "exception", f"SchemaError: {error}"), error)
        if isinstance(error, CallTimedOut):
            return cls(Failure(row, "timeout", str(error)), TimeoutError(str(error)))
        # The first frames are the loops that called the function.
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
            frames = frames.tb_next
        error = error.with_traceback(frames)
        kind = "memory" if isinstance(error, MemoryError) else "exception"
        return cls(Failure(row, kind, summarise(error), format_traceback(error)), error)  # type: ignore[arg-type]


def is_rows_fault(error: BaseException) -> bool:
    """False for what ends the job whichever row is in hand."""
    return not isinstance(error, KeyboardInterrupt | bdb.BdbQuit | SourceChanged | NotTheRowsFault)


class Terms(NamedTuple):
    """What the coordinator settles for one task."""

    max_skipped: int | None = None
    fatal_calls: Mapping[Call, Failure] = {}
    """Calls that are known to kill a worker. They fail without being made."""
    concurrency: int = 1
    """This worker's share of an async function's calls."""
    born_ns: int | None = None
    """When this run began. None if no later job could use its answers."""
    input_rows: int = 0
    hashes_input: bool = False
    max_seconds: float = float("inf")
    max_bytes: float = float("inf")
    max_rows: float = float("inf")
    max_noted: float = float("inf")


class _Stretch(NamedTuple):
    """Output rows that pass the same columns."""

    first_row: int
    first_part: int
    passed: frozenset[str]
    has_files: bool


class OpenSegment:
    def __init__(
        self,
        span: range,
        todo: Numbers,
        plan: Plan,
        terms: Terms,
        builder: TableBuilder,
        writer: ShardWriter,
        context: Context,
        has_split_batches: bool,
    ) -> None:
        """`todo` has the rows of the span that no earlier job has answered."""
        self.start, self._stop, self.todo = span.start, span.stop, todo
        self.plan = plan
        self.reached = self.row_at(0)
        self.has_split_batches = has_split_batches
        self.leaves_out_passed = plan.is_layered or len(todo) < len(span)
        draws = context.payload and context.payload.draws
        self.notebook = Notebook(plan, builder, draws, terms.born_ns, terms.input_rows)
        self.rows = self.done = 0
        """Of its output; and of `todo`, that are dealt with."""
        self._outputs: list[tuple[Sequence[int], NDArray[np.uint32] | None]] = []
        self._stretches: list[_Stretch] = []
        self.terms = terms
        self.builder = builder
        self.context = context
        self.skipped: list[Failure] = []
        self.first_cause: BaseException | None = None
        self.warn = functools.cache(context.warn)
        fields = (*builder.rules.source_fields.values(), *builder.rules.declared_fields.values())
        self.embeds = plan.stands_alone and any(has_media(field.type) for field in fields)
        self._writer = writer
        self._started_at = self._flushed_at = time.monotonic()
        self._first_step: tuple[int, float] | None = None
        self.drain: Callable[[], bool] = lambda: False
        """Called when it is time to stop. Returns True while started calls are still to be collected."""
        self._is_stopping = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    def numbers(self, start: int, stop: int) -> Sequence[int]:
        """These of `todo`, as Python's own integers."""
        return own if isinstance(own := self.todo[start:stop], range) else own.tolist()

    def row_at(self, position: int) -> int:
        """Where the call starts that has this row of `todo`."""
        if position == len(self.todo):
            return self._stop
        return (row := int(self.todo[position])) - row % self.plan.grid

    def reach_past(self, row: int) -> None:
        self.reached = self.row_at(bisect.bisect_right(self.todo, row))

    def add(self, rows: Rows, numbers: Sequence[int], counts: Sequence[int] | None = None) -> None:
        """The output of these input rows: one row each, or else `counts`."""
        passed = passed_in(rows, self.builder) if self.leaves_out_passed else frozenset()
        if self._stretches:
            passed &= self._stretches[-1].passed  # Or each change of mind would start a file.
        batches = self.builder.add(rows.without(passed) if passed else rows)
        has_files = not passed or batches[0].num_columns > 0
        if rows.count and (not self._stretches or self._stretches[-1][2:] != (passed, has_files)):
            self._stretches.append(_Stretch(self.rows, self._writer.savepoint(), passed, has_files))
        self._outputs.append((numbers, None if counts is None else np.array(counts, np.uint32)))
        self.rows += rows.count
        for batch in batches if has_files else ():
            for piece in embedded(batch, self.warn) if self.embeds else [batch]:
                self._writer.add(piece)

    def unused_columns(self) -> set[str]:
        """Of the input: those that no call so far has read, changed or deleted."""
        rules = self.builder.rules
        passed = (
            self._stretches[-1].passed if self._stretches else frozenset(rules.source_fields) - rules.removed
        )
        return set(passed | (rules.removed - self.builder.facts.fields.keys())) - self.notebook.read

    def counts(self) -> Indices:
        """The output rows that each input row has given."""
        counts = np.zeros(self.reached - self.start, np.int64)
        for numbers, own in self._outputs:
            at = (
                slice(numbers.start - self.start, numbers.stop - self.start)
                if isinstance(numbers, range)
                else (np.asarray(numbers) - self.start)
            )
            counts[at] += 1 if own is None else own
        return counts

    def strands(self, at: Numbers, layout: Layout) -> Iterator[Strand]:
        """Of its own rows, which are to be at these places. The writer has been closed."""
        parts = self._writer.parts
        ends = [*self._stretches, _Stretch(self.rows, len(parts), frozenset(), False)]
        for one, after in itertools.pairwise(ends):
            own = at[one.first_row : after.first_row]
            files = [
                File(layout.uncommitted(part.path), part) for part in parts[one.first_part : after.first_part]
            ]
            yield from in_files(files, own, one.passed) if files else [Strand(own, one.passed)]

    def fail(self, failed: RowFailed) -> None:
        if not self.skipped:
            self.first_cause = failed.cause
        if self.plan.on_error != "skip":
            raise failed
        self.skipped.append(failed.failure)

    def savepoint(self) -> tuple[int, Facts, int, int]:
        return self._writer.savepoint(), self.builder.facts, self.rows, len(self._outputs)

    def roll_back(self, savepoint: tuple[int, Facts, int, int]) -> None:
        part_count, self.builder.facts, self.rows, output_count = savepoint
        del self._outputs[output_count:]
        self._writer.roll_back(part_count)

    def advance(self, done: int) -> bool:
        """Note that so many rows of `todo` are dealt with. Returns whether to go on."""
        reached = self.reached = self.row_at(done)
        self.done = done
        now = time.monotonic()
        if self._first_step is None:
            self._first_step = (done, self.seconds)
        elif done > self._first_step[0]:
            first_done, first_seconds = self._first_step
            pace = (self.seconds - first_seconds) / (done - first_done)
            self.context.warmup_seconds = max(0.0, first_seconds - pace * first_done)
        if now - self._flushed_at > FLUSH_SECONDS:
            self._writer.flush()
        if self._writer.is_flushed:
            self._flushed_at = now
            self.context.cell[ITEMS_WRITTEN] = reached - self.start
            self.context.cell[BYTES_WRITTEN] = self._writer.size
        allowed = self.terms.max_skipped
        self._is_stopping = self._is_stopping or (
            self.context.should_stop()
            or self.seconds > self.terms.max_seconds
            or reached - self.start >= self.terms.max_rows
            or self.notebook.noted >= self.terms.max_noted
            or self._writer.size > self.terms.max_bytes
            or (allowed is not None and len(self.skipped) > allowed)
        )
        return not self._is_stopping or self.drain()
