"""The output that a task has not yet handed in, and what the coordinator has settled for that task."""

from __future__ import annotations

import bdb
import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mapper_workers.exceptions import format_traceback, summarise
from mapper_workers.protocol import Call, Context
from mapper_workers.shipping.disk import SourceChanged

from ..errors import ChangedFileError, Failure, NotTheRowsFault, Unmatched
from ..results.layout import Layout
from ..results.writer import ShardWriter
from ..sources.source import Indices, as_array
from ..values.embedding import embedded
from ..values.facts import Facts
from ..values.tables import Rows, SchemaRules, TableBuilder, UnstorableRow
from .gate import Stopped
from .notebook import Notebook, passed_in
from .plan import Plan
from .strands import File, Numbers, Strand, in_files


class CallTimedOut(TimeoutError):
    pass


class LoanRefused(Exception):
    """The answers of earlier jobs cannot be used after all. The task's rows run again without them."""


class PromiseBroken(LoanRefused):
    """A batch gave another number of rows, so no answer to a single row holds."""


class Refused(UnstorableRow):
    """Carries the error with which `datasets` refuses a row's values."""

    def __init__(self, error: Exception, row: int) -> None:
        super().__init__(str(error), row=row)
        self.error = error


class RowFailed(Exception):
    def __init__(self, failure: Failure, cause: BaseException | None = None) -> None:
        self.failure = failure
        self.cause = cause

    @classmethod
    def by(cls, error: BaseException, row: int) -> RowFailed:
        if isinstance(error, Refused):
            error = error.error
        if isinstance(error, UnstorableRow):
            return cls(Failure(row, "exception", f"SchemaError: {error}"), error)
        if isinstance(error, CallTimedOut):
            return cls(Failure(row, "timeout", str(error)), TimeoutError(str(error)))
        # The first frames are the loops that called the function.
        frames = error.__traceback__
        while frames and frames.tb_next and _is_ours(frames.tb_frame.f_globals):
            frames = frames.tb_next
        error = error.with_traceback(frames)
        kind = "memory" if isinstance(error, MemoryError) else "exception"
        return cls(Failure(row, kind, summarise(error), format_traceback(error)), error)  # type: ignore[arg-type]


def _is_ours(namespace: Mapping[str, object]) -> bool:
    return f"{namespace.get('__package__')}.".startswith(f"{__package__}.")


def is_rows_fault(error: BaseException) -> bool:
    """False for what ends the job whichever row is in hand."""
    ours = SourceChanged, NotTheRowsFault, ChangedFileError, Stopped, Unmatched
    return not isinstance(error, (KeyboardInterrupt, bdb.BdbQuit, *ours))


class Terms(NamedTuple):
    """What the coordinator settles for one task."""

    max_errors: int | None = None
    """How many more rows may fail."""
    fatal_calls: Mapping[Call, Failure] = {}
    """Calls that are known to kill a worker. They fail without being made."""
    concurrency: int = 1
    """This worker's share of the calls in flight."""
    shard_rows: int | None = None
    """Where calls overlap, no segment crosses a multiple of this."""
    held_seconds: float = 0.0
    """What is left of a wait that a row has asked for."""
    keep_seconds: float = 1.0
    """How often dear answers are handed in."""
    has_split_batches: bool = False
    """Whether other jobs have answered some rows of a batch."""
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


class Gaps(NamedTuple):
    """The rows of a task that are in no segment yet."""

    spans: Sequence[tuple[int, int]]

    def between(self, start: int, stop: int) -> Numbers:
        first = bisect.bisect_right(self.spans, start, key=lambda span: span[1])
        last = bisect.bisect_left(self.spans, stop, key=lambda span: span[0])
        each = [range(max(low, start), min(high, stop)) for low, high in self.spans[first:last]]
        return np.concatenate(list(map(as_array, each))) if each[1:] else next(iter(each), range(0))


def numbers_in(todo: Numbers, start: int, stop: int) -> Sequence[int]:
    """As Python's own integers."""
    return own if isinstance(own := todo[start:stop], range) else own.tolist()


