"""CSV as records and cells.

`pyarrow.csv` makes the cells. It is given whole records, a block at a time, because on its own it gives no line
numbers, fails on a record longer than its block, and reads a quote that is never closed without a word.
"""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from .file import TextFile

BLOCK_CHARS = 2 << 20
_ENDING = r"(?:\r?\n|\r(?!\n|\0\Z))"
"""A return at the end of a block, where a NUL is put as a mark, may be the first half of one."""
_MANY = "*+" if sys.version_info >= (3, 11, 5) else "*"
"""Never gives back what it took, where `re` can do that: it then needs no memory for each repeat."""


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

    def records(self, file: TextFile, block_chars: int = 0) -> Iterator[tuple[list[int], list[str]]]:
        """Blocks of records: the line at which each starts, and its text with its ending. Empty lines are none."""
        mark, cell, opened = self._cell()
        record = re.compile(rf'[^"\r\n]{_MANY}{_ENDING}|(?:{cell}{mark}){_MANY}{cell}{_ENDING}|(?s:.+)')
        unfinished = re.compile(rf"(?:{cell}{mark}){_MANY}(?:{opened}|{cell}\r?)")
        pieces, rest, line, more = file.pieces(), "", 1, " "
        while more:
            more = file.read_on(pieces, rest, block_chars or BLOCK_CHARS, line)
            # The last line may lack its ending, or be the mark with which DOS ends a file.
            text = rest + more if more else "" if rest in ("", "\x1a") else rest + "\n"
            # The mark after the text makes sure that the last match is what is left over.
            *texts, rest = record.findall(text + "\0")
            rest, starts = rest[:-1], _starts(line, texts, text)
            line = starts.pop()
            is_filled = [one[0] not in "\r\n" for one in texts]
            if any(is_filled):
                yield list(itertools.compress(starts, is_filled)), list(itertools.compress(texts, is_filled))
            if rest and not (more and unfinished.fullmatch(rest)):
                raise BadQuoting(line)

    def parse(self, texts: Sequence[str], width: int) -> tuple[list[pa.Array], dict[int, int]]:
        """The columns of the records that have `width` cells, and the widths of the others by their places."""
        if self.skips_spaces:
            mark, cell, _ = self._cell()
            padded = re.compile(rf" *({cell}(?:{mark}|[\r\n]+))")
            texts = [padded.sub(r"\1", text).rstrip("\r\n") + "\n" for text in texts]
        text, others = "".join(texts), {}
        # Arrow takes only an ASCII delimiter, and on x86 its older versions lose their place after a NUL.
        unused = (char for char in map(chr, range(14, 32)) if char not in text and char != self.delimiter)
        awkward = ["\0"] * ("\0" in text) + [self.delimiter] * (not self.delimiter.isascii())
        stand_ins = dict(zip(awkward, unused, strict=False))
        for char, stand_in in stand_ins.items():
            text = text.replace(char, stand_in)

        def note(row: Any) -> str:
            others[row.number - 2] = row.actual_columns
            return "skip"

        # After an empty line, since Arrow would drop a byte-order mark that starts the first cell.
        data, names = b"\n" + text.encode(), list(map(str, range(width)))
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
        columns = [column.combine_chunks()[1:] for column in table.columns]
        for char, stand_in in stand_ins.items():
            columns = [pc.replace_substring(column, stand_in, char) for column in columns]
        return columns, others


def _starts(line: int, records: list[str], text: str) -> list[int]:
    """The line of each record, and of what follows the last."""
    if '"' not in text:
        return list(range(line, line + len(records) + 1))
    heights = (one.count("\n") + one.count("\r") - one.count("\r\n") for one in records)
    return list(itertools.accumulate(heights, initial=line))
