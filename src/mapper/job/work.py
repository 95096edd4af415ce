"""Take a job from the segments that it has to a published result. The caller holds its lock."""

from __future__ import annotations

import contextlib
import dataclasses
import uuid

import pyarrow as pa

from ..errors import Failure, MapError, OutputError, SchemaError, warn
from ..progress.meter import Meter
from ..sources.source import Source
from ..storage.paths import for_user
from ..store.committer import Committer
from ..store.documents import Manifest, StopReport
from ..store.folder import Folder
from ..store.journal import Record
from ..task.spec import AsyncPolicy
from ..task.tasks import Destination, written_by
from ..text import count_text, printable
from ..values.kinds import schema_to_bytes
from ..workers.exceptions import summarise
from ..workers.protocol import Executor
from ..workers.relay import Replayer
from .backends import Assignment
from .coordinator import Coordinator, Stage
from .interrupts import StopRequest, deferring_ctrl_c
from .ledger import Ledger
from .options import Computation, Execution
from .runtime import Code, Runtime
from .salvage import file_edges
from .scheduler import Policy, Span
from .stages import MapStage, RewriteStage
from .takeover import finished_result

ASYNC_ROUNDS_A_SHARD = 4
MAX_PASSES = 3


@dataclasses.dataclass
class Work:
    source: Source
    code: Code
    execution: Execution
    folder: Folder
    runtime: Runtime
    meter: Meter
    stop: StopRequest

    def __post_init__(self) -> None:
        job = self.job = self.code.stored.job
        computation = Computation(**job.fingerprint.options)
        uses_torch = any(name.partition(".")[0] == "torch" for name in self.code.stored.modules)
        self._root = self.folder.layout.root
        self._is_async = computation.is_async
        self._spec = computation.call_spec(job.grid, job.fingerprint.declared, uses_torch)
        self._rules = self._spec.rules(self.source.schema)
        syncs = self.folder.durable and self.runtime.backend.is_remote and not self.folder.layout.is_remote
        self._destination = Destination(self._root, self.folder.durable, syncs)

    def finish(self, records: list[Record]) -> Manifest:
        committer = Committer(self.folder)
        ledger = self._ledger = Ledger(records, committer, self.job.identity, self.folder.durable)
        if ledger.input_rows:
            self.meter.say(f"going on from {ledger.input_rows:,} finished rows in {self._root}")
        self.meter.start(ledger.input_rows, self.source.rows, ledger.size)
        try:
            with contextlib.closing(committer):
                schema = self._complete()
            self.source.check()
            manifest = self._publish(schema)
        except BaseException as error:
            self.meter.close(ledger.input_rows, ledger.size, is_whole=False)
            failures = error.failures if isinstance(error, MapError) else ledger.failures
            with contextlib.suppress(OSError):
                self.folder.note_stop(StopReport(reason=summarise(error), failures=tuple(failures)))
            if isinstance(error, SchemaError):
                raise SchemaError(f"{error}\nFinished shards are kept in {self._root}.") from None
            raise
        self.meter.close(ledger.input_rows, ledger.size, is_whole=True)
        return manifest

    def _complete(self) -> pa.Schema:
        ledger, rules = self._ledger, self._rules
        # Shards from before `schema=` was given: those that do not convert exactly must run again.
        schema = rules.schema(ledger.facts)
        self._rewrite(ledger.stored_unlike(schema, rules.declared.names), schema)
        for _ in range(MAX_PASSES):  # A second pass only if a shard turns out to be damaged.
            self._map()
            schema = rules.schema(ledger.facts)
            for refusal in self._rewrite(ledger.stored_unlike(schema), schema):
                raise refusal
            if not ledger.gaps(self.source.rows):
                self._keep_schema_visible(schema)
                return schema
        raise OutputError(f"shards in {self._root} are damaged as soon as they are written. Check the disk.")

    def _policies(self) -> tuple[Policy, AsyncPolicy | None]:
        config, execution, workers = self.runtime.config, self.execution, self.runtime.backend.workers
        async_policy = None
        if self._is_async:
            workers = min(workers, execution.concurrency)
            async_policy = AsyncPolicy(execution.concurrency // workers, execution.timeout, execution.retries)
        policy = Policy(
            workers=workers,
            grid=self.job.grid,
            shard_size=None if config.shard_size == "auto" else config.shard_size,
            on_error=execution.on_error,
            max_errors=None if execution.on_error == "raise" else execution.max_errors,
            retries=execution.retries,
            min_rows=async_policy.concurrency * self.job.grid * ASYNC_ROUNDS_A_SHARD if async_policy else 1,
            edges=file_edges(self.job),
        )
        return policy, async_policy

    def _map(self) -> None:
        policy, async_policy = self._policies()
        stage = MapStage(
            self.source, self._spec, self._rules, policy, self._ledger, self._destination, async_policy
        )
        timeout = async_policy.patience_seconds if async_policy else self.execution.timeout
        self._run(stage, timeout, calls_function=True)
        if stage.scheduler.failures or stage.scheduler.has_too_many_errors:
            failures = sorted(
                [*stage.scheduler.failures, *self._ledger.failures], key=lambda failure: failure.row
            )
            is_first = stage.cause is not None and stage.cause[0] == failures[0].row
            cause = stage.cause[1].unpack(self.code.shipped_classes) if stage.cause and is_first else None
            raise self._map_error(failures, stage.scheduler.has_too_many_errors) from cause

    def _rewrite(self, records: list[Record], schema: pa.Schema) -> list[SchemaError]:
        stage = RewriteStage(records, schema, self.runtime.backend.workers, self._ledger, self._destination)
        self._run(stage, None, calls_function=False)
        for failure in stage.scheduler.failures:
            raise OutputError(
                f"the shard at row {records[failure.row].segment.start} of {self._root} could not be rewritten "
                f"with the final types: {failure.message}. Run the same call again; finished shards are kept."
            )
        return stage.refusals

    def _run(self, stage: Stage, timeout: float | None, *, calls_function: bool) -> None:
        if stage.scheduler.is_over:
            return

        def tick() -> bool:
            if self.meter.is_due():
                self._report(stage, executor)
            return self.stop.reason is not None

        with contextlib.ExitStack() as stack:
            if self.runtime.runs_inline(self.code):
                executor = self.runtime.inline_executor(self.code, calls_function, tick)
            else:
                function_path = stack.enter_context(self.folder.function_file()) if calls_function else None
                stack.enter_context(deferring_ctrl_c(self.stop))
                executor = self.runtime.backend.executor(self._assignment(stage, function_path, timeout))
            stack.callback(executor.close)
            Coordinator(stage, executor, self._ledger, self._root, self.stop, self.code.shipped_classes).run(
                tick
            )

    def _assignment(self, stage: Stage, function_path: str | None, timeout: float | None) -> Assignment:
        return Assignment(
            spec=self.runtime.worker_spec(self.code, function_path, timeout),
            stored=self.code.stored,
            source=self.source,
            layout=self.folder.layout,
            most_tasks=stage.scheduler.most_tasks,
            replayer=Replayer(self.meter.display.make_way, self.code.shipped_classes),
            say=self.meter.say,
        )

    def _report(self, stage: Stage, executor: Executor) -> None:
        statuses = executor.statuses().values()
        rows = self._ledger.input_rows + sum(status.items_written for status in statuses)
        size = self._ledger.size + sum(status.bytes_written for status in statuses)
        doing = ""
        if isinstance(stage, RewriteStage):
            doing = f"widening types in shard {stage.scheduler.done_rows:,}/{len(stage.records):,}"
        self.meter.update(rows, size, executor.memory_bytes(), doing)

    def _keep_schema_visible(self, schema: pa.Schema) -> None:
        """A result with no rows still has one shard, from which other readers learn its schema."""
        ledger = self._ledger
        if any(record.segment.parts for record in ledger.records):
            return
        with self._destination.writer(0) as writer:
            writer.start_file(schema)
        if ledger.records:
            ledger.rewrite(ledger.records[0], written_by(writer))
        else:
            ledger.add(Span(0, 0), written_by(writer), ledger.facts, ())
        while ledger.committer.unreported:
            for outcome in ledger.committer.outcomes(1.0):
                if outcome.error is not None:
                    raise outcome.error

    def _publish(self, schema: pa.Schema) -> Manifest:
        ledger = self._ledger
        if absent := [
            name
            for name in self._rules.declared.names
            if ledger.facts.count and name not in ledger.facts.fields
        ]:
            warn(f"schema= names {absent}, which the function never returned: all null.")
        manifest = Manifest(
            id=uuid.uuid4().hex,
            job=self.job,
            arrow_schema=schema_to_bytes(schema),
            failures=tuple(ledger.failures),
            segments=tuple(record.segment for record in ledger.records),
        )
        self.folder.publish(manifest, finished_result(self.folder.layout))
        return manifest

    def _map_error(self, failures: list[Failure], has_too_many: bool) -> MapError:
        first, done = failures[0], self._ledger.input_rows
        is_whole_batch = self._spec.batched and self.execution.on_error != "skip"
        where = f"{'in the batch that starts ' if is_whole_batch else ''}at row {first.row}"
        lines = [f"{self.job.name} failed {where}: {printable(first.message)}"]
        if first.kind in ("crash", "timeout") and first.traceback:
            lines.append(first.traceback.rstrip())
        if len(failures) > 1:
            limit = f", more than max_errors={self.execution.max_errors}" if has_too_many else ""
            lines.append(
                f"In all there were {count_text(len(failures), 'failure')}{limit}: see error.failures."
            )
        if advice := _ADVICE.get(first.kind):
            lines.append(advice)
        again = "the same call" if self.execution.cache else "the call without cache=False"
        lines.append(
            f"{done:,} of {self.source.rows:,} rows are kept in {self._root}; {again} goes on from there."
        )
        if done:
            lines.append(
                "To keep them after fixing the function: "
                f"pool.{self._spec.kind}(fn, {'combine, ' * (self._spec.kind == 'reduce')}dataset, "
                f'output={str(self._root)!r}, if_changed="keep")'
            )
        return MapError("\n".join(lines), for_user(self._root), failures)


_ADVICE = {
    "memory": "Raise memory_limit, lower batch_size, or pass on_error='skip'.",
    "timeout": "Raise timeout, or pass on_error='skip'.",
    "crash": "It did so on three tries. Pass on_error='skip' to leave such rows out.",
}
