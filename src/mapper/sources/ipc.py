"""Arrow IPC files and streams, read in place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ..errors import InputError
from ..values.kinds import contains
from .fragment import InputFile, Reader, Stamp
from .mapping import map_file, release_pages

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
HEADERS_BETWEEN_RELEASES = 16
_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


class FileReader(Reader):
    def __init__(self, path: str, seek_rows: Sequence[int] | None = None) -> None:
        self._mapped = map_file(path)
        self._file = pa.ipc.open_file(self._mapped, options=_OPTIONS)
        self.schema = self._file.schema
        self.seek_rows = self._count_rows() if seek_rows is None else seek_rows

    def _count_rows(self) -> list[int]:
        """The first row of each batch, then the total."""
        # One column is enough to count by, and a compressed file then unpacks only that.
        first_column = pa.ipc.IpcReadOptions(
            use_threads=False, included_fields=[0] if len(self.schema) else None
        )
        file = pa.ipc.open_file(self._mapped, options=first_column)
        starts = [0]
        for index in range(file.num_record_batches):
            starts.append(starts[-1] + file.get_batch(index).num_rows)
            if index % HEADERS_BETWEEN_RELEASES == HEADERS_BETWEEN_RELEASES - 1:
                self.release_pages()
        self.release_pages()
        return starts

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        return map(self._file.get_batch, range(seek_index, self._file.num_record_batches))

    def release_pages(self) -> None:
        release_pages(self._mapped)


@dataclass(frozen=True)
class ArrowFile(InputFile):
    seek_rows: tuple[int, ...]

    def open(self) -> Reader:
        return FileReader(self.stamp.path, self.seek_rows)


def inspect_file(stamp: Stamp) -> tuple[pa.Schema, InputFile]:
    reader = FileReader(stamp.path)
    return reader.schema, ArrowFile(stamp, reader.seek_rows[-1], stamp.size, tuple(reader.seek_rows))


@dataclass(frozen=True)
class ArrowStream(InputFile):
    seek_rows: tuple[int, ...]
    seek_offsets: tuple[int, ...]

    def open(self) -> Reader:
        return _StreamReader(self)


class _StreamReader(Reader):
    def __init__(self, stream: ArrowStream) -> None:
        self._mapped = map_file(stream.stamp.path)
        self._offsets = stream.seek_offsets
        self.seek_rows = stream.seek_rows

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        cursor = pa.BufferReader(self._mapped)
        stream = pa.ipc.open_stream(cursor, options=_OPTIONS)
        # Arrow reads on from wherever the cursor stands, so the batches before need not be touched.
        cursor.seek(self._offsets[seek_index])
        yield from stream

    def release_pages(self) -> None:
        release_pages(self._mapped)


def inspect_stream(stamp: Stamp) -> tuple[pa.Schema, InputFile]:
    mapped = map_file(stamp.path)
    cursor = pa.BufferReader(mapped)
    stream = pa.ipc.open_stream(cursor, options=_OPTIONS)
    offsets, counts = [cursor.tell()], []
    for batch in stream:
        offsets.append(cursor.tell())
        counts.append(batch.num_rows)
        if len(counts) % HEADERS_BETWEEN_RELEASES == 0:
            release_pages(mapped)
    _check_ending(stamp.path, mapped, cursor.tell(), offsets[-1])
    starts = [0, *itertools.accumulate(counts)]
    # A batch needs the dictionaries sent before it, so such a stream reads only from its start.
    has_dictionaries = any(contains(field.type, pa.types.is_dictionary) for field in stream.schema)
    keep = slice(1 if has_dictionaries else None)
    return stream.schema, ArrowStream(
        stamp, starts[-1], stamp.size, tuple(starts[keep]), tuple(offsets[keep])
    )


def _check_ending(path: str, mapped: pa.Buffer, end: int, last_batch_end: int) -> None:
    """Arrow itself reads a stream that was cut between two batches as if it were whole."""
    if end == last_batch_end or mapped[end - 4 : end].to_pybytes() != bytes(4):
        raise InputError(
            f"the Arrow stream {path} has no end marker: it was cut short, or its writer was not closed. "
            "Copy or write it again."
        )
    if any(mapped[end : end + 64].to_pybytes()):
        raise InputError(
            f"{path} goes on after the end of its Arrow stream, as if files had been joined. "
            "Load the separate files instead."
        )
