"""Arrow IPC files and streams, read in place."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ...errors import InputError
from ...fs.interface import Stamp
from ...fs.paths import fs_of
from ...stored import stored
from ...values.batches import size_of
from ...values.kinds import contains
from ..fragment import InputFile, Reader
from ..headers import Header, file_headers, stream_headers

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


def _starts(headers: list[Header]) -> tuple[int, ...]:
    """The first row of each batch, then the total."""
    return (0, *itertools.accumulate(header.rows or 0 for header in headers))


def _with_unpacked_size(file: ArrowFile | ArrowStream) -> InputFile:
    """An estimate, from the first batch."""
    first = (
        next((batch for batch in file.open().batches(0) if batch.num_rows), None)
        if file.is_compressed
        else None
    )
    return file if first is None else dataclasses.replace(file, size=size_of(first) * file.rows // len(first))


class FileReader(Reader):
    def __init__(
        self, path: str, seek_rows: Sequence[int] | None = None, check: Callable[[], None] | None = None
    ) -> None:
        super().__init__(path, check)
        self._file = pa.ipc.open_file(self._new_file(), options=_OPTIONS)
        self.schema = self._file.schema
        self.seek_rows = _starts(file_headers(path)) if seek_rows is None else seek_rows

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        return map(self._file.get_batch, range(seek_index, self._file.num_record_batches))


@stored
@dataclass(frozen=True)
class ArrowFile(InputFile):
    seek_rows: tuple[int, ...]
    is_compressed: bool

    def open(self) -> Reader:
        reader = FileReader(self.stamp.path, self.seek_rows, self.stamp.check)
        reader.decodes |= self.is_compressed
        return reader


def inspect_file(stamp: Stamp) -> tuple[pa.Schema, InputFile]:
    schema, headers = FileReader(stamp.path, seek_rows=()).schema, file_headers(stamp.path)
    starts, is_compressed = _starts(headers), any(header.is_compressed for header in headers)
    return schema, _with_unpacked_size(ArrowFile(stamp, starts[-1], stamp.size, starts, is_compressed))


@stored
@dataclass(frozen=True)
class ArrowStream(InputFile):
    seek_rows: tuple[int, ...]
    seek_offsets: tuple[int, ...]
    is_compressed: bool

    def open(self) -> Reader:
        return _StreamReader(self)


class _StreamReader(Reader):
    def __init__(self, stream: ArrowStream) -> None:
        super().__init__(stream.stamp.path, stream.stamp.check)
        self._offsets = stream.seek_offsets
        self.seek_rows = stream.seek_rows
        self.decodes |= stream.is_compressed

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        cursor = self._new_file()
        stream = pa.ipc.open_stream(cursor, options=_OPTIONS)
        # Arrow reads on from wherever the cursor stands, so the batches before need not be touched.
        cursor.seek(self._offsets[seek_index])
        yield from stream


def inspect_stream(stamp: Stamp) -> tuple[pa.Schema, InputFile]:
    with fs_of(stamp.path).open(stamp.path) as file:
        schema = pa.ipc.open_stream(file, options=_OPTIONS).schema
    messages = stream_headers(stamp.path)
    _check_ending(stamp.path, messages[-1].end)
    headers = [header for header in messages if header.rows is not None]
    starts, offsets = _starts(headers), (*(header.offset for header in headers), messages[-1].end)
    rows, is_compressed = starts[-1], any(header.is_compressed for header in headers)
    if any(contains(field.type, pa.types.is_dictionary) for field in schema):
        # A batch needs the dictionaries sent before it, so such a stream reads only from its start.
        starts, offsets = (0,), (messages[0].end,)
    return schema, _with_unpacked_size(ArrowStream(stamp, rows, stamp.size, starts, offsets, is_compressed))


def _check_ending(path: str, last_message_end: int) -> None:
    """Arrow itself reads a stream that was cut between two batches as if it were whole."""
    with fs_of(path).by_offset(path) as (read, _):
        ending = read(64, last_message_end).removeprefix(STREAM_MAGIC)
    if not ending:
        raise InputError(
            f"the Arrow stream {path} has no end marker: it was cut short, or its writer was not closed. "
            "Copy or write it again."
        )
    if any(ending):
        raise InputError(
            f"{path} goes on after the end of its Arrow stream, as if files had been joined. "
            "Load the separate files instead."
        )
