"""Take a job from the segments that it has to a published result. The caller holds its lock."""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Callable, Mapping

import pyarrow as pa

from mapper_workers.exceptions import summarise
from mapper_workers.inline import InlineExecutor
from mapper_workers.protocol import Executor
from mapper_workers.relay import Replayer
from mapper_workers.scratch import private_file

from ..compute.calling import Prepared, prepare
from ..compute.plan import Plan
from ..compute.tasks import Destination
from ..errors import Failure, MapError, OutputError, SchemaError, in_row_order
from ..fs.paths import for_user
from ..messages import count_text, printable
from ..plan.freshness import Freshness, variable_digest
from ..plan.function import Function
from ..plan.salvage import file_edges
from ..plan.takeover import finished_result
from ..progress.meter import Meter
from ..results import needs
from ..results.documents import Manifest, StopReport, StoredJob
from ..results.folder import Folder
from ..results.journal import Record
from ..results.segments import feed
from ..sources.source import Source
from ..values.kinds import schema_to_bytes
from ..warning import warn
from .backends import Assignment
from .committer import Committer
from .interrupts import StopRequest, deferring_ctrl_c
from .ledger import Ledger
from .loop import Coordinator, Stage
from .runtime import Runtime
from .scheduler import Policy, Span
from .stages import MapStage, RewriteStage

ASYNC_ROUNDS_A_SHARD = 4
MAX_PASSES = 3


