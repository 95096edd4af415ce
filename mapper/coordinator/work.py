"""Take a job from the segments that it has to a published result. The caller holds its lock."""

import contextlib
import dataclasses
import functools
import os
import time
import uuid
from collections.abc import Mapping

import pyarrow as pa

from mapper_workers.exceptions import summarise

from ..compute.destination import Destination
from ..compute.plan import SAVE_VERSION, Plan
from ..compute.segment import Terms
from ..errors import MapError, OutputError, SchemaError, in_row_order
from ..plan.freshness import Freshness, variable_digest
from ..plan.function import Function
from ..plan.held import finished_result
from ..plan.kin import book_of
from ..plan.matches import Matches
from ..plan.matching import Matcher
from ..plan.salvage import file_edges
from ..progress.meter import Meter
from ..results import needs
from ..results.answers import remove_replaced
from ..results.copies import Shelf
from ..results.documents import LAYERS, Layers, Manifest, PastJob, StopReport, StoredJob
from ..results.folder import Folder
from ..results.journal import Record
from ..sources.history import steps_of
from ..sources.restore import results_in
from ..sources.source import Source
from ..values.kinds import schema_to_bytes
from ..warning import warn
from .committer import Committer
from .crew import Crew
from .interrupts import StopRequest
from .layering import Layering, are_sparse
from .ledger import Ledger
from .map_error import map_error
from .runtime import Runtime
from .scheduler import Policy, Span
from .stages import MapStage, RewriteStage

