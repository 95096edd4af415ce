"""The tasks that map a range of rows: they call the function on those that are not answered yet."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mapper_workers.protocol import BYTES_WRITTEN, ITEMS_WRITTEN, Context

from ..errors import NotTheRowsFault, SchemaError
from ..sources.source import Source, as_array
from ..sources.views.rows import Selection
from ..values.resolve import Conflict
from .by_batch import BatchRunner
from .by_row import RowRunner
from .by_row_kinds import FilterRunner, FlatMapRunner
from .by_window import WindowRunner
from .closing import Closer, Delivery
from .destination import Destination
from .in_order import InOrder
from .loans import Loan
from .plan import Plan
from .segment import Gaps, LoanRefused, OpenSegment, RowFailed, Terms
from .share import Share
from .strands import Numbers

ROWS_AT_ONCE = 1 << 16
_ROW_RUNNERS: dict[str, type[RowRunner]] = {
    "map": RowRunner,
    "filter": FilterRunner,
    "flat_map": FlatMapRunner,
}


class TaskResult(NamedTuple):
    """Rows from the task's start up to `reached` are dealt with, whatever stopped it there."""

    reached: int
    last: Delivery = Delivery()
    seconds: float = 0.0
    refusal: LoanRefused | None = None


class MapTask(NamedTuple):
    start: int
    source: Source
    """The rows from `start` to the end of the range."""
    gaps: Gaps
    plan: Plan
    terms: Terms
    destination: Destination
    loan: Loan | None = None
    edges: Sequence[int] = ()
    """Where calls overlap: rows that no segment is to cross."""

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.source.rows)

    def _rows_of(self, todo: Numbers) -> Source:
        if isinstance(todo, range) and len(todo) == self.source.rows:
            return self.source
        shifted = range(todo.start - self.start, todo.stop - self.start) if isinstance(todo, range) else None
        return Selection(self.source, as_array(todo) - self.start if shifted is None else shifted)

    def run(self, context: Context) -> TaskResult:
        rules = self.plan.rules(self.source.schema)
        segment = OpenSegment(self.plan, self.terms, rules, context, has_loan=self.loan is not None)
        closer = Closer(self.start, self.source, segment, self.destination)
        try:
            if self.plan.overlaps and self.gaps.spans and not self.loan:
                return self._run_in_any_order(segment, closer)
            return self._run_in_order(segment, closer)
        except LoanRefused as refusal:
            return TaskResult(self.start if self.plan.overlaps else segment.start, refusal=type(refusal)())
        except Conflict as conflict:  # Between rows that were stored apart.
            return TaskResult(segment.start, Delivery(schema_error=SchemaError(str(conflict))))
        finally:
            closer.discard()

    def _run_in_any_order(self, segment: OpenSegment, closer: Closer) -> TaskResult:
        from .any_order import run_overlapped  # Most workers need no asyncio.

        span, runner, grid = self.span, _runner_for(segment), self.plan.grid
        starts = span[:: max(ROWS_AT_ONCE // grid, 1) * grid]
        todos = (self.gaps.between(start, start + starts.step) for start in starts)
        units = (some for todo in todos if len(todo) for some in runner.units(self._rows_of(todo), todo))
        run_overlapped(units, share := Share(span, self.gaps, self.edges, segment), segment, closer, runner)
        return TaskResult(span.start if share.is_cut_short else share.stop)

    def _run_in_order(self, segment: OpenSegment, closer: Closer) -> TaskResult:
        """Where calls overlap, a task that has a loan only takes that, and leaves the calls to another."""
        span, loan, context = self.span, self.loan, segment.context
        own = todo = self.gaps.between(span.start, span.stop)
        if loan:
            lent = loan.answered_rows() + span.start
            own, todo = (
                (lent, range(0)) if self.plan.overlaps else (own, np.setdiff1d(as_array(own), lent, True))
            )
        is_cold, pieces = bool(len(todo)) and context.payload.is_cold, 0

        def close(reached: int, is_in_call: bool) -> Delivery:
            closer.forget_reads(before=math.inf)
            closer.note_reads(segment.calls, reached, begins_again=not is_in_call)
            return closer.close(_between(own, segment.start, reached), loan, is_cold=is_cold)

        def hand_in(reached: int, is_in_call: bool) -> None:
            nonlocal pieces
            delivery, pieces = close(reached, is_in_call), pieces + 1
            context.cell[ITEMS_WRITTEN] = context.cell[BYTES_WRITTEN] = 0
            context.say(delivery._replace(is_piece=True))
            closer.begin(reached)

        closer.begin(int(own[0]) - int(own[0]) % self.plan.grid if len(own) else span.start)
        course = InOrder(span, todo, segment, hand_in)
        try:
            schema_error = self._call_function(todo, segment, course) if len(todo) else None
        except KeyboardInterrupt:
            if course.is_whole:
                hand_in(course.reached, False)
            raise
        last = close(course.reached, False)
        is_piece = bool(pieces or (last.failures and not segment.skipped)) or self.plan.is_paid
        last = last._replace(is_piece=is_piece, schema_error=schema_error or last.schema_error)
        return TaskResult(course.reached, last, course.seconds - context.warmup_seconds)

    def _call_function(self, todo: Numbers, segment: OpenSegment, course: InOrder) -> SchemaError | None:
        source, has_windows = self._rows_of(todo), self.plan.feed == "windows"
        # Reaching a row deep in a Parquet row group is set-up too: a worker that stays need not repeat it.
        source.locate(0)
        segment.context.warmup_seconds, segment.context.payload.is_cold = course.seconds, False
        try:
            with contextlib.suppress(RowFailed), course.running():
                try:
                    runner = WindowRunner(segment) if has_windows else _runner_for(segment)
                    runner.run(source, todo, course)
                except NotTheRowsFault as carrier:
                    raise carrier.error from None
        except SchemaError as error:
            if has_windows:
                raise  # The segment has part of a call's rows, and must not be handed in.
            return SchemaError(str(error))
        return None


def _runner_for(segment: OpenSegment) -> RowRunner | BatchRunner:
    if segment.plan.as_datasets:
        from .theirs.runners import TheirBatchRunner, TheirRowRunner

        return (TheirBatchRunner if segment.plan.batched else TheirRowRunner)(segment)
    return (BatchRunner if segment.plan.batched else _ROW_RUNNERS[segment.plan.kind])(segment)


def _between(rows: Numbers, start: int, stop: int) -> Numbers:
    if isinstance(rows, range):
        return range(max(rows.start, start), min(rows.stop, stop))
    return rows[slice(*np.searchsorted(rows, [start, stop]))]
