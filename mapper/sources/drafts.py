"""Rows whose types are known only at their end are written in two passes."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from ..progress.meter import Meter
from ..values.batches import conform_in_pieces
from ..values.columns import columns_of
from ..values.copies import snapshot
from ..values.tables import Rows, SchemaRules, TableBuilder, UnstorableRow
from .source import PIECE_BYTES
from .streams import write_stream

QUIET_SECONDS = 0.5
DRAFT_ROWS = 4096


class StartOver(Exception):
    """A reader has learnt something that changes how it reads its input from the top."""


class Drafter(Protocol):
    def drafts(self) -> Iterator[pa.RecordBatch]:
        """The rows in whatever types lose nothing so far."""

    def schema(self) -> pa.Schema:
        """Once all the drafts are made."""

    def finish(self, draft: pa.RecordBatch, schema: pa.Schema) -> list[pa.RecordBatch]: ...


@contextlib.contextmanager
def finished(
    reader: Drafter, scratch_folder: str | Path, meter: Meter, share_read: Callable[[], float]
) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    shows_at, rows, size = time.monotonic() + QUIET_SECONDS, 0, 0

    def draft() -> list[int]:
        """Each draft is a stream of its own, since their schemas differ. Returns their sizes."""
        nonlocal rows, size
        sizes, rows, size = [], 0, scratch.seek(0)
        for batch in reader.drafts():
            write_stream(scratch, batch.schema, [batch])
            sizes.append(scratch.tell() - size)
            rows, size = rows + batch.num_rows, scratch.tell()
            total = int(rows / (share_read() or 1))  # A guess.
            if meter.is_started and meter.is_due():
                meter.update(rows, size, 0, total=total)
            elif not meter.is_started and time.monotonic() >= shows_at:
                meter.start(rows, total, size)
        return sizes

    with tempfile.TemporaryFile(dir=scratch_folder) as scratch, meter.closing(lambda: (rows, size)):
        sizes = None
        while sizes is None:
            with contextlib.suppress(StartOver):
                sizes = draft()
        schema = reader.schema()
        scratch.seek(0)
        drafts = (batch for size in sizes for batch in pa.ipc.open_stream(scratch.read(size)))
        yield schema, (batch for one in drafts for batch in reader.finish(one, schema))


class RowDrafter:
    """Of Python's values, which convert by the same rules as a function's results."""

    def __init__(self, rows: Callable[[], Iterable[Mapping[str, Any]]], declared: pa.Schema) -> None:
        self._rows, self.declared = rows, declared

    def drafts(self) -> Iterator[pa.RecordBatch]:
        self._builder = TableBuilder(SchemaRules(declared=self.declared))
        held: list[Any] = []
        size = 0
        for row in self._rows():
            held.append(row)
            size += snapshot(held, -1)  # Its maker may fill the same buffer again.
            if size >= PIECE_BYTES or len(held) >= DRAFT_ROWS:
                yield from self._converted(held)
                held, size = [], 0
        yield from self._converted(held) if held else ()

    def _converted(self, rows: list[Any]) -> list[pa.RecordBatch]:
        columns, first_rows = columns_of(rows)
        try:
            return self._builder.add(Rows(columns, len(rows), self._builder.facts.count.__add__, first_rows))
        except UnstorableRow as error:
            raise error.for_user() from None

    def schema(self) -> pa.Schema:
        """Without declared columns that no row has: other files may, and if none does that is an error."""
        facts = self._builder.facts
        whole = self._builder.rules.schema(facts)
        return pa.schema(
            [one for one in whole if one.name in facts.fields or not facts.count], whole.metadata
        )

    def finish(self, draft: pa.RecordBatch, schema: pa.Schema) -> list[pa.RecordBatch]:
        return conform_in_pieces(draft, schema)
