"""A text file's characters, whatever its compression and encoding."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from ...errors import InputError, warn
from ...storage.paths import open_to_read
from ..fragment import unreadable_input

MAX_RECORD_CHARS = 128 << 20
BLOCK_BYTES = 1 << 20

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
# Western text has its accented letters among ASCII ones. Other code pages show as long runs of high
# bytes, as symbols or control codes in mid-word, or as the byte pairs of UTF-8.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]"
    rb"|[A-Za-z][\x82-\x84\x86-\x89\x8b\x98\x9b\xa1-\xa8\xac\xaf\xb1\xb3\xb6\xb8\xb9\xbc-\xbf][a-z]"
    rb"|[a-z][\x8a\x8e\x9f]|[a-z][\xc0-\xd6\xd8-\xde][a-z]"
)


class TextFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self._raw: IO[bytes] | None = None
        with self._binary() as file:
            head = file.read(4096)
        self._encoding = next((name for mark, name in _BOMS.items() if head.startswith(mark)), None)
        self._encoding = self._encoding or _unmarked_utf16(head) or self._narrow_encoding()

    @property
    def bytes_read(self) -> int:
        return 0 if self._raw is None or self._raw.closed else self._raw.tell()

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def too_long(self, line: int) -> InputError:
        return self.error(
            line,
            f"a record is longer than the limit of {MAX_RECORD_CHARS:,} characters. Look for an unclosed quote.",
        )

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Line endings are left as they are."""
        with self._binary() as file:
            try:
                yield io.TextIOWrapper(file, self._encoding, newline="")
            except UnicodeError as error:
                raise InputError(
                    f"{self.path} is not valid {self._encoding}: {error}. Save it as UTF-8."
                ) from None

    @contextlib.contextmanager
    def _binary(self) -> Iterator[Any]:
        with open_to_read(self.path) as self._raw:
            yield io.BufferedReader(_Checked(self._decompressed(self._raw), self.path), BLOCK_BYTES)

    def _decompressed(self, raw: Any) -> Any:
        head = raw.peek(10)[:10]
        for magic, module in ((b"\x1f\x8b", gzip), (b"\xfd7zXZ\0", lzma)):
            if head.startswith(magic):
                return module.open(raw)
        if re.match(rb"BZh\d(1AY&SY|\x17rE8P\x90)", head):
            return bz2.open(raw)
        for magic, codec in ((b"\x28\xb5\x2f\xfd", "zstd"), (b"\x04\x22\x4d\x18", "lz4")):
            if head.startswith(magic):
                return pa.CompressedInputStream(raw, codec)
        return self._only_member(raw) if head.startswith(b"PK\x03\x04") else raw

    def _only_member(self, raw: IO[bytes]) -> IO[bytes]:
        try:
            archive = zipfile.ZipFile(raw)
            names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
            if len(names) == 1:
                return archive.open(names[0])
        except (zipfile.BadZipFile, RuntimeError) as error:
            raise unreadable_input(self.path, error) from error
        what = (
            "an Excel workbook. Export it as CSV"
            if "[Content_Types].xml" in names
            else "an archive. Unpack it"
        )
        raise InputError(f"{self.path} is {what} first.")

    def _narrow_encoding(self) -> str:
        decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
        with self._binary() as file:
            try:
                while block := file.read(BLOCK_BYTES):
                    if b"\0" * 8 in block:
                        raise self.error(
                            line + block.count(b"\n", 0, block.find(b"\0" * 8)),
                            "it is not text, or is damaged.",
                        )
                    decoder.decode(block)
                    line += block.count(b"\n")
                decoder.decode(b"", final=True)
                return "utf-8-sig"
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
        with self._binary() as file:
            tail = b""
            while block := file.read(BLOCK_BYTES):
                if _NOT_WESTERN.search(tail + block) or (not tail and block.startswith(codecs.BOM_UTF8)):
                    raise self.error(
                        line, "it is not UTF-8, and its encoding cannot be told. Save the file as UTF-8."
                    )
                tail = block[-3:]
        warn(
            f"{self.path} is not UTF-8 (line {line}), and was read as Windows-1252. If that is wrong, save it as UTF-8."
        )
        return "cp1252"


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 >= 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


class _Checked(io.RawIOBase):
    """Tells a failure to read the input from a failure to write the cache, which is also an `OSError`."""

    def __init__(self, file: Any, path: str) -> None:
        self._file = file
        self._path = path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._file.read(len(buffer))
        except _READ_ERRORS as error:
            raise unreadable_input(self._path, error) from error
        buffer[: len(data)] = data
        return len(data)
