"""Convert a text file in two passes.

A reader's `drafts` are the rows in whatever types lose nothing so far. Then it knows the `schema`, and can
`finish` each draft.
"""

import contextlib
import json
import os
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from ..fs.interface import Stamp
from ..fs.marks import Likeness, Mark, likeness, mark_of
from ..fs.paths import fs_of
from ..progress.meter import Meter
from ..results.converted import NOTES_NAME, converted_path, make_once
from ..values.kinds import schema_to_bytes
from ..warning import warn
from .formats.arrow import write_stream
from .options import FileOptions, LoadSettings

READER_VERSION = 2
"""Raise this when a reader changes what it makes of a file, so that the cache is not used."""
QUIET_SECONDS = 0.5


def convert(stamp: Stamp, text_format: str, options: FileOptions, settings: LoadSettings) -> Path:
    """The file's rows in the cache. What was doubtful about them is said at every load, not only the first."""
    key = [vars(stamp), text_format, schema_to_bytes(options.declared).hex()]
    given = [options.encoding, options.delimiter, *options.json_paths]
    path = converted_path(settings.cache_dir, [READER_VERSION, *key, *given])
    first_path, notes_path = converted_path(settings.cache_dir, [1, *key]), path.with_name(NOTES_NAME)

    def write(output: BinaryIO) -> None:
        mark = mark_of(stamp.path, whole_bytes=stamp.size)
        warnings = _write_rows(output, stamp, text_format, options, settings.progress)
        output.flush()
        notes = {"warnings": warnings, "mark": mark, "is_as_first": _holds_same_rows(first_path, output)}
        with fs_of(path).replacing(notes_path, durable=True) as file:
            file.write(json.dumps(notes).encode())

    if path.exists() and not _is_current(notes_path):
        path.unlink(missing_ok=True)
    make_once(path, write)
    notes = json.loads(notes_path.read_bytes())
    for message in notes["warnings"]:
        warn(message)
    # The first reader's copy, where it is right: a function that captures the dataset is known by that file.
    return first_path if notes["is_as_first"] and first_path.exists() else path


def _is_current(notes_path: Path) -> bool:
    """False if the file has been replaced under its old stamp, or a clean-up was cut short."""
    try:
        mark = json.loads(notes_path.read_bytes()).get("mark")
    except FileNotFoundError:
        return False
    return bool(mark) and likeness(Mark(*mark), mark[0]) is Likeness.SAME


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
    reader = kind(file, text_format, options)
    meter = Meter(f"reading {Path(stamp.path).name}", shows_progress)
    shows_at, rows, size = time.monotonic() + QUIET_SECONDS, 0, 0

    def draft() -> list[int]:
        """Each draft is a stream of its own, since their schemas differ. Returns their sizes."""
        nonlocal rows, size
        sizes, rows, size = [], 0, scratch.seek(0)
        for batch in reader.drafts():
            write_stream(scratch, batch.schema, [batch])
            sizes.append(scratch.tell() - size)
            rows, size = rows + batch.num_rows, scratch.tell()
            total = rows * stamp.size // (file.bytes_read or stamp.size or 1)  # A guess.
            if meter.is_started and meter.is_due():
                meter.update(rows, size, 0, total=total)
            elif not meter.is_started and time.monotonic() >= shows_at:
                meter.start(rows, total, size)
        return sizes

    with (
        tempfile.TemporaryFile(dir=os.path.dirname(output.name)) as scratch,
        meter.closing(lambda: (rows, size)),
    ):
        sizes = None
        while sizes is None:
            with contextlib.suppress(StartOver):
                sizes = draft()
        schema = reader.schema()
        scratch.seek(0)
        drafts = (batch for size in sizes for batch in pa.ipc.open_stream(scratch.read(size)))
        write_stream(output, schema, (batch for one in drafts for batch in reader.finish(one, schema)))
        stamp.check()
    return list(dict.fromkeys(file.warnings))
