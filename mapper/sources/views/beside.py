"""Sources of one length, with their columns side by side."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from ...errors import OptionError, SchemaError
from ...fs.interface import AnyPath
from ...stored import stored
from ...values.batches import SMALL_BATCH_BYTES, join_batches, size_of
from ...values.buffers import make_batch
from ...values.metadata import features_of, with_features
from ..scattered.routes import Route, renamed
from ..source import Indices, Source
from .view import Compound


def set_beside(sources: Sequence[Source]) -> Source:
    if len(lengths := {source.rows for source in sources}) > 1:
        raise OptionError(
            f"datasets side by side need the same number of rows, and these have from {min(lengths):,} to "
            f"{max(lengths):,}. Select the same rows of each first."
        )
    names = Counter(name for source in sources for name in source.schema.names)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise SchemaError(f"more than one dataset has the column {repeated[0]!r}. Rename or remove it first.")
    if len(sources) == 1:
        return sources[0]
    features = {
        name: feature
        for source in sources
        for name, feature in features_of(source.schema).items()
        if source.schema.get_all_field_indices(name)
    }
    schema = pa.schema([field for source in sources for field in source.schema])
    return Beside(with_features(schema, features), sources)


@stored
class Beside(Compound):
    """The schema names the parts' columns, in any order."""

    def __init__(self, schema: pa.Schema, parts: Sequence[Source]) -> None:
        self.schema = schema
        self.parts = list(parts)
        wanted = set(schema.names)
        self._read = [part for part in parts if not wanted.isdisjoint(part.schema.names)] or self.parts[:1]
        homes = {
            name: (number, index)
            for number, part in enumerate(self._read)
            for index, name in enumerate(part.schema.names)
        }
        self._homes = {name: homes[name] for name in schema.names}
        self.rows = parts[0].rows
        self.size = sum(part.size for part in self._read)

    def _batch(self, pieces: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        columns = [pieces[number].column(name) for name, (number, _) in self._homes.items()]
        return make_batch(self.schema, pieces[0].num_rows, columns)

    def _aligned(self, batches: Iterable[Iterable[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
        """The largest part sets the pace, so that only small pieces are ever copied."""
        feeds = list(map(_Feed, batches))
        leader = feeds[max(range(len(feeds)), key=lambda number: self._read[number].size)]
        while count := leader.ready(1):
            for feed in feeds:
                count = min(count, feed.ready(count))
            yield self._batch([feed.take(count) for feed in feeds])

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        return self._aligned(part.batches(start, stop) for part in self._read)

    def table(self, start: int, stop: int) -> pa.Table:
        """Each column keeps its own chunks, so that none is cut or copied to suit another."""
        if not self._homes:
            return super().table(start, stop)
        tables = [part.table(start, stop) for part in self._read]
        columns = [tables[number].column(name) for name, (number, _) in self._homes.items()]
        return pa.Table.from_arrays(columns, schema=self.schema)

    def take_sorted(self, indices: Indices) -> Iterator[pa.RecordBatch]:
        return self._aligned(part.take_sorted(indices) for part in self._read)

    def routes(self) -> list[Route]:
        if not all(own := [part.routes() for part in self._read]):
            return []
        return renamed([route for routes in own for route in routes], {name: name for name in self._homes})

    def locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        found = (part.locate(row) for part in self._read)
        return self._batch([batch.slice(offset, 1) for batch, offset in found]), 0

    def peek(self, row: int) -> list[Any] | None:
        values = []
        for part in self._read:
            if (own := part.peek(row)) is None:
                return None
            values.append(own)
        return [values[number][index] for number, index in self._homes.values()]

    def window(self, start: int, stop: int) -> Source:
        return Beside(self.schema, [part.window(start, stop) for part in self._read])

    def on_disk(self, folder: AnyPath) -> Source:
        return Beside(self.schema, [part.on_disk(folder) for part in self.parts])

    def pruned(self, names: Sequence[str]) -> Source:
        """It keeps the parts that it no longer reads, by which it is still known."""
        wanted = set(names)
        own = ([name for name in part.schema.names if name in wanted] for part in self.parts)
        parts = [part.pruned(kept) if kept else part for part, kept in zip(self.parts, own, strict=True)]
        return Beside(pa.schema([field for field in self.schema if field.name in wanted]), parts)

    def narrowed(self, names: Sequence[str]) -> Source:
        parts = [
            part.narrowed([name for name in part.schema.names if name in self._homes]) for part in self._read
        ]
        return Beside(self.schema, parts)

    def describe(self) -> dict[str, Any]:
        return {"kind": "beside", "of": [part.describe() for part in self.parts]}

    def _all_parts(self) -> list[Source]:
        return self.parts


class _Feed:
    """Batches, to be taken in pieces of other lengths."""

    def __init__(self, batches: Iterable[pa.RecordBatch]) -> None:
        self._batches = iter(batches)
        self._held: list[pa.RecordBatch] = []

    def ready(self, wanted: int) -> int:
        """How many rows one piece can have. It joins small batches to come nearer to `wanted`."""
        held = self._held
        if not held:
            if (first := next(self._batches, None)) is None:
                return 0
            held.append(first)
        run, rest = held[:1], held[1:]
        rows = run[0].num_rows
        size = size_of(run[0]) if rows < wanted else 0
        while rows < wanted and size < SMALL_BATCH_BYTES:
            batch = rest.pop(0) if rest else next(self._batches)
            run.append(piece := batch.slice(0, wanted - rows))
            rest[:0] = [batch.slice(len(piece))] * (len(piece) < len(batch))
            rows, size = rows + len(piece), size + size_of(piece)
        self._held = join_batches(run) + rest
        return int(self._held[0].num_rows)

    def take(self, count: int) -> pa.RecordBatch:
        first = self._held[0]
        self._held[:1] = [first.slice(count)] * (count < first.num_rows)
        return first.slice(0, count)