class OpenSegment:
    """One object serves a task's segments, one after the other."""

    def __init__(
        self, plan: Plan, terms: Terms, rules: SchemaRules, context: Context, has_loan: bool
    ) -> None:
        self.plan, self.terms, self.context = plan, terms, context
        self.builder = TableBuilder(rules)
        self.leaves_out_passed = plan.is_layered or has_loan
        draws = context.payload and context.payload.draws
        self.notebook = Notebook(plan, self.builder, draws, terms.born_ns, terms.input_rows)
        self.warn = functools.cache(context.warn)
        self.embeds = plan.embeds(rules)
        self.last_row = -1
        """The highest that the task has dealt with."""
        self._errors = 0

    def begin(self, start: int, writer: ShardWriter) -> None:
        self.start, self.writer = start, writer
        self.rows = self.calls = 0
        self.call_seconds = self.waited_seconds = 0.0
        """The second are among the first."""
        self.failed: list[Failure] = []
        self.first_cause: BaseException | None = None
        self._outputs: list[tuple[Sequence[int], NDArray[np.uint32] | None]] = []
        self._stretches: list[_Stretch] = []
        self.builder.facts = Facts()
        self.notebook.turn_page()

    @property
    def skipped(self) -> list[Failure]:
        return self.failed if self.plan.on_error == "skip" else []

    @property
    def errors_left(self) -> float:
        return float("inf") if self.terms.max_errors is None else self.terms.max_errors - self._errors

    @property
    def has_too_many_errors(self) -> bool:
        return self.errors_left < 0

    def count_calls(self, count: int, began_at: float, seconds: float) -> None:
        """Before their results are added."""
        self.calls, self.call_seconds = self.calls + count, self.call_seconds + seconds
        self.notebook.count_calls(count, began_at, seconds)

    def dealt_with(self) -> Indices:
        """The input rows that it has answered or skipped."""
        each = [*(numbers for numbers, _ in self._outputs), [one.row for one in self.skipped]]
        return np.unique(np.concatenate(list(map(as_array, each))))

    def add(self, rows: Rows, numbers: Sequence[int], counts: Sequence[int] | None = None) -> None:
        """The output of these input rows: one row each, or else `counts`."""
        passed = passed_in(rows, self.builder) if self.leaves_out_passed else frozenset()
        if self._stretches:
            passed &= self._stretches[-1].passed  # Or each change of mind would start a file.
        batches = self.builder.add(rows.without(passed) if passed else rows)
        has_files = not passed or batches[0].num_columns > 0
        if rows.count and (not self._stretches or self._stretches[-1][2:] != (passed, has_files)):
            self._stretches.append(_Stretch(self.rows, self.writer.savepoint(), passed, has_files))
        self._outputs.append((numbers, None if counts is None else np.array(counts, np.uint32)))
        self.rows, self.last_row = self.rows + rows.count, max(self.last_row, numbers[-1])
        for batch in batches if has_files else ():
            for piece in embedded(batch, self.warn) if self.embeds else [batch]:
                self.writer.add(piece)

    def unused_columns(self) -> set[str]:
        """Of the input: those that no call so far has read, changed or deleted."""
        rules = self.builder.rules
        passed = (
            self._stretches[-1].passed if self._stretches else frozenset(rules.source_fields) - rules.removed
        )
        return set(passed | (rules.removed - self.builder.facts.fields.keys())) - self.notebook.read

    def counts(self, stop: int) -> Indices:
        """The output rows that each input row has given."""
        counts = np.zeros(stop - self.start, np.int64)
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
        parts = self.writer.parts
        ends = [*self._stretches, _Stretch(self.rows, len(parts), frozenset(), False)]
        for one, after in itertools.pairwise(ends):
            own = at[one.first_row : after.first_row]
            files = [
                File(layout.uncommitted(part.path), part) for part in parts[one.first_part : after.first_part]
            ]
            yield from in_files(files, own, one.passed) if files else [Strand(own, one.passed)]

    def fail(self, failed: RowFailed) -> None:
        """Raises it if the task must end there."""
        if not self.failed:
            self.first_cause = failed.cause
        self.failed.append(failed.failure)
        self._errors += 1
        if self.plan.on_error == "skip":
            self.last_row = max(self.last_row, failed.failure.row)
        elif not self.plan.overlaps:
            raise failed

    def savepoint(self) -> tuple[int, Facts, int, int, int]:
        return self.writer.savepoint(), self.builder.facts, self.rows, self.last_row, len(self._outputs)

    def roll_back(self, savepoint: tuple[int, Facts, int, int, int]) -> None:
        part_count, self.builder.facts, self.rows, self.last_row, output_count = savepoint
        del self._outputs[output_count:]
        self.writer.roll_back(part_count)
