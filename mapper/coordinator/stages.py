"""The passes that workers make over a job: mapping the rows that are left, and rewriting shards."""

from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa

from mapper_workers.exceptions import PackedError

from ..compute.plan import Plan
from ..compute.segment import Terms
from ..compute.tasks import Destination, MapTask, RewriteTask, TaskResult
from ..errors import SchemaError
from ..results.journal import Record
from ..results.writer import Written
from ..sources.source import Source
from ..values.kinds import schema_to_bytes
from .committer import Commit
from .ledger import Ledger
from .loop import Stage
from .scheduler import Policy, Run, Scheduler, Span, SpanLost, TaskEnded

AUTO_SHARD_SECONDS = 20.0
AUTO_SHARD_BYTES = 256 << 20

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
    ) -> None:
        self.scheduler = Scheduler(ledger.gaps(source.rows), policy, skipped=len(ledger.failures))
        self.cause: tuple[int, PackedError] | None = None
        """The lowest row that raised, and its exception."""
        self._source = source
        self._plan = policy.plan
        self._note_variables = note_variables
        self._rules = policy.plan.rules(source.schema)
        self._ledger = ledger
        self._destination = destination

    def task(self, run: Run) -> MapTask:
        policy = self.scheduler.policy
        limits = (AUTO_SHARD_SECONDS, AUTO_SHARD_BYTES) if policy.shard_size is None else ()
        terms = Terms(run.max_skipped, run.fatal_calls, self._plan.concurrency // policy.workers, *limits)
        return MapTask(run.span.start, self._source.window(*run.span), self._plan, terms, self._destination)

    def accept(self, task_id: int, span: Span, result: TaskResult) -> TaskEnded:
        if result.reached > span.start:
            done, variables = Span(span.start, result.reached), self._note_variables(result.variables)
            self._ledger.add(done, result.written, result.facts, result.skipped, result.reads, variables)
        first = result.failure or next(iter(result.skipped), None)
        if first and result.cause and (self.cause is None or first.row < self.cause[0]):
            self.cause = (first.row, result.cause)
        if not self.scheduler.is_halted:
            self.error = self._schema_error(result)
        return TaskEnded(task_id, result.reached, result.seconds, len(result.skipped), result.failure)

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
        schema: pa.Schema,
        workers: int,
        ledger: Ledger,
        destination: Destination,
    ) -> None:
        self.scheduler = Scheduler([Span(0, len(records))], Policy(workers, Plan(), shard_size=1))
        self.refusals: list[SchemaError] = []
        self.records = records
        self._indices = {record.segment.start: index for index, record in enumerate(records)}
        self._schema = schema_to_bytes(schema)
        self._ledger = ledger
        self._destination = destination

    def task(self, run: Run) -> RewriteTask:
        return RewriteTask(self.records[run.span.start].segment, self._schema, self._destination)

    def accept(self, task_id: int, span: Span, result: Written | SchemaError | None) -> TaskEnded:
        record = self.records[span.start]
        if isinstance(result, Written):
            self._ledger.rewrite(record, result)
        else:
            self._ledger.drop(record.segment)
            self.refusals += [result] if result else []
        return TaskEnded(task_id, span.stop)

    def lost(self, commit: Commit) -> SpanLost:
        index = self._indices[commit.record.segment.start]
        return SpanLost(Span(index, index + 1))
