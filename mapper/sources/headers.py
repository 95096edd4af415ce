"""Where the batches of an Arrow file or stream lie, and how many rows each has.

pyarrow tells this only by loading every batch, which maps in the pages around each header, or unpacks
the whole of a compressed file. Here just the headers are read: they are small FlatBuffers tables.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from ..fs.interface import ReadAt
from ..fs.paths import fs_of

_CONTINUATION = -1
_RECORD_BATCH = 3
_FILE_TRAILER = struct.Struct("<i6s")
_BLOCK = struct.Struct("<qi4xq")
_USUAL_HEADER_BYTES = 1024
_BYTE, _UINT16, _INT32, _UINT32, _INT64, _UINT64 = (
    struct.Struct(f"<{code}").unpack_from for code in "BHiIqQ"
)
_DISTANCES = [struct.Struct(f"<{count}H").unpack_from for count in range(5)]


class Header(NamedTuple):
    offset: int
    end: int
    rows: int | None
    """None for a schema or a dictionary."""
    is_compressed: bool


def _follow(data: bytes, pointer: int) -> int:
    return int(pointer + _UINT32(data, pointer)[0])


def _fields(data: bytes, pointer: int) -> list[int]:
    """Where the first four fields of a table are, with 0 for one that has its default."""
    start = _follow(data, pointer)
    index = start - _INT32(data, start)[0]
    stated = min(max(_UINT16(data, index)[0] // 2 - 2, 0), 4)
    distances = _DISTANCES[stated](data, index + 4)
    return [distance and start + distance for distance in distances] + [0] * (4 - stated)


def _read_header(read: ReadAt, offset: int, size: int) -> Header | None:
    """None at a stream's end marker."""
    data = read(_USUAL_HEADER_BYTES, offset)
    prefix = 8 if _INT32(data)[0] == _CONTINUATION else 4
    length = _INT32(data, prefix - 4)[0]
    if not length:
        return None
    if not 0 < length <= size - offset:
        raise struct.error
    if prefix + length > len(data):
        data = read(prefix + length, offset)
    _, kind_at, content_at, body_bytes_at = _fields(data, prefix)
    body_bytes = body_bytes_at and _INT64(data, body_bytes_at)[0]
    if (end := offset + prefix + length + body_bytes) > size or body_bytes < 0 or not content_at:
        raise struct.error
    if not kind_at or _BYTE(data, kind_at)[0] != _RECORD_BATCH:
        return Header(offset, end, None, False)
    rows_at, _, _, compression_at = _fields(data, content_at)
    return Header(offset, end, rows_at and _UINT64(data, rows_at)[0], bool(compression_at))


def _footer_offsets(read: ReadAt, size: int) -> Iterator[int]:
    length = _FILE_TRAILER.unpack(read(_FILE_TRAILER.size, size - _FILE_TRAILER.size))[0]
    footer = read(length, size - _FILE_TRAILER.size - length)
    if blocks_at := _fields(footer, 0)[3]:
        blocks = _follow(footer, blocks_at)
        for index in range(_UINT32(footer, blocks)[0]):
            yield _BLOCK.unpack_from(footer, blocks + 4 + index * _BLOCK.size)[0]


def file_headers(path: str) -> list[Header]:
    """Of a file whose footer pyarrow has already accepted."""
    with fs_of(path).by_offset(path) as (read, size):
        try:
            offsets = _footer_offsets(read, size)
            headers = fs_of(path).each(lambda offset: _read_header(read, offset, size), offsets)
        except struct.error:
            headers = [None]
    if not all(header and header.rows is not None for header in headers):
        raise pa.ArrowInvalid("a batch's header is damaged")
    return list(filter(None, headers))


def stream_headers(path: str) -> list[Header]:
    """Up to the end marker, or the end of the file."""
    headers: list[Header] = []
    with fs_of(path).by_offset(path) as (read, size):
        offset = 0
        try:
            while offset < size and (header := _read_header(read, offset, size)):
                headers.append(header)
                offset = header.end
        except struct.error:
            raise pa.ArrowInvalid(f"the message at byte {offset:,} is not whole") from None
    return headers
