"""Convert a text file in two passes: the first finds the types, and the second applies them."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

import pyarrow as pa

from ..fs.paths import fs_of
from ..fs.stamps import Stamp
from ..progress.meter import Meter
from ..results.converted import NOTES_NAME, converted_path, make_once
from ..values.kinds import schema_to_bytes
from ..warning import warn
from .formats.arrow import write_stream
from .options import FileOptions, LoadSettings

READER_VERSION = 2
"""Raise this when a reader changes what it makes of a file, so that the cache is not used."""
QUIET_SECONDS = 0.5


class TextReader(Protocol):
    def drafts(self) -> Iterator[pa.RecordBatch]:
        """The rows, in whatever types lose nothing so far."""

    def schema(self) -> pa.Schema: ...

    def finish(self, draft: pa.RecordBatch, schema: pa.Schema) -> list[pa.RecordBatch]: ...


def convert(stamp: Stamp, text_format: str, options: FileOptions, settings: LoadSettings) -> Path:
    """The file's rows in the cache. What was doubtful about them is said at every load, not only the first."""
    key = [vars(stamp), text_format, schema_to_bytes(options.declared).hex()]
    path = converted_path(settings.cache_dir, [READER_VERSION, *key, options.encoding, options.delimiter])
    first_path, notes_path = converted_path(settings.cache_dir, [1, *key]), path.with_name(NOTES_NAME)

    def write(output: BinaryIO) -> None:
        warnings = _write_rows(output, stamp, text_format, options, settings.progress)
        output.flush()
        notes = {"warnings": warnings, "is_as_first": _holds_same_rows(first_path, output)}
        with fs_of(path).replacing(notes_path, durable=True) as file:
            file.write(json.dumps(notes).encode())

    if path.exists() and not notes_path.exists():  # A clean-up was cut short.
        path.unlink(missing_ok=True)
    make_once(path, write)
    notes = json.loads(notes_path.read_bytes())
    for message in notes["warnings"]:
        warn(message)
    # The first reader's copy, where it is right: a function that captures the dataset is known by that file.
    return first_path if notes["is_as_first"] and first_path.exists() else path


def _holds_same_rows(path: Path, written: BinaryIO) -> bool:
    if not path.exists():
        return False
    first, second = (pa.ipc.open_stream(pa.memory_map(one)).read_all() for one in (str(path), written.name))
    return bool(first.equals(second, check_metadata=True))


def _write_rows(
    output: BinaryIO, stamp: Stamp, text_format: str, options: FileOptions, shows_progress: bool
) -> list[str]:
    """Returns the warnings."""
    from .formats.csv import CsvReader  # These are slow to import, and many programs read no text.
    from .formats.json import JsonReader
    from .text.file import StartOver, TextFile

    file = TextFile(stamp.path, options.encoding)
    kind = CsvReader if text_format in ("csv", "tsv") else JsonReader
    reader: TextReader = kind(file, text_format, options.declared, options.delimiter)
    with (
        tempfile.TemporaryFile(dir=os.path.dirname(output.name)) as scratch,
        _Progress(stamp, lambda: file.bytes_read, shows_progress) as progress,
    ):
        try:
            sizes = _draft(reader, scratch, progress)
        except StartOver:
            sizes = _draft(reader, scratch, progress)
        schema = reader.schema()
        scratch.seek(0)
        drafts = (batch for size in sizes for batch in pa.ipc.open_stream(scratch.read(size)))
        write_stream(output, schema, (batch for draft in drafts for batch in reader.finish(draft, schema)))
        stamp.check()
    return file.warnings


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

    def __init__(self, stamp: Stamp, bytes_read: Callable[[], int], is_wanted: bool) -> None:
        self._bytes_read, self._file_size = bytes_read, stamp.size
        self._meter = Meter(f"reading {Path(stamp.path).name}", is_wanted)
        self._shows_at = time.monotonic() + QUIET_SECONDS
        self._last: tuple[int, int] | None = None

    def update(self, rows: int, size: int) -> None:
        total = rows * self._file_size // (self._bytes_read() or self._file_size or 1)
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
