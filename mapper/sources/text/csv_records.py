"""CSV as records and cells.

`pyarrow.csv` makes the cells. It is given whole records, a block at a time, because on its own it gives no line
numbers, fails on a record longer than its block, and reads a quote that is never closed without a word.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
from numpy.typing import NDArray

from ...values.buffers import from_bytes, from_numbers
from ...values.width import scale_for
from .cells import bytes_of
from .file import TextFile

BLOCK_CHARS = 2 << 20
_ENDING = r"(?:\r?\n|\r(?!\n|\0\Z))"
"""A return at the end of a block, where a NUL is put as a mark, may be the first half of one."""
_MANY = "*+" if sys.version_info >= (3, 11, 5) else "*"
"""Never gives back what it took, where `re` can do that: it then needs no memory for each repeat."""
_QUOTE, _RETURN, _NEWLINE = b'"\r\n'
_BREAKS = _RETURN, _NEWLINE

Integers = NDArray[np.int64]


class Records(NamedTuple):
    lines: Integers
    """At which each starts."""
    texts: pa.Array
    """With their endings."""

    def take(self, indices: Integers) -> "Records":
        return Records(self.lines[indices], self.texts.take(from_numbers(indices)))

    def part(self, start: int, stop: int | None = None) -> "Records":
        return Records(self.lines[start:stop], self.texts[start:stop])

    def pairs(self) -> Iterator[tuple[int, str]]:
        return zip(self.lines.tolist(), self.texts.to_pylist(), strict=True)


class BadQuoting(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    has_quotes: bool = True
    skips_spaces: bool = False

    def _cell(self) -> tuple[str, str, str]:
        """Patterns for the delimiter, a whole cell, and a quoted one that is still open."""
        mark, spaces = re.escape(self.delimiter), " " * self.skips_spaces
        if not self.has_quotes:
            return mark, rf"[^{mark}\r\n]{_MANY}", ""
        opened = " *" * self.skips_spaces + rf'"[^"]{_MANY}(?:""[^"]{_MANY}){_MANY}'
        return (
            mark,
            rf'(?:{opened}"|{spaces and " *"}(?:[^"{spaces}{mark}\r\n][^{mark}\r\n]{_MANY})?)',
            opened,
        )

    def records(self, file: TextFile, block_chars: int = 0, width: int = 0) -> Iterator[Records]:
        """A block at a time, of rows of about `width` cells. Empty lines are none."""
        block_chars = block_chars or int(BLOCK_CHARS * scale_for(width))
        mark, cell, opened = self._cell()
        unfinished = re.compile(rf"(?:{cell}{mark}){_MANY}(?:{opened}|{cell}\r?)")
        pieces, rest, line, more = file.pieces(), "", 1, b" "
        while more:
            more = file.read_on(pieces, rest, block_chars, line)
            # The last line may lack its ending, or be the mark with which DOS ends a file.
            data = b"" if not more and rest in ("", "\x1a") else rest.encode() + (more or b"\n")
            breaks = _line_ends(data)
            if (ending := self._outside_quotes(data, breaks)) is None:
                ending = self._matched(data.decode(), breaks)
            lines, ends = line + np.append(0, ending + 1), np.append(0, breaks[ending])
            line, rest = int(lines[-1]), data[ends[-1] :].decode()
            records = Records(lines[:-1], from_bytes(pa.large_string(), np.diff(ends), data))
            if (is_empty := np.isin(np.frombuffer(data, np.uint8)[ends[:-1]], _BREAKS)).any():
                records = records.take(np.flatnonzero(~is_empty))
            if len(records.lines):
                yield records
            if rest and not (more and unfinished.fullmatch(rest)):
                raise BadQuoting(line)

    def _outside_quotes(self, data: bytes, breaks: Integers) -> Integers | None:
        """Which of the lines end a record. None unless every quote opens a cell, closes one, or is doubled."""
        if not self.has_quotes or b'"' not in data:
            return np.arange(len(breaks))
        if self.skips_spaces or not self.delimiter.isascii():
            return None
        codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == _QUOTE)
        # At either end of the block, a quote is its own neighbour.
        neighbours = codes.take(np.append(quotes[::2] - 1, quotes[1::2] + 1), mode="clip")
        if neighbours.tobytes().translate(None, f'"\r\n{self.delimiter}'.encode()):
            return None
        return np.flatnonzero(np.searchsorted(quotes, breaks) % 2 == 0)

    def _matched(self, text: str, breaks: Integers) -> Integers:
        """The same, wherever the quotes stand, and up to the first record that is not whole."""
        mark, cell, _ = self._cell()
        record = re.compile(rf'[^"\r\n]{_MANY}{_ENDING}|(?:{cell}{mark}){_MANY}{cell}{_ENDING}|(?s:.+)')
        # The mark after the text makes sure that the last match is what is left over.
        sizes = [len(one.encode()) for one in record.findall(text + "\0")[:-1]]
        return np.searchsorted(breaks, np.cumsum(sizes, dtype=np.int64))

    def parse(self, texts: pa.Array, width: int) -> tuple[list[pa.Array], dict[int, int]]:
        """The columns of the records that have `width` cells, and the widths of the others by their places."""
        # After an empty line, since Arrow would drop a byte-order mark that starts the first cell.
        data, others = b"".join([b"\n", self._unpadded(texts) if self.skips_spaces else bytes_of(texts)]), {}
        # Arrow takes only an ASCII delimiter, and on x86 its older versions lose their place after a NUL.
        unused = (chr(code) for code in range(14, 32) if code not in data and chr(code) != self.delimiter)
        awkward = ["\0"] * (0 in data) + [self.delimiter] * (not self.delimiter.isascii())
        stand_ins = dict(zip(awkward, unused, strict=False))
        for char, stand_in in stand_ins.items():
            data = data.replace(char.encode(), stand_in.encode())

        def note(row: Any) -> str:
            others[row.number - 2] = row.actual_columns
            return "skip"

        names = list(map(str, range(width)))
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=stand_ins.get(self.delimiter, self.delimiter),
                quote_char='"' if self.has_quotes else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        columns = [
            (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())[1:]
            for column in table.columns
        ]
        for char, stand_in in stand_ins.items():
            columns = [pc.replace_substring(column, stand_in, char) for column in columns]
        return columns, others

    def _unpadded(self, texts: pa.Array) -> bytes:
        mark, cell, _ = self._cell()
        padded = re.compile(rf" *({cell}(?:{mark}|[\r\n]+))")
        return "".join(padded.sub(r"\1", text).rstrip("\r\n") + "\n" for text in texts.to_pylist()).encode()


def _line_ends(data: bytes) -> Integers:
    codes = np.frombuffer(data, np.uint8)
    after = np.flatnonzero(codes <= _RETURN) + 1
    own, following = codes[after - 1], codes.take(after, mode="clip")
    is_lone_return = (own == _RETURN) & (following != _NEWLINE) & (after < len(data))
    return after.compress((own == _NEWLINE) | is_lone_return)
