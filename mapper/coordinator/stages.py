"""The passes that workers make over a job: mapping the rows that are left, rewriting shards, and chores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mapper_workers.exceptions import PackedError

from ..compute.destination import Destination
from ..compute.plan import Plan
from ..compute.rewriting import RewriteTask, Rewritten
from ..compute.segment import Terms
from ..compute.tasks import MapTask, TaskResult
from ..errors import SchemaError
from ..plan.matches import Matches
from ..results.answers import Book, new_token
from ..results.journal import Record
from ..sources.source import Source
from ..values.facts import Facts
from ..values.kinds import has_media
from .committer import Commit
from .ledger import Ledger
from .loop import Stage
from .scheduler import Policy, Run, Scheduler, Span, SpanLost, TaskEnded

AUTO_SHARD_SECONDS = 20.0
AUTO_SHARD_BYTES = 256 << 20
AUTO_LAYER_ROWS = 1 << 20
"""A layer may take no bytes at all, but its worker holds numbers for each row."""
AUTO_PAGE_CALLS = 1 << 16
"""The caller of a later job holds one page at a time."""

NoteVariables = Callable[[Mapping[str, str | None]], tuple[tuple[str, str], ...]]
"""From the values that a worker read to what its segment records of them."""


class MapStage(Stage):
    def __init__(
        self,
        source: Source,
        policy: Policy,
        ledger: Ledger,
        destination: Destination,
        note_variables: NoteVariables,
        terms: Terms,
        matches: Matches | None,
        book: Book,
    ) -> None:
        self.scheduler = Scheduler(gaps := ledger.gaps(source.rows), policy, skipped=len(ledger.failures))
        self.cause: tuple[int, PackedError] | None = None
        """The lowest row that raised, and its exception."""
        self._source = source
        self._plan = policy.plan
        self._note_variables = note_variables
        self._rules = policy.plan.rules(source.schema)
        self._ledger = ledger
        self._destination = destination
        self._matches, self._book = matches, book
        self._terms = terms._replace(concurrency=self._plan.concurrency // policy.workers)
        if policy.shard_size is None:
            rows = AUTO_LAYER_ROWS if self._plan.is_layered else float("inf")
            self._terms = self._terms._replace(
                max_seconds=AUTO_SHARD_SECONDS,
                max_bytes=AUTO_SHARD_BYTES,
                max_rows=rows,
                max_noted=AUTO_PAGE_CALLS,
            )
        # No model is loaded for nothing. But files that are embedded must be seen to be read.
        embeds = self._plan.stands_alone and any(
            has_media(one.type) for one in self._rules.source_fields.values()
        )
        self.calls_function = (
            embeds or not matches or any(matches.rows_answered(*gap) < gap.rows for gap in gaps)
        )

    def task(self, run: Run) -> MapTask:
        terms = self._terms._replace(max_skipped=run.max_skipped, fatal_calls=run.fatal_calls)
        loan = self._matches.loan(*run.span) if self._matches else None
        return MapTask(
            run.span.start, self._source.window(*run.span), self._plan, terms, self._destination, loan
        )

    def _enter(self, done: Span, result: TaskResult) -> None:
        token, reused, on_promise = "", 0, False
        reads, variables = list(result.reads), set(self._note_variables(result.variables))
        if result.page:
            self._book.begin(self._destination.root, self._source.rows)
            self._book.add(token := new_token(done.start), result.page)
        if self._matches and (loan := self._matches.loan(*done)):
            reused = self._matches.rows_answered(*done)
            is_split = self._plan.batched and not loan.is_by_batch
            on_promise = is_split or any(lot.pattern.drew for lot in loan.lots.values())
            # What the lent answers depend on, these rows now do.
            for lender in {lot.lender for lot in loan.lots.values()}:
                reads += lender.segment.reads or ()
                variables.update(lender.segment.variables)
        self._ledger.add(
            done,
            result.written,
            result.facts,
            result.skipped,
            reads=tuple(dict.fromkeys(reads)),
            variables=tuple(sorted(variables)),
            given=result.given,
            token=token,
            reused=reused,
            on_promise=on_promise,
        )

    def accept(self, task_id: int, span: Span, result: TaskResult) -> TaskEnded:
        if result.refused_loan and self._matches:
            self._matches.forget(*span)
            # Workers that have no function leave the rows to the next pass.
            return TaskEnded(task_id, span.start if self.calls_function else span.stop)
        if result.reached > span.start:
            self._enter(Span(span.start, result.reached), result)
        first = result.failure or next(iter(result.skipped), None)
        if first and result.cause and (self.cause is None or first.row < self.cause[0]):
            self.cause = (first.row, result.cause)
        if not self.scheduler.is_halted:
            self.error = self._schema_error(result)
        skipped, columns = len(result.skipped), len(result.facts.fields)
        return TaskEnded(task_id, result.reached, result.seconds, skipped, result.failure, columns)

    def _schema_error(self, result: TaskResult) -> SchemaError | None:
        is_deferred = result.failure is not None and self._plan.on_error == "defer"
        if result.schema_error is not None and not is_deferred:
            return result.schema_error
        try:
            self._rules.schema(self._ledger.facts)
        except SchemaError as error:
            return SchemaError(str(error))
        return None

    def lost(self, commit: Commit) -> SpanLost:
        segment = commit.record.segment
        return SpanLost(Span(segment.start, segment.stop), len(commit.record.failures))


class RewriteStage(Stage):
    """Counts segments where the other counts rows. One that does not convert is dropped, to run again."""

    def __init__(
        self,
        records: Sequence[Record],
        source: Source,
        plan: Plan,
        passed: frozenset[str],
        keeps_links: bool,
        workers: int,
        ledger: Ledger,
        destination: Destination,
    ) -> None:
        self.scheduler = Scheduler([Span(0, len(records))], Policy(workers, Plan(), shard_size=1))
        self.refusals: list[SchemaError] = []
        self._records = records
        self._indices = {record.segment.start: index for index, record in enumerate(records)}
        self._source, self._plan, self._passed, self._keeps_links = source, plan, passed, keeps_links
        self._facts = ledger.facts.pack()
        self._ledger = ledger
        self._destination = destination

    @property
    def doing(self) -> str:
        return f"widening types in shard {self.scheduler.done_rows:,}/{len(self._records):,}"

    def task(self, run: Run) -> RewriteTask:
        segment = self._records[run.span.start].segment
        window, keeps_links = (
            self._source.window(segment.start, segment.stop),
            self._keeps_links and segment.is_reordered,
        )
        return RewriteTask(
            segment, window, self._plan, self._facts, self._passed, keeps_links, self._destination
        )

    def accept(self, task_id: int, span: Span, result: Rewritten | SchemaError | None) -> TaskEnded:
        record = self._records[span.start]
        if isinstance(result, Rewritten):
            facts = Facts.unpack(record.segment.facts).merge(result.facts)
            self._ledger.rewrite(record, result.written, facts=facts.pack(), given=result.given)
        else:
            self._ledger.drop(record.segment)
            # Another job's values may have been widened in a way that cannot be undone.
            self.refusals += [result] if result and not record.segment.reused else []
        return TaskEnded(task_id, span.stop)

    def lost(self, commit: Commit) -> SpanLost:
        index = self._indices[commit.record.segment.start]
        return SpanLost(Span(index, index + 1))


class ChoreStage(Stage):
    """Counts tasks, whose results are not segments."""

    def __init__(
        self, doing: str, tasks: Sequence[Any], enter: Callable[[int, Any], None], workers: int
    ) -> None:
        self.scheduler = Scheduler([Span(0, len(tasks))], Policy(workers, Plan(), shard_size=1))
        self._doing, self._tasks, self._enter = doing, tasks, enter

    @property
    def doing(self) -> str:
        return f"{self._doing} {self.scheduler.done_rows:,}/{len(self._tasks):,}"

    def task(self, run: Run) -> Any:
        return self._tasks[run.span.start]

    def accept(self, task_id: int, span: Span, result: Any) -> TaskEnded:
        self._enter(span.start, result)
        return TaskEnded(task_id, span.stop)

    def lost(self, commit: Commit) -> SpanLost:
        raise AssertionError("a chore commits nothing")
