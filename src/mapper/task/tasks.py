"""The two tasks of a job: map a range of rows, and rewrite a segment under a wider schema."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import SchemaError
from ..sources.ipc import FileReader
from ..sources.source import Source
from ..storage.paths import AnyPath
from ..store.files import sync
from ..store.layout import Layout
from ..store.segments import Segment, damage_to
from ..store.writer import ShardWriter
from ..values.batches import conform_in_pieces
from ..values.kinds import schema_from_bytes
from ..values.tables import TableBuilder, UnstorableRow
from ..workers.protocol import Context
from .by_batch import BatchRunner
from .by_row import RowRunner
from .by_row_kinds import FilterRunner, FlatMapRunner
from .shard import NotTheRowsFault, RowFailed, Shard, ShardLimits
from .spec import AsyncPolicy, CallSpec, ErrorPolicy, TaskResult, Written

_ROW_RUNNERS: dict[str, type[RowRunner]] = {
    "map": RowRunner,
    "filter": FilterRunner,
    "flat_map": FlatMapRunner,
}


@dataclass(frozen=True)
class Destination:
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
                sync(Path(str(layout.uncommitted(part.path))))
        except BaseException:
            writer.discard()
            raise


def written_by(writer: ShardWriter) -> Written:
    return Written(tuple(writer.parts), tuple(writer.schemas))


@dataclass(frozen=True)
class MapTask:
    start: int
    source: Source
    """The rows from `start` to the end of the range."""
    spec: CallSpec
    policy: ErrorPolicy
    limits: ShardLimits
    destination: Destination
    async_policy: AsyncPolicy | None

    def _call_function(self, shard: Shard) -> None:
        runner = BatchRunner if self.spec.batched else _ROW_RUNNERS[self.spec.kind]
        try:
            runner(self.spec, shard).run(self.source, self.async_policy)
        except NotTheRowsFault as carrier:
            raise carrier.error from None

    def run(self, context: Context) -> TaskResult:
        builder = TableBuilder(self.spec.rules(self.source.schema))
        failure = schema_error = None
        with self.destination.writer(self.start) as writer:
            shard = Shard(self.start, builder, writer, self.policy, self.limits, context)
            # Reaching a row deep in a Parquet row group is set-up too: a worker that stays need not repeat it.
            self.source.locate(0)
            context.warmup_seconds = shard.seconds
            try:
                self._call_function(shard)
            except RowFailed as failed:
                failure = failed.failure
                if isinstance(failed.cause, UnstorableRow):
                    schema_error = failed.cause.for_user(failure.row)
            except SchemaError as error:
                schema_error = SchemaError(str(error))
            writer.flush()
            # Rows read from a file that changed meanwhile may be a mixture of old and new.
            self.source.check()
        seconds = shard.seconds - context.warmup_seconds
        cause = None if shard.first_cause is None else context.pack_error(shard.first_cause)
        skipped = tuple(shard.skipped)
        return TaskResult(
            shard.reached, written_by(writer), builder.facts, seconds, skipped, failure, cause, schema_error
        )


@dataclass(frozen=True)
class RewriteTask:
    segment: Segment
    schema: bytes
    destination: Destination

    def run(self, context: Context) -> Written | SchemaError | None:
        """Returns the error if a value does not convert exactly, and None if the segment is damaged."""
        schema = schema_from_bytes(self.schema)
        paths = {part: Layout(self.destination.root).locate(part.path) for part in self.segment.parts}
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
        return written_by(writer)