ASYNC_ROUNDS_A_SHARD = 4
MAX_PASSES = 3
MAX_REWRITES = 6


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
    reason: str = ""
    """What differs from the last job of this function."""

    def __post_init__(self) -> None:
        self.job = self.stored.job
        packages = {name.partition(".")[0] for name in self.stored.modules}
        self._freshness = Freshness(self.plan.dependencies, self.stored.working_folder)
        # Known only now: the grid of a job that goes on, what its pickle imports, and if it has left the cache.
        self.plan = dataclasses.replace(
            self.plan,
            grid=self.job.grid,
            uses_torch="torch" in packages,
            makes_ids=not packages.isdisjoint(("uuid", "secrets")),
            depends_on=None,
            is_layered=self.plan.is_layered and self.folder.layout.annex is not None,
        )
        self._root, self._cache_dir = self.folder.layout.root, self.runtime.config.cache_dir
        self._rules = self.plan.rules(self.source.schema)
        self._book = book_of(self.job, self._root, self._cache_dir)
        durable = self.folder.durable
        self._destination = Destination(self._root, durable, syncs=durable and self.runtime.backend.is_remote)

    def finish(self, records: list[Record], result_id: str | None = None) -> Manifest:
        """`result_id` is that of a result which is known to have these very rows."""
        needs.announce(self._root, self.job, self._cache_dir)
        if self.job.basis.is_afresh and self.job.basis.kin:
            self._book.begin(self._root, self.source.rows)
        committer = Committer(self.folder)
        ledger = self._ledger = Ledger(records, committer, self.job.identity, self.folder.durable)
        layout, function, classes = self.folder.layout, self.function, self.shipped_classes
        self._crew = Crew(
            self.source,
            self.stored,
            self.plan,
            layout,
            ledger,
            self.runtime,
            self.meter,
            self.stop,
            function,
            classes,
        )
        self._layering = Layering(
            self.folder,
            self._destination,
            Shelf(self._cache_dir),
            functools.partial(self._crew.do, "copying the input into the cache"),
        )
        if ledger.input_rows:
            self.meter.say(f"going on from {ledger.input_rows:,} finished rows in {self._root}")
        self.meter.start(ledger.input_rows, self.source.rows, ledger.written)
        reused = None if self.plan.version == SAVE_VERSION else lambda: ledger.reused
        try:
            with self.meter.closing(lambda: (ledger.input_rows, self._written), reused):
                with contextlib.closing(committer):
                    schema = self._complete()
                    self.source.check()
                    layers = self._layers(schema)
                manifest = self._publish(schema, layers, result_id)
        except BaseException as error:
            failures = error.failures if isinstance(error, MapError) else ledger.failures
            with contextlib.suppress(OSError):
                self.folder.note_stop(StopReport(reason=summarise(error), failures=tuple(failures)))
            if isinstance(error, SchemaError):
                raise SchemaError(f"{error}\nFinished shards are kept in {self._root}.") from None
            raise
        needs.withdraw(self._root, self.job, self._cache_dir)
        remove_replaced(self._book)
        self._freshness.forget()
        if changes := self._freshness.of(layout, self.job, manifest.computed).files:
            warn(
                f"while the job ran, {'; '.join(changes[:3])}. Its rows may come from two versions, and the next call "
                "will not take them as they are. If the job itself writes that file, pass version='1'."
            )
        return manifest

    @property
    def _written(self) -> int:
        return self._ledger.written + self._layering.written

    def _note_variables(self, seen: Mapping[str, str | None]) -> tuple[tuple[str, str], ...]:
        if self.runtime.backend.is_remote:
            for name in (name for name, value in seen.items() if value != os.environ.get(name)):
                self._crew.replayer.warn(
                    f"the function reads the variable {name}, which differs between a node and the caller. The "
                    "result is filed under the caller's value. Read it outside the function to use that one."
                )
            seen = {name: os.environ.get(name) for name in seen}
        return tuple((name, variable_digest(name, value)) for name, value in sorted(seen.items()))

    def _complete(self) -> pa.Schema:
        ledger, rules = self._ledger, self._rules
        # Shards from before `schema=` was given: those that do not convert exactly must run again.
        declared = rules.declared_fields.keys() - self._passed()
        self._rewrite(ledger.stored_unlike(rules.schema(ledger.facts), declared))
        for number in range(MAX_PASSES):  # A second pass only if a shard turns out to be damaged.
            self._map(None if number else self._matches())
            schema = self._conform()
            if not ledger.gaps(self.source.rows):
                self._keep_schema_visible(schema)
                return schema
        raise OutputError(f"shards in {self._root} are damaged as soon as they are written. Check the disk.")

    def _matches(self) -> Matches | None:
        ledger = self._ledger
        if not (self.plan.cache and self.plan.reuse and (gaps := ledger.gaps(self.source.rows))):
            return None
        run_tasks = functools.partial(self._crew.do, "looking for rows to reuse")
        return Matcher(
            self.source,
            self.job,
            self.plan,
            self._book,
            ledger.segments,
            gaps,
            self._cache_dir,
            self._freshness,
            run_tasks,
        ).matches()

    def _policy(self, matches: Matches | None) -> Policy:
        plan, workers, shard_size = self.plan, self.runtime.backend.workers, self.runtime.config.shard_size
        min_rows, edges = 1, list[int]()
        if plan.is_async:
            workers = min(workers, plan.concurrency)
            min_rows = plan.concurrency // workers * plan.grid * ASYNC_ROUNDS_A_SHARD
        if matches:
            copied = 0 if plan.is_layered else self.source.size / self.source.rows
            edges = sorted(matches.edges(plan.grid, copied))
        size = None if shard_size == "auto" else shard_size
        return Policy(workers, plan, size, min_rows, edges, file_edges(self.job))

    def _map(self, matches: Matches | None) -> None:
        ledger, has_kin = self._ledger, bool(self.job.basis.kin)
        terms = Terms(
            born_ns=time.time_ns() if has_kin else None,
            input_rows=self.source.rows,
            hashes_input=bool(results_in(self.job.input.source)),
        )
        stage = MapStage(
            self.source,
            self._policy(matches),
            ledger,
            self._destination,
            self._note_variables,
            terms,
            matches,
            self._book,
        )
        answered = sum(matches.rows_answered(*gap) for gap in ledger.gaps(self.source.rows)) if matches else 0
        if ledger.reused + answered:
            self.meter.expect_reuse(ledger.reused + answered)
        if self.reason and (kept := ledger.input_rows + answered) < self.source.rows:
            self.meter.say(f"{'not all' if kept else 'none'} of the stored rows can be used: {self.reason}")
        self.reason = ""
        self._crew.run(stage)
        if stage.scheduler.failures or stage.scheduler.has_too_many_errors:
            failures = in_row_order([*stage.scheduler.failures, *ledger.failures])
            is_first = stage.cause is not None and stage.cause[0] == failures[0].row
            cause = stage.cause[1].unpack(self.shipped_classes) if stage.cause and is_first else None
            raise map_error(
                failures,
                self.job,
                self.plan,
                self._root,
                ledger.input_rows,
                has_too_many=stage.scheduler.has_too_many_errors,
                has_workers=bool(self.runtime.config.workers),
            ) from cause

    def _is_layered(self, schema: pa.Schema) -> bool:
        return (
            self.plan.is_layered and len(schema) > 0 and any(one.is_layered for one in self._ledger.segments)
        )

    def _passed(self) -> frozenset[str]:
        """The input's columns that every row has as they were, and that the result need not write."""
        each = {one.passed for one in self._ledger.segments if one.rows} if self.plan.is_layered else set()
        passed = frozenset.intersection(*map(frozenset, each)) if each else frozenset()
        return passed - self._rules.converted

    def _conform(self) -> pa.Schema:
        """Rewrite the segments that are not as the result needs them. Their columns, once filled, may widen others."""
        ledger = self._ledger
        for _ in range(MAX_REWRITES):
            schema = self._rules.schema(ledger.facts)
            if not self._is_layered(schema):
                unlike, keeps_links = ledger.stored_unlike(schema), False
            else:
                unlike, keeps_links = (
                    ledger.layered_unlike(schema, self._passed()),
                    not are_sparse(ledger.segments),
                )
                unlike = unlike or [
                    one for one in ledger.records if one.segment.is_reordered and not keeps_links
                ]
            if not unlike:
                return schema
            for refusal in self._rewrite(unlike, keeps_links):
                raise refusal
        raise SchemaError(
            f"shards do not keep the types {schema} when written. Declare plainer ones with schema=."
        )

    def _rewrite(self, records: list[Record], keeps_links: bool = False) -> list[SchemaError]:
        if not records:
            return []
        workers, ledger = self.runtime.backend.workers, self._ledger
        stage = RewriteStage(
            records, self.source, self.plan, self._passed(), keeps_links, workers, ledger, self._destination
        )
        self._crew.run(stage)
        for failure in stage.scheduler.failures:
            raise OutputError(
                f"the shard at row {records[failure.row].segment.start} of {self._root} could not be rewritten "
                f"with the final types: {failure.message}. Run the same call again; finished shards are kept."
            )
        if any(record.segment.is_layered for record in records):
            ledger.gather_facts()
        return stage.refusals

    def _keep_schema_visible(self, schema: pa.Schema) -> None:
        """A result with no rows still has one shard, from which other readers learn its schema."""
        ledger = self._ledger
        if any(segment.parts or segment.rows for segment in ledger.segments):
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

    def _layers(self, schema: pa.Schema) -> Layers | None:
        if not self._is_layered(schema):
            return None
        passed = self._passed()
        names = [name for name in schema.names if name in passed]
        return self._layering.layers(self._ledger.segments, self.source, schema, names)

    def _history(self) -> tuple[PastJob, ...]:
        job, ledger = self.job, self._ledger
        step = PastJob(
            id=job.step_id,
            function=job.name,
            started_ns=job.basis.started_ns or time.time_ns(),
            seconds=ledger.seconds,
            rows_run=ledger.input_rows - ledger.reused,
            rows_reused=ledger.reused,
            bytes_written=self._written,
        )
        return (*steps_of(job.input.source), *[step] * (self.plan.version != SAVE_VERSION))

    def _publish(self, schema: pa.Schema, layers: Layers | None, result_id: str | None) -> Manifest:
        ledger = self._ledger
        absent = [name for name in self._rules.declared.names if name not in ledger.facts.fields]
        if absent and ledger.facts.count:
            warn(f"schema= names {absent}, which the function never returned: all null.")
        old, arrow_schema = finished_result(self.folder.layout), schema_to_bytes(schema)
        is_same = (
            result_id
            and old
            and not layers
            and (old.segments, old.arrow_schema) == (tuple(ledger.segments), arrow_schema)
        )
        manifest = Manifest(
            requires=(LAYERS,) if layers else (),
            id=result_id if result_id and is_same else uuid.uuid4().hex,
            job=self.job,
            arrow_schema=arrow_schema,
            failures=tuple(ledger.failures),
            segments=() if layers else tuple(ledger.segments),
            layers=layers,
            history=self._history(),
        )
        self.folder.publish(manifest, old)
        return manifest