@dataclasses.dataclass
class Work:
    source: Source
    stored: StoredJob
    plan: Plan
    folder: Folder
    runtime: Runtime
    meter: Meter
    stop: StopRequest
    function: Function | None = None
    """As the caller holds it. None for a resume."""
    shipped_classes: tuple[type, ...] = ()

    def __post_init__(self) -> None:
        self.job = self.stored.job
        uses_torch = any(name.partition(".")[0] == "torch" for name in self.stored.modules)
        self._freshness = Freshness(self.plan.dependencies, self.stored.working_folder)
        # Known only now: the grid of a job that goes on, and what its pickle imports.
        self.plan = dataclasses.replace(self.plan, grid=self.job.grid, uses_torch=uses_torch, depends_on=None)
        self._replayer = Replayer(self.meter.display.make_way, self.shipped_classes, warn)
        self._root = self.folder.layout.root
        self._rules = self.plan.rules(self.source.schema)
        durable = self.folder.durable
        self._destination = Destination(self._root, durable, syncs=durable and self.runtime.backend.is_remote)

    def finish(self, records: list[Record]) -> Manifest:
        needs.announce(self._root, self.job, self.runtime.config.cache_dir)
        committer = Committer(self.folder)
        ledger = self._ledger = Ledger(records, committer, self.job.identity, self.folder.durable)
        if ledger.input_rows:
            self.meter.say(f"going on from {ledger.input_rows:,} finished rows in {self._root}")
        self.meter.start(ledger.input_rows, self.source.rows, ledger.size)
        try:
            with self.meter.closing(lambda: (ledger.input_rows, ledger.size)):
                with contextlib.closing(committer):
                    schema = self._complete()
                self.source.check()
                manifest = self._publish(schema)
        except BaseException as error:
            failures = error.failures if isinstance(error, MapError) else ledger.failures
            with contextlib.suppress(OSError):
                self.folder.note_stop(StopReport(reason=summarise(error), failures=tuple(failures)))
            if isinstance(error, SchemaError):
                raise SchemaError(f"{error}\nFinished shards are kept in {self._root}.") from None
            raise
        needs.withdraw(self._root, self.job, self.runtime.config.cache_dir)
        if changes := self._freshness.of(self.folder.layout, self.job, manifest.segments).files:
            warn(
                f"while the job ran, {'; '.join(changes[:3])}. Its rows may come from two versions, and the next call "
                "will not take them as they are. If the job itself writes that file, pass version='1'."
            )
        return manifest

    def _note_variables(self, seen: Mapping[str, str | None]) -> tuple[tuple[str, str], ...]:
        if self.runtime.backend.is_remote:
            for name in (name for name, value in seen.items() if value != os.environ.get(name)):
                self._replayer.warn(
                    f"the function reads the variable {name}, which differs between a node and the caller. The "
                    "result is filed under the caller's value. Read it outside the function to use that one."
                )
            seen = {name: os.environ.get(name) for name in seen}
        return tuple((name, variable_digest(name, value)) for name, value in sorted(seen.items()))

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

    def _policy(self) -> Policy:
        plan, workers, shard_size = self.plan, self.runtime.backend.workers, self.runtime.config.shard_size
        min_rows = 1
        if plan.is_async:
            workers = min(workers, plan.concurrency)
            min_rows = plan.concurrency // workers * plan.grid * ASYNC_ROUNDS_A_SHARD
        return Policy(
            workers, plan, None if shard_size == "auto" else shard_size, min_rows, file_edges(self.job)
        )

    def _map(self) -> None:
        stage = MapStage(self.source, self._policy(), self._ledger, self._destination, self._note_variables)
        self._run(stage)
        if stage.scheduler.failures or stage.scheduler.has_too_many_errors:
            failures = in_row_order([*stage.scheduler.failures, *self._ledger.failures])
            is_first = stage.cause is not None and stage.cause[0] == failures[0].row
            cause = stage.cause[1].unpack(self.shipped_classes) if stage.cause and is_first else None
            raise self._map_error(failures, stage.scheduler.has_too_many_errors) from cause

    def _rewrite(self, records: list[Record], schema: pa.Schema) -> list[SchemaError]:
        stage = RewriteStage(records, schema, self.runtime.backend.workers, self._ledger, self._destination)
        self._run(stage)
        for failure in stage.scheduler.failures:
            raise OutputError(
                f"the shard at row {records[failure.row].segment.start} of {self._root} could not be rewritten "
                f"with the final types: {failure.message}. Run the same call again; finished shards are kept."
            )
        return stage.refusals

    def _run(self, stage: Stage) -> None:
        if stage.scheduler.is_over:
            return

        def tick() -> bool:
            if self.meter.is_due():
                self._report(stage, executor)
            return self.stop.reason is not None

        with contextlib.ExitStack() as stack:
            executor = stack.enter_context(contextlib.closing(self._executor(stage, stack, tick)))
            Coordinator(stage, executor, self._ledger, self._root, self.stop, self.shipped_classes).run(tick)

    def _executor(self, stage: Stage, stack: contextlib.ExitStack, tick: Callable[[], bool]) -> Executor:
        layout, calls_function = self.folder.layout, isinstance(stage, MapStage)
        # A stored function never runs inline: rebuilding it would overwrite the caller's own modules.
        if not self.runtime.config.workers and (function := self.function):

            def prepare_here() -> Prepared:
                prepared = prepare(lambda: function.payload, self.plan.is_watched, function.module_files)
                if prepared.watcher:
                    stack.callback(prepared.watcher.close)
                return prepared

            return InlineExecutor(prepare_here if calls_function else lambda: None, tick, self._replayer.warn)
        path = str(layout.function) if calls_function else None
        if path and not layout.fs.can_map:  # Fetched once, and not by every worker.
            path = stack.enter_context(private_file(lambda file: feed(file.write, layout.function)))
        stack.enter_context(deferring_ctrl_c(self.stop))
        spec = self.runtime.worker_spec(self.stored, path, self.plan, self.function)
        most_tasks, say = stage.scheduler.most_tasks, self.meter.say
        return self.runtime.backend.executor(
            Assignment(spec, self.stored, self.source, layout, most_tasks, self._replayer.hear, say)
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
            ledger.rewrite(ledger.records[0], writer.written)
        else:
            ledger.add(Span(0, 0), writer.written, ledger.facts)
        while ledger.committer.unreported:
            for _, error in ledger.committer.receipts(1.0):
                if error is not None:
                    raise error

    def _publish(self, schema: pa.Schema) -> Manifest:
        ledger = self._ledger
        absent = [name for name in self._rules.declared.names if name not in ledger.facts.fields]
        if absent and ledger.facts.count:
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
        is_whole_batch = self.plan.batched and self.plan.on_error != "skip"
        where = f"{'in the batch that starts ' if is_whole_batch else ''}at row {first.row}"
        lines = [f"{self.job.name} failed {where}: {printable(first.message)}"]
        if first.kind in ("crash", "timeout") and first.traceback:
            lines.append(first.traceback.rstrip())
        if len(failures) > 1:
            limit = f", more than max_errors={self.plan.max_errors}" if has_too_many else ""
            lines.append(
                f"In all there were {count_text(len(failures), 'failure')}{limit}: see error.failures."
            )
        if advice := _ADVICE.get(first.kind):
            lines.append(advice)
        elif self.runtime.config.workers:
            lines.append(
                "If a plain loop does not fail, it has state that a worker lacks, such as a plugin that the script "
                "registered. Make that state in a function, and pass it as setup=."
            )
        again = "the same call" if self.plan.cache else "the call without cache=False"
        lines.append(
            f"{done:,} of {self.source.rows:,} rows are kept in {self._root}; {again} goes on from there."
        )
        if done:
            lines.append(
                "To keep them after fixing the function: "
                f"pool.{self.plan.kind}(fn, {'combine, ' * (self.plan.kind == 'reduce')}dataset, "
                f'output={str(self._root)!r}, if_changed="keep")'
            )
        return MapError("\n".join(lines), for_user(self._root), failures)


_ADVICE = {
    "memory": "Raise memory_limit, lower batch_size, or pass on_error='skip'.",
    "timeout": "Raise timeout, or pass on_error='skip'.",
    "crash": "It did so on three tries. Pass on_error='skip' to leave such rows out.",
}
