"""Convert a text file in two passes: the first finds the types, and the second applies them."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

import pyarrow as pa

from ...progress.displays import choose_display
from ...progress.meter import Meter
from ...store.converted import converted_path, make_once
from ...values.kinds import schema_to_bytes
from ..ipc import write_stream
from ..settings import LoadSettings
from ..stamps import Stamp
from .decoding import TextFile

READER_VERSION = 1
"""Raise this when a reader changes what it makes of a file, so that the cache is not used."""
QUIET_SECONDS = 0.5


class TextReader(Protocol):
    def drafts(self) -> Iterator[pa.RecordBatch]:
        """The rows, in whatever types lose nothing so far."""

    def schema(self) -> pa.Schema: ...

    def finish(self, draft: pa.RecordBatch, schema: pa.Schema) -> list[pa.RecordBatch]: ...


class StartOver(Exception):
    """The reader has learnt something that changes how it reads the file from the top."""


def convert(stamp: Stamp, text_format: str, declared: pa.Schema, settings: LoadSettings) -> Path:
    key = [READER_VERSION, vars(stamp), text_format, schema_to_bytes(declared).hex()]
    path = converted_path(settings.cache_dir, key)

    def write(output: BinaryIO) -> None:
        from .csv_reader import CsvReader
        from .json_reader import JsonReader

        file = TextFile(stamp.path)
        reader: TextReader = (CsvReader if text_format in ("csv", "tsv") else JsonReader)(
            file, text_format, declared
        )
        with (
            tempfile.TemporaryFile(dir=path.parent) as scratch,
            _Progress(file, stamp, settings.progress) as progress,
        ):
            try:
                sizes = _draft(reader, scratch, progress)
            except StartOver:
                sizes = _draft(reader, scratch, progress)
            schema = reader.schema()
            scratch.seek(0)
            drafts = (batch for size in sizes for batch in pa.ipc.open_stream(scratch.read(size)))
            write_stream(
                output, schema, (batch for draft in drafts for batch in reader.finish(draft, schema))
            )
            stamp.check()

    return make_once(path, write)


def _draft(reader: TextReader, scratch: BinaryIO, progress: _Progress) -> list[int]:
    """Each draft is a stream of its own, since their schemas differ. Returns their sizes."""
    scratch.seek(0)
    sizes, rows = [], 0
    for batch in reader.drafts():
        start = scratch.tell()
        write_stream(scratch, batch.schema, [batch])
        sizes.append(scratch.tell() - start)
        progress.update(rows := rows + batch.num_rows, scratch.tell())
    return sizes


class _Progress(contextlib.AbstractContextManager["_Progress"]):
    """Shown only once the conversion has proved slow. The total is a guess from the bytes read."""

    def __init__(self, file: TextFile, stamp: Stamp, is_wanted: bool) -> None:
        self._file, self._file_size = file, stamp.size
        self._meter = Meter(f"reading {Path(stamp.path).name}", choose_display(is_wanted))
        self._shows_at = time.monotonic() + QUIET_SECONDS
        self._last: tuple[int, int] | None = None

    def update(self, rows: int, size: int) -> None:
        total = rows * self._file_size // (self._file.bytes_read or self._file_size or 1)
        if self._last is not None and self._meter.is_due():
            self._meter.update(rows, size, 0, total=total)
        elif self._last is None and time.monotonic() >= self._shows_at:
            self._meter.start(rows, total, size)
        elif self._last is None:
            return
        self._last = rows, size

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._last is not None:
            self._meter.close(*self._last, is_whole=error_type is None)
