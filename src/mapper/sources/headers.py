"""Where the batches of an Arrow file or stream lie, and how many rows each has.

pyarrow tells this only by loading every batch, which maps in the pages around each header, or unpacks
the whole of a compressed file. Here just the headers are read: they are small FlatBuffers tables.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from ..storage.paths import ReadAt, by_offset, each, is_remote

_CONTINUATION = -1
_RECORD_BATCH = 3
_FILE_TRAILER = struct.Struct("<i6s")
_BLOCK = struct.Struct("<qi4xq")
_USUAL_HEADER_BYTES = 1024


class Header(NamedTuple):
    offset: int
    end: int
    rows: int | None
    """None for a schema or a dictionary."""
    is_compressed: bool


class _Table(NamedTuple):
    data: bytes
    start: int

    @classmethod
    def at(cls, data: bytes, pointer: int) -> _Table:
        return cls(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def find(self, field: int) -> int | None:
        """Where a field's value is, unless it has its default."""
        index = self.start - struct.unpack_from("<i", self.data, self.start)[0]
        if 4 + 2 * field >= struct.unpack_from("<H", self.data, index)[0]:
            return None
        distance = struct.unpack_from("<H", self.data, index + 4 + 2 * field)[0]
        return self.start + distance if distance else None

    def number(self, field: int, code: str) -> int:
        position = self.find(field)
        return 0 if position is None else int(struct.unpack_from(code, self.data, position)[0])


def _read_header(read: ReadAt, offset: int, size: int) -> Header | None:
    """None at a stream's end marker."""
    data = read(_USUAL_HEADER_BYTES, offset)
    prefix = 8 if struct.unpack_from("<i", data)[0] == _CONTINUATION else 4
    length = struct.unpack_from("<i", data, prefix - 4)[0]
    if not length:
        return None
    if not 0 < length <= size - offset:
        raise struct.error
    data = data[prefix:] if prefix + length <= len(data) else read(length, offset + prefix)
    message = _Table.at(data, 0)
    body_bytes, pointer = message.number(3, "<q"), message.find(2)
    if (end := offset + prefix + length + body_bytes) > size or body_bytes < 0 or pointer is None:
        raise struct.error
    if message.number(1, "<B") != _RECORD_BATCH:
        return Header(offset, end, None, False)
    batch = _Table.at(data, pointer)
    return Header(offset, end, batch.number(0, "<Q"), batch.find(3) is not None)


def _footer_offsets(read: ReadAt, size: int) -> Iterator[int]:
    length = _FILE_TRAILER.unpack(read(_FILE_TRAILER.size, size - _FILE_TRAILER.size))[0]
    footer = _Table.at(read(length, size - _FILE_TRAILER.size - length), 0)
    if (pointer := footer.find(3)) is not None:
        blocks = _Table.at(footer.data, pointer).start
        for index in range(struct.unpack_from("<I", footer.data, blocks)[0]):
            yield _BLOCK.unpack_from(footer.data, blocks + 4 + index * _BLOCK.size)[0]


def file_headers(path: str) -> list[Header]:
    """Of a file whose footer pyarrow has already accepted."""
    with by_offset(path) as (read, size):
        try:
            offsets = _footer_offsets(read, size)
            headers = each(lambda offset: _read_header(read, offset, size), offsets, remote=is_remote(path))
        except struct.error:
            headers = [None]
    if not all(header and header.rows is not None for header in headers):
        raise pa.ArrowInvalid("a batch's header is damaged")
    return list(filter(None, headers))


def stream_headers(path: str) -> list[Header]:
    """Up to the end marker, or the end of the file."""
    headers: list[Header] = []
    with by_offset(path) as (read, size):
        offset = 0
        try:
            while offset < size and (header := _read_header(read, offset, size)):
                headers.append(header)
                offset = header.end
        except struct.error:
            raise pa.ArrowInvalid(f"the message at byte {offset:,} is not whole") from None
    return headers
