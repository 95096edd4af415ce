"""The stage that calls the function: it enters what tasks hand in, and deals out the turns of their calls."""

import bisect
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mapper_workers.exceptions import PackedError

from ..compute.closing import Closed, Delivery
from ..compute.destination import Destination
from ..compute.gate import WIND_DOWN_SECONDS, Ask, Hold
from ..compute.segment import Gaps, PromiseBroken, Terms
from ..compute.share import GaveBack
from ..compute.tasks import MapTask, TaskResult
from ..errors import SchemaError
from ..plan.matches import Matches
from ..plan.pacer import Pacer
from ..results.answers import Book, new_token
from ..results.records import Interval, clusters, range_of
from ..sources.source import Source
from ..values.kinds import has_media
from .committer import Commit
from .joins import EarlyJoins
from .ledger import Ledger
from .loop import Reaction, Stage
from .scheduler import Policy, RowsFailed, Run, Scheduler, Shortened, Span, SpanLost, TaskEnded, Tell

MAX_WIND_DOWN_SECONDS = 30.0

NoteVariables = Callable[[Mapping[str, str | None]], tuple[tuple[str, str], ...]]
"""From the values that a worker read to what its segment records of them."""


class MapStage(Stage):
    def __init__(
        self,
        source: Source,
        spans: Sequence[Span],
        policy: Policy,
        ledger: Ledger,
        destination: Destination,
        note_variables: NoteVariables,
        terms: Terms,
        matches: Matches | None,
        book: Book,
        pacer: Pacer,
        joins: EarlyJoins,
        edges: Sequence[int],
        left_out: Sequence[Interval],
    ) -> None:
        """`left_out` are rows, in order, that no task is to run though they are in no segment."""
        self.scheduler = Scheduler(spans, policy, skipped=len(ledger.failures))
        self.cause: tuple[int, PackedError] | None = None
        """The lowest row that raised, and its exception."""
        self.is_promise_broken = False
        self._source, self._plan, self._rules = source, policy.plan, policy.plan.rules(source.schema)
        self._ledger, self._destination, self._note_variables = ledger, destination, note_variables
        self._terms, self._matches, self._book = terms, matches, book
        self._pacer, self._joins, self._left_out = pacer, joins, list(left_out)
        # A piece may span a single call, such as a preview's. To span more would make the segments ever larger.
        earlier = map(range_of, clusters(ledger.records) if policy.has_shares else ())
        self._edges = sorted(
            {*edges, *(row for rows in earlier if rows[1] - rows[0] > self._plan.grid for row in rows)}
        )
        self._lanes: dict[int, int] = {}
        """By task."""
        self._longest_call_seconds = 0.0
        # No model is loaded for nothing. But files that are embedded must be seen to be read.
        embeds = self._plan.stands_alone and any(
            has_media(one.type) for one in self._rules.source_fields.values()
        )
        self._has_calls = policy.has_shares or not self._plan.overlaps
        self.calls_function = embeds or (
            self._has_calls and (not matches or any(matches.rows_answered(*one) < one.rows for one in spans))
        )

    @property
    def doing(self) -> str:
        return "stopping" if self.scheduler.is_halted else ""

    @property
    def wind_down_seconds(self) -> float:
        """A call in flight may already have cost money, so it gets as long as others have needed."""
        wanted = 2 * self._longest_call_seconds if self._plan.is_paid else 0.0
        return min(max(wanted, WIND_DOWN_SECONDS), MAX_WIND_DOWN_SECONDS)

    @property
    def seconds_waited(self) -> float:
        return self._pacer.seconds_waited(time.monotonic())

    def tick(self) -> None:
        if not self.scheduler.is_halted:
            self._joins.tick()

    def task(self, run: Run) -> MapTask:
        (start, stop), grid = run.span, self._plan.grid
        first = bisect.bisect_right(self._left_out, start, key=lambda rows: rows[1])
        left_out = itertools.takewhile(
            lambda rows: rows[0] < stop, itertools.islice(self._left_out, first, None)
        )
        gaps = self._ledger.gaps(start, stop, left_out)
        start = gaps[0][0] - gaps[0][0] % grid if gaps else start
        loan = self._matches.loan(start, stop) if self._matches and gaps else None
        terms = self._terms._replace(
            max_errors=run.max_errors,
            fatal_calls=run.fatal_calls,
            concurrency=self._take_lanes(run.task_id),
            held_seconds=self._pacer.seconds_held(time.monotonic()),
            has_split_batches=self._terms.has_split_batches or bool(loan and not loan.is_by_batch),
        )
        edges = self._edges[bisect.bisect_left(self._edges, start) : bisect.bisect_left(self._edges, stop)]
        gaps = gaps if loan or self._has_calls else []
        window = self._source.window(start, stop)
        return MapTask(start, window, Gaps(gaps), self._plan, terms, self._destination, loan, edges)

    def _take_lanes(self, task_id: int) -> int:
        """An even share, or one more while some are left over."""
        policy, running = self.scheduler.policy, self.scheduler.running
        if not policy.has_shares:
            return 1
        self._lanes = {one: lanes for one, lanes in self._lanes.items() if one in running}
        even, over = divmod(self._plan.lanes, policy.workers)
        self._lanes[task_id] = even + (sum(lanes > even for lanes in self._lanes.values()) < over)
        return self._lanes[task_id]

    def hear(self, task_id: int, note: Any) -> Sequence[Reaction]:
        match note:
            case Ask():
                return [Tell(task_id, self._pacer.deal(note, time.monotonic()))]
            case Hold(seconds):
                is_longer = self._pacer.hold(seconds, time.monotonic())
                return [Tell(one, note) for one in self.scheduler.running if is_longer and one != task_id]
            case GaveBack(row):
                return [Shortened(task_id, row)]
        self._receive(note)
        if self._plan.on_error == "skip":
            return [RowsFailed(len(note.failures), ())]
        for row in (one.row - one.row % self._plan.grid for one in note.failures):
            bisect.insort(self._left_out, (row, row + self._plan.grid))
        return [RowsFailed(0, note.failures)]

    def accept(self, task_id: int, span: Span, result: TaskResult) -> TaskEnded:
        if result.refusal:
            self.is_promise_broken |= isinstance(result.refusal, PromiseBroken)
            return TaskEnded(task_id, self._after_refusal(span, result.reached))
        self._receive(last := result.last)
        is_skipped, columns = (
            self._plan.on_error == "skip",
            len(last.closed.facts.fields) if last.closed else 0,
        )
        failure = None if is_skipped else next(iter(last.failures), None)
        return TaskEnded(
            task_id, result.reached, result.seconds, len(last.failures) * is_skipped, failure, columns
        )

    def _after_refusal(self, span: Span, reached: int) -> int:
        """Where the task is taken to have ended. Rows that it passes over are left to the next pass."""
        if self._matches and self._matches.rows_answered(reached, span.stop):
            self._matches.forget(reached, span.stop)
            return reached if self.calls_function and self._has_calls else span.stop
        return span.stop

    def _receive(self, delivery: Delivery) -> None:
        if delivery.closed:
            self._enter(delivery.closed, delivery)
        self._longest_call_seconds = max(self._longest_call_seconds, delivery.call_seconds)
        first = min((one.row for one in delivery.failures), default=0)
        if delivery.cause and (self.cause is None or first < self.cause[0]):
            self.cause = (first, delivery.cause)
        if not self.scheduler.is_halted:
            self.error = delivery.schema_error or self._conflict()

    def _conflict(self) -> SchemaError | None:
        try:
            self._rules.schema(self._ledger.facts)
        except SchemaError as error:
            return SchemaError(str(error))
        return None

    def _enter(self, closed: Closed, delivery: Delivery) -> None:
        token, reused, on_promise, done = "", 0, False, (closed.start, closed.stop)
        cost = closed.cost
        reads, variables = list(closed.reads), set(self._note_variables(closed.variables))
        if closed.page:
            self._book.begin(self._destination.root, self._source.rows)
            self._book.add(token := new_token(closed.start), closed.page)
        if self._matches and (loan := self._matches.loan(*done)):
            reused = self._matches.rows_answered(*done)
            is_split = self._plan.batched and not loan.is_by_batch
            on_promise = is_split or any(lot.pattern.drew for lot in loan.lots.values())
            # What the lent answers depend on, these rows now do.
            for lender in {lot.lender for lot in loan.lots.values()}:
                reads += lender.segment.reads or ()
                variables.update(lender.segment.variables)
                if cost and reused == closed.stop - closed.start:
                    cost = lender.segment.cost  # That another trial has this row says nothing of the others.
        self._ledger.add(
            closed.start,
            closed.stop,
            closed.written,
            closed.facts,
            delivery.failures if self._plan.on_error == "skip" else (),
            delivery.is_piece or self._plan.is_trial,
            reads=tuple(dict.fromkeys(reads)),
            variables=tuple(sorted(variables)),
            given=closed.given,
            token=token,
            reused=reused,
            on_promise=on_promise,
            missing=closed.missing,
            runs=closed.runs,
            cost=cost,
        )

    def lost(self, commit: Commit) -> SpanLost:
        """Other rows in a piece's range may be running still, so its own are left to the next pass."""
        record = commit.record
        is_alone = not (record.is_piece or record.segment.missing or commit.replaces)
        span = Span(record.segment.start, record.segment.stop if is_alone else record.segment.start)
        return SpanLost(span, 0 if commit.replaces else len(record.failures))
