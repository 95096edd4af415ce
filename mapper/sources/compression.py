"""A compressed file is known by its first bytes."""

import bz2
import gzip
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import filetype
import pyarrow as pa

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 64 << 10
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, pa.ArrowException)


def _only_member(raw: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if len(names) != 1:
        what = (
            "an Excel workbook. Export it as CSV"
            if "[Content_Types].xml" in names
            else "an archive. Unpack it"
        )
        raise RuntimeError(f"it is {what}")
    return archive.open(names[0])


_UNPACKERS: dict[str | None, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda raw: zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31}),
    "lz4": lambda raw: pa.CompressedInputStream(raw, "lz4"),
    "zip": _only_member,
}


def unpacked(raw: IO[bytes]) -> IO[bytes]:
    """`raw` itself if it is not compressed. Raises `RuntimeError` for an archive of several files."""
    unpack = _UNPACKERS.get(filetype.guess_extension(raw.read(HEAD_BYTES) or b" "))
    raw.seek(0)
    return unpack(raw) if unpack else raw
