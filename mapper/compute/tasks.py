"""The two tasks of a job: map a range of rows, and rewrite a segment under a wider schema."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mapper_workers.exceptions import PackedError
from mapper_workers.protocol import Context
from mapper_workers.shipping.secrecy import is_secret, may_be_secret

from ..errors import Failure, SchemaError
from ..fs.interface import AnyPath
from ..results import reads
from ..results.layout import Layout
from ..results.segments import Segment, damage_to
from ..results.writer import ShardWriter, Written
from ..sources.formats.arrow import FileReader
from ..sources.source import Source
from ..values.batches import conform_in_pieces
from ..values.facts import Facts
from ..values.kinds import schema_from_bytes
from ..values.tables import TableBuilder, UnstorableRow
from .by_batch import BatchRunner
from .by_row import RowRunner
from .by_row_kinds import FilterRunner, FlatMapRunner
from .plan import Plan
from .relevance import describes_the_run
from .segment import NotTheRowsFault, OpenSegment, RowFailed, Terms
from .watcher import Watcher

_ROW_RUNNERS: dict[str, type[RowRunner]] = {
    "map": RowRunner,
    "filter": FilterRunner,
    "flat_map": FlatMapRunner,
}


class Destination(NamedTuple):
    root: AnyPath
    durable: bool
    syncs: bool = False
    """For a worker on another machine, whose unwritten pages the coordinator's sync would not reach."""

    @contextlib.contextmanager
    def writer(self, start_row: int) -> Iterator[ShardWriter]:
        writer = ShardWriter(layout := Layout(self.root), start_row, self.durable)
        try:
            yield writer
            writer.close()
            for part in writer.parts if self.syncs else ():
                layout.fs.sync(layout.uncommitted(part.path))
        except BaseException:
            writer.discard()
            raise


class TaskResult(NamedTuple):
    """Rows from the task's start up to `reached` are in `written`, whatever stopped it there."""

    reached: int
    written: Written
    facts: Facts
    seconds: float
    skipped: tuple[Failure, ...]
    failure: Failure | None
    cause: PackedError | None
    schema_error: SchemaError | None
    reads: tuple[str, ...] = ()
    variables: Mapping[str, str | None] = {}


class MapTask(NamedTuple):
    start: int
    source: Source
    """The rows from `start` to the end of the range."""
    plan: Plan
    terms: Terms
    destination: Destination

    def _call_function(self, segment: OpenSegment) -> None:
        runner = BatchRunner if self.plan.batched else _ROW_RUNNERS[self.plan.kind]
        try:
            runner(segment).run(self.source)
        except NotTheRowsFault as carrier:
            raise carrier.error from None

    def run(self, context: Context) -> TaskResult:
        builder = TableBuilder(self.plan.rules(self.source.schema))
        failure = schema_error = None
        if watcher := context.payload.watcher:
            watcher.begin_task(context.cell)
        with self.destination.writer(self.start) as writer:
            segment = OpenSegment(self.start, self.plan, self.terms, builder, writer, context)
            # Reaching a row deep in a Parquet row group is set-up too: a worker that stays need not repeat it.
            self.source.locate(0)
            context.warmup_seconds = segment.seconds
            try:
                self._call_function(segment)
            except RowFailed as failed:
                failure = failed.failure
                if isinstance(failed.cause, UnstorableRow):
                    schema_error = failed.cause.for_user(failure.row)
            except SchemaError as error:
                schema_error = SchemaError(str(error))
            writer.flush()
            # Rows read from a file that changed meanwhile may be a mixture of old and new.
            self.source.check()
            depends_on = self._dependencies(watcher, segment.reached, context) if watcher else ()
        seconds = segment.seconds - context.warmup_seconds
        cause = None if segment.first_cause is None else context.pack_error(segment.first_cause)
        skipped = tuple(segment.skipped)
        return TaskResult(
            segment.reached,
            writer.written,
            builder.facts,
            seconds,
            skipped,
            failure,
            cause,
            schema_error,
            *depends_on,
        )

    def _dependencies(
        self, watcher: Watcher, reached: int, context: Context
    ) -> tuple[tuple[str, ...], dict[str, str | None]]:
        layout, durable = Layout(self.destination.root), self.destination.durable
        records = watcher.end_task(reached, calls=math.ceil((reached - self.start) / self.plan.grid))
        variables = {
            name: value for name, value in list(watcher.variables.items()) if not describes_the_run(name)
        }
        for name in list(filter(may_be_secret, variables)):
            del variables[name]
            if not is_secret(name) and not name.upper().endswith("KEY"):
                context.warn(
                    f"the function reads the variable {name}, which is taken for a secret by its name, so a change "
                    "to it would not be noticed. If it decides the values, read it outside the function."
                )
        return tuple(name for record in records for name in reads.store(record, layout, durable)), variables


class RewriteTask(NamedTuple):
    segment: Segment
    schema: bytes
    destination: Destination

    def run(self, context: Context) -> Written | SchemaError | None:
        """Returns the error if a value does not convert exactly, and None if the segment is damaged."""
        schema = schema_from_bytes(self.schema)
        layout = Layout(self.destination.root)
        paths = {part: layout.locate(part.path) for part in self.segment.parts}
        # Or else the damage would get a new, valid checksum.
        if any(damage_to(part, path, thorough=True) for part, path in paths.items()):
            return None
        try:
            with self.destination.writer(self.segment.start) as writer:
                for path in paths.values():
                    for batch in FileReader(str(path)).all_batches():
                        for piece in conform_in_pieces(batch, schema):
                            writer.add(piece)
        except SchemaError as error:
            return SchemaError(f"rows {self.segment.start} to {self.segment.stop - 1}: {error}")
        return writer.written
