"""The passes that workers make over a job: mapping the rows that are left, and rewriting shards."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from ..errors import SchemaError
from ..sources.source import Source
from ..store.committer import Commit
from ..store.journal import Record
from ..task.shard import ShardLimits
from ..task.spec import AsyncPolicy, CallSpec, ErrorPolicy, TaskResult, Written
from ..task.tasks import Destination, MapTask, RewriteTask
from ..values.kinds import schema_to_bytes
from ..values.tables import SchemaRules
from ..workers.exceptions import PackedError
from .coordinator import Stage
from .ledger import Ledger
from .scheduler import Policy, Run, Scheduler, Span, SpanLost, TaskEnded

AUTO_SHARD_LIMITS = ShardLimits(seconds=20.0, size=256 << 20)


class MapStage(Stage):
    def __init__(
        self,
        source: Source,
        spec: CallSpec,
        rules: SchemaRules,
        policy: Policy,
        ledger: Ledger,
        destination: Destination,
        async_policy: AsyncPolicy | None,
    ) -> None:
        self._async_policy = async_policy
        self.scheduler = Scheduler.over(ledger.gaps(source.rows), policy, skipped=len(ledger.failures))
        self.cause: tuple[int, PackedError] | None = None
        """The lowest row that raised, and its exception."""
        self._source = source
        self._spec = spec
        self._rules = rules
        self._ledger = ledger
        self._destination = destination

    def task(self, run: Run) -> MapTask:
        policy = self.scheduler.policy
        retries = 0 if self._async_policy else policy.retries  # An async call is tried again where it runs.
        errors = ErrorPolicy(policy.on_error == "skip", retries, run.max_skipped, dict(run.fatal_calls))
        limits = AUTO_SHARD_LIMITS if policy.shard_size is None else ShardLimits()
        return MapTask(
            run.span.start,
            self._source.window(*run.span),
            self._spec,
            errors,
            limits,
            self._destination,
            self._async_policy,
        )

    def accept(self, task_id: int, span: Span, result: TaskResult) -> TaskEnded:
        if result.reached > span.start:
            self._ledger.add(Span(span.start, result.reached), result.written, result.facts, result.skipped)
        first = result.failure or next(iter(result.skipped), None)
        if first and result.cause and (self.cause is None or first.row < self.cause[0]):
            self.cause = (first.row, result.cause)
        if not self.scheduler.is_halted:
            self.error = self._schema_error(result)
        return TaskEnded(task_id, result.reached, result.seconds, len(result.skipped), result.failure)

    def _schema_error(self, result: TaskResult) -> SchemaError | None:
        is_deferred = result.failure is not None and self.scheduler.policy.on_error == "defer"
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
        self.scheduler = Scheduler.over([Span(0, len(records))], Policy(workers, shard_size=1))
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
