"""Convert a text file, or index a tar, into the cache."""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from ..fs.interface import Stamp
from ..fs.marks import Likeness, Mark, likeness, mark_of, pinned_mark_of
from ..fs.paths import fs_of
from ..progress.meter import Meter
from ..results.converted import NOTES_NAME, converted_path, make_once
from ..values.kinds import schema_to_bytes
from ..warning import warn
from .drafts import finished
from .names import TAR, TXT
from .options import FileOptions, LoadSettings
from .streams import write_stream

READER_VERSION = 2
"""Raise this when a reader changes what it makes of a file, so that the cache is not used."""


def convert(stamp: Stamp, text_format: str, options: FileOptions, settings: LoadSettings) -> Path:
    """The file's rows in the cache. What was doubtful about them is said at every load, not only the first."""
    key = [vars(stamp), text_format, schema_to_bytes(options.declared).hex()]
    given = [options.encoding, options.delimiter, *options.json_paths]
    path = converted_path(settings.cache_dir, [READER_VERSION, *key, *given])
    first_path, notes_path = converted_path(settings.cache_dir, [1, *key]), path.with_name(NOTES_NAME)

    def write(output: BinaryIO) -> None:
        mark = (
            pinned_mark_of(stamp.path) if text_format == TAR else mark_of(stamp.path, whole_bytes=stamp.size)
        )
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
    folder, meter = os.path.dirname(output.name), Meter(f"reading {Path(stamp.path).name}", shows_progress)
    reader, file = _reader_for(stamp, text_format, options, folder)
    with finished(reader, folder, meter, lambda: file.bytes_read / (stamp.size or 1)) as (schema, batches):
        write_stream(output, schema, batches)
        stamp.check()
    return list(dict.fromkeys(file.warnings))


def _reader_for(stamp: Stamp, text_format: str, options: FileOptions, scratch_folder: str) -> tuple[Any, Any]:
    """A `Drafter`, and what holds its `bytes_read` and its `warnings`."""
    # The readers are slow to import, and many programs read no text.
    if text_format == TAR:
        from .formats.tar import TarReader

        return (tar := TarReader(stamp, options, scratch_folder)), tar
    from .formats.csv import CsvReader
    from .formats.json import JsonReader
    from .formats.txt import LineReader
    from .text.file import TextFile

    kind = CsvReader if text_format in ("csv", "tsv") else LineReader if text_format == TXT else JsonReader
    return kind(file := TextFile(stamp.path, options.encoding), text_format, options), file
