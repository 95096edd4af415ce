"""The rows that an unfinished job has so far. Nothing is written in its folder, and its function is not loaded."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import pyarrow as pa

from ..compute.stored_rows import StoredLots, needs_input
from ..errors import Failure, MapperError, in_row_order
from ..fs.errors import writing_to
from ..fs.interface import AnyPath
from ..fs.paths import fs_of
from ..plan.options import plan_of
from ..results import journal
from ..results.converted import converted_path, make_once
from ..results.documents import StoredJob, read_document
from ..results.layout import Layout
from ..results.needs import note_use
from ..results.records import Record, clusters
from ..results.segments import digest_of
from ..sources.files import open_files
from ..sources.fragments import FragmentSource
from ..sources.options import FileOptions, LoadSettings
from ..sources.restore import restore
from ..sources.source import Source
from ..values.buffers import make_batch
from ..values.kinds import schema_from_bytes, schema_to_bytes

T = TypeVar("T")


class Unfinished:
    """As its journal was at one moment. The job may replace any of these files at any time after."""

    def __init__(
        self, layout: Layout, stored: StoredJob, records: list[Record], settings: LoadSettings
    ) -> None:
        self.job, self._layout, self._settings = stored.job, layout, settings
        self.failures: list[Failure] = in_row_order(one for record in records for one in record.failures)
        self.rows = sum(record.segment.rows for record in records)
        self.input_rows = sum(record.segment.input_rows for record in records)
        if stored.input_schema and not needs_input(records):
            source: Source = FragmentSource(schema_from_bytes(stored.input_schema), [], {})
        else:
            source = restore(stored.job.input.source, layout.inputs, settings)
        self._lots = clusters(record for record in records if record.segment.rows)
        self._stored = StoredLots(self._lots, layout, source, plan_of(stored.job).rules(source.schema))
        self.schema = self._stored.schema

    def _batches(self, lot: list[Record]) -> Iterator[pa.RecordBatch]:
        rows = self._stored.rows_of(lot)
        return (make_batch(self.schema, one.num_rows, one.columns) for one in rows.batches(0, rows.rows))

    def first_rows(self, count: int) -> pa.Table:
        batches: list[pa.RecordBatch] = []
        for batch in (batch for lot in self._lots for batch in self._batches(lot)):
            batches.append(batch)
            if sum(map(len, batches)) >= count:
                break
        return pa.Table.from_batches(batches, self.schema)[:count]

    def snapshot(self) -> Source:
        """In files of the cache's own. A later one of the same job adds only what is new."""
        key = ["partial", str(self._layout.root), self.job.basis.started_ns]
        folder = converted_path(self._settings.cache_dir, key).parent
        # The last are the likeliest to be replaced soon.
        paths = [path for lot in reversed(self._lots) for path in reversed(self._files(lot, folder))][::-1]
        note_use(str(folder))
        return open_files(list(map(str, paths or self._files([], folder))), FileOptions(), self._settings)

    def _files(self, lot: list[Record], folder: Path) -> list[Path]:
        schema = schema_to_bytes(self.schema)
        segments = [record.segment for record in lot]
        contents = [
            (one.start, one.stop, one.runs, [part.checksum for part in one.files]) for one in segments
        ]

        def path_for(number: int) -> Path:
            name = digest_of([contents, schema.hex(), number])
            return folder / f"{segments[0].start if segments else 0:020d}-{name}.arrow"

        def write(file: BinaryIO) -> None:
            with pa.ipc.new_stream(file, self.schema) as writer:
                for batch in self._batches(lot) if lot else ():
                    writer.write_batch(batch)

        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
        is_plain = len(lot) == 1 and not segments[0].is_layered and lot[0].schemas == (schema,)
        shards = [self._layout.locate(part.path) for part in segments[0].parts] if is_plain else []
        if not shards or not fs_of(folder).can_link(shards[0], folder):
            return [make_once(path_for(-1), write)]
        for number, shard in enumerate(shards):
            if not path_for(number).exists():
                fs_of(folder).copy(shard, path_for(number), durable=False)
        return list(map(path_for, range(len(shards))))


def read_unfinished(root: AnyPath, settings: LoadSettings, use: Callable[[Unfinished], T]) -> T | None:
    """None if no job is in progress there. `use` is called again if the job moves on under it."""
    layout, seen = Layout(root), None
    while layout.is_locked() and not layout.job.exists() and not layout.manifest.exists():
        time.sleep(0.05)  # It is about to begin.
    while stored := read_document(StoredJob, layout.job):
        records = journal.read(layout.journal)
        if read_document(StoredJob, layout.job) != stored:
            continue  # The journal may be another job's, or gone.
        state = stored, records, layout.publication.exists() and layout.is_locked()
        with contextlib.suppress(*(() if state == seen and not state[2] else (OSError, MapperError))):
            return use(Unfinished(layout, stored, records, settings))
        seen = state
    return None
