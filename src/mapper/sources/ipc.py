"""Arrow IPC files and streams, read in place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..errors import InputError
from ..values.batches import compact, cut, size_of
from ..values.kinds import contains
from .fragment import InputFile, Reader, Stamp
from .mapping import map_file, release_pages
from .source import PIECE_BYTES

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
HEADERS_BETWEEN_RELEASES = 16
_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


def write_stream(sink: Any, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """In pieces small enough to be read one at a time."""
    with pa.ipc.new_stream(pa.PythonFile(sink, "w"), schema) as writer:
        for batch in batches:
            for piece in cut(batch, batch.num_rows, PIECE_BYTES):
                writer.write_batch(compact(piece))


def _is_unpacked_copy(batch: pa.RecordBatch, mapped: pa.Buffer) -> bool:
    """Whether reading made a copy, as it does of a compressed file."""
    buffers = (one for column in batch.columns for one in column.buffers() if one is not None and one.size)
    return any(not 0 <= one.address - mapped.address < mapped.size for one in buffers)


class FileReader(Reader):
    def __init__(self, path: str, seek_rows: Sequence[int] | None = None, decodes: bool = False) -> None:
        super().__init__(path)
        self._file = pa.ipc.open_file(self._mapped, options=_OPTIONS)
        self.schema = self._file.schema
        self.decodes = decodes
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

    def unpacked_size(self) -> int | None:
        """An estimate from the first batch, or None if the file is not compressed."""
        first = next((batch for batch in self.batches(0) if batch.num_rows), None)
        is_compressed = first is not None and _is_unpacked_copy(first, self._mapped)
        return size_of(first) * self.seek_rows[-1] // len(first) if first and is_compressed else None


@dataclass(frozen=True)
class ArrowFile(InputFile):
    seek_rows: tuple[int, ...]
    is_compressed: bool

    def open(self) -> Reader:
        return FileReader(self.stamp.path, self.seek_rows, self.is_compressed)


def inspect_file(stamp: Stamp) -> tuple[pa.Schema, InputFile]:
    reader = FileReader(stamp.path)
    size, starts = reader.unpacked_size(), tuple(reader.seek_rows)
    return reader.schema, ArrowFile(stamp, starts[-1], size or stamp.size, starts, size is not None)


@dataclass(frozen=True)
class ArrowStream(InputFile):
    seek_rows: tuple[int, ...]
    seek_offsets: tuple[int, ...]
    is_compressed: bool

    def open(self) -> Reader:
        return _StreamReader(self)


class _StreamReader(Reader):
    def __init__(self, stream: ArrowStream) -> None:
        super().__init__(stream.stamp.path)
        self._offsets = stream.seek_offsets
        self.seek_rows = stream.seek_rows
        self.decodes = stream.is_compressed

    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        cursor = pa.BufferReader(self._mapped)
        stream = pa.ipc.open_stream(cursor, options=_OPTIONS)
        # Arrow reads on from wherever the cursor stands, so the batches before need not be touched.
        cursor.seek(self._offsets[seek_index])
        yield from stream


def inspect_stream(stamp: Stamp) -> tuple[pa.Schema, InputFile]:
    mapped = map_file(stamp.path)
    cursor = pa.BufferReader(mapped)
    stream = pa.ipc.open_stream(cursor, options=_OPTIONS)
    offsets, starts, unpacked_size = [cursor.tell()], [0], 0
    for batch in stream:
        if unpacked_size or (not starts[-1] and batch.num_rows and _is_unpacked_copy(batch, mapped)):
            unpacked_size += size_of(batch)
        offsets.append(cursor.tell())
        starts.append(starts[-1] + batch.num_rows)
        if len(starts) % HEADERS_BETWEEN_RELEASES == 0:
            release_pages(mapped)
    _check_ending(stamp.path, mapped, cursor.tell(), offsets[-1])
    # A batch needs the dictionaries sent before it, so such a stream reads only from its start.
    has_dictionaries = any(contains(field.type, pa.types.is_dictionary) for field in stream.schema)
    keep = slice(1 if has_dictionaries else None)
    size, seek_points = unpacked_size or stamp.size, (tuple(starts[keep]), tuple(offsets[keep]))
    return stream.schema, ArrowStream(
        stamp, starts[-1], size, *seek_points, is_compressed=bool(unpacked_size)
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
