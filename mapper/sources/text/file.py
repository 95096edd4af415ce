"""A text file's characters, and messages about its lines."""

import codecs
import itertools
import json
import math
import re
from collections.abc import Iterator

import charset_normalizer
import numpy as np

from ...errors import InputError
from ...fs.errors import unreadable_input
from ...fs.paths import fs_of
from ..compression import DAMAGE, unpacked

MAX_RECORD_CHARS = 128 << 20
BLOCK_BYTES = 64 << 10
_HIGH_BYTES = bytes(range(128, 256))
_MOJIBAKE = re.compile(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|^\xef\xbb\xbf")
"""Another script, or UTF-8. Windows-1252 would turn these into letters without complaint."""


def _encoding_of(blocks: Iterator[bytes]) -> str:
    """Unicode or Windows-1252. Given a free choice, detectors misread short files, even valid UTF-8."""
    head = next(blocks, b"")
    if (marked := json.detect_encoding(head)) != "utf-8":
        return marked
    if head.count(0) > len(head) / 8:
        sample, candidates = head, ["utf_16_le", "utf_16_be"]
    else:
        # ASCII says nothing, and a block may end in mid-character.
        sample = next(itertools.filterfalse(bytes.isascii, itertools.chain([head], blocks)), b"")
        sample, candidates = (sample + next(blocks, b"\n")).rstrip(_HIGH_BYTES), ["utf_8", "cp1252"]
    fitting = charset_normalizer.from_bytes(sample, threshold=math.inf, cp_isolation=candidates)
    return max(fitting, key=lambda one: "utf_8" in one.could_be_from_charset).encoding if fitting else "utf-8"


def count_newlines(data: bytes | memoryview) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


class TextFile:
    def __init__(self, path: str, encoding: str | None) -> None:
        self.path = path
        self.bytes_read = 0
        self.warnings: list[str] = []
        """Kept with the conversion, so that every load gives them."""
        self._encoding = codecs.lookup(encoding or _encoding_of(self._blocks())).name
        self._is_guess = not encoding and self._encoding == "cp1252"
        if self._is_guess:
            self.warn("it is not UTF-8, and was read as Windows-1252. If that is wrong, pass encoding=.")

    def warn(self, text: str) -> None:
        self.warnings.append(f"{self.path}: {text}")

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def _blocks(self) -> Iterator[bytes]:
        try:
            with fs_of(self.path).open(self.path) as raw:
                file = unpacked(raw)
                while block := file.read(BLOCK_BYTES):
                    self.bytes_read = raw.tell()
                    yield block
        except RuntimeError as error:
            raise InputError(f"cannot read {self.path}: {error}.") from None
        except (OSError, *DAMAGE) as error:
            raise unreadable_input(self.path, error) from error

    def pieces(self) -> Iterator[bytes]:
        """The text as whole characters of UTF-8, with its line endings as they are."""
        decoder, line = codecs.getincrementaldecoder(self._encoding)(), 1
        for number, block in enumerate(itertools.chain(self._blocks(), [b""])):
            try:
                if self._is_guess and (odd := _MOJIBAKE.search(block)):
                    block.decode()  # Most often this fails, at the byte that keeps the file from being UTF-8.
                    raise UnicodeDecodeError(
                        "cp1252", block, *odd.span(), "this is UTF-8, and other lines are not"
                    )
                begun, text = decoder.getstate()[0], decoder.decode(block, final=not block)
                if self._encoding == "utf-8":
                    data = (begun + block).removesuffix(decoder.getstate()[0])
                else:
                    data = text.encode()
            except UnicodeError as error:
                line += getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0))
                cause = f"it is not {getattr(error, 'encoding', self._encoding).upper()} ({error})"
                raise self.error(
                    line, f"{cause}. Name its encoding with encoding=, such as 'cp1251'."
                ) from None
            if 0 in data and (hole := data.find(bytes(8))) >= 0:
                raise self.error(line + data.count(b"\n", 0, hole), "it is not text, or is damaged.")
            line += count_newlines(data)
            yield data if number else data.removeprefix(codecs.BOM_UTF8)

    def read_on(self, pieces: Iterator[bytes], rest: str, count: int, line: int) -> bytes:
        """At least `count` more bytes, or what is left, after `rest`: the start of the record at `line`."""
        if len(rest) > MAX_RECORD_CHARS:
            cause = f"a record is longer than the limit of {MAX_RECORD_CHARS:,} characters"
            raise self.error(line, f"{cause}. Look for an unclosed quote.")
        # Several times as much again, so that a long record is parsed a few times and not thousands.
        more, wanted = [], max(count, min(3 * len(rest), MAX_RECORD_CHARS + 1 - len(rest)))
        for piece in pieces:
            more.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        return b"".join(more)
