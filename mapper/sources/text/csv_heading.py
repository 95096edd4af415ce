"""Find a CSV file's delimiter and header from its first rows."""

import contextlib
import itertools
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from ...errors import InputError
from .csv_records import BadQuoting, Dialect
from .file import TextFile

SAMPLE_ROWS = 100
SAMPLE_CHARS = 4 << 20
SAMPLE_BLOCK_CHARS = 64 << 10
MAX_GUESSED_WIDTH = 20_000
DELIMITERS = (",", ";", "\t", "|")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")

ANNOUNCEMENT = re.compile(r'"?sep=(.)"?[\r\n]*', re.IGNORECASE)


class Heading(NamedTuple):
    dialect: Dialect
    names: list[str]
    """Empty where the header has no name for a column."""
    line: int
    has_header: bool = True
    """If not, `line` is that of the first row."""


@dataclass
class _Sampled:
    dialect: Dialect
    line: int
    text: str
    width: int

    @cached_property
    def cells(self) -> list[str]:
        return [column[0].as_py() for column in self.dialect.parse(_array([self.text]), self.width)[0]]


def _array(texts: list[str]) -> pa.Array:
    return pa.array(texts, pa.large_string())


def _sample(file: TextFile, dialect: Dialect) -> list[_Sampled]:
    mark, space = re.escape(dialect.delimiter), " " * dialect.skips_spaces
    empty_quotes = rf'|(?<![^{space}{mark}])"\s*"(?!")' * dialect.has_quotes
    blank = re.compile(rf"(?:[\s{mark}]+(?![\s{mark}]){empty_quotes})*")
    records = (record for block in dialect.records(file, SAMPLE_BLOCK_CHARS) for record in block.pairs())
    found, size = [], 0
    with contextlib.suppress(BadQuoting):
        for line, text in records:
            found += [(line, text)] if not blank.fullmatch(text) else []
            if len(found) == SAMPLE_ROWS or (size := size + len(text)) >= SAMPLE_CHARS:
                break
    widths = dialect.parse(_array([text for _, text in found]), 1)[1]
    return [_Sampled(dialect, line, text, widths.get(index, 1)) for index, (line, text) in enumerate(found)]


def _usual_width(sample: list[_Sampled]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it. On a tie, the greater."""
    counts = Counter(row.width for row in sample)
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def stated_heading(file: TextFile, dialect: Dialect) -> Heading:
    """For `delimiter=`: the first line is the header, as it is spelt."""
    for lines, texts in dialect.records(file, SAMPLE_BLOCK_CHARS):
        header = _Sampled(dialect, int(lines[0]), texts[0].as_py(), dialect.parse(texts[:1], 1)[1].get(0, 1))
        return _checked(file, Heading(dialect, header.cells, header.line))
    raise _empty(file)


def find_heading(file: TextFile, usual: Dialect, declared_names: list[str]) -> Heading:
    announced = ANNOUNCEMENT.fullmatch(re.split("[\r\n]", next(file.pieces()).decode(), maxsplit=1)[0])
    candidates = [announced[1]] if announced else sorted(DELIMITERS, key=lambda one: one != usual.delimiter)
    dialect, sample = _find_dialect(file, candidates, usual)
    if sample and sample[0].text.lstrip('"').lower().startswith("sep="):
        sample = sample[1:]
    if not sample:
        raise _empty(file)
    index = _header_index(sample)
    line, names = sample[index].line, [cell.strip() for cell in sample[index].cells]
    if len(declared_names) == len(names) and not set(names) & set(declared_names) and _is_data(names):
        return Heading(dialect, declared_names, line, has_header=False)
    if _is_data(names):
        raise file.error(
            line,
            f"{names[:5]} looks like data, not a header. Add one, or list every column in schema=. "
            "If it is the header, pass delimiter=.",
        )
    below = [cell.strip() for row in sample[index + 1 : index + 2] if not all(names) for cell in row.cells]
    unnamed = sum(not name and bool(cell) for name, cell in zip(names, below, strict=False))
    if unnamed > max(1, len(names) // 2 - 1) and not _is_data(below):
        raise file.error(
            line,
            "the header seems to take two rows. Keep one, with a name for every column, or pass delimiter=.",
        )
    return _checked(file, Heading(dialect, names, line))


def _empty(file: TextFile) -> InputError:
    return file.error(1, "it has no header and no rows. Write it again, or leave it out.")


def _checked(file: TextFile, heading: Heading) -> Heading:
    for name, count in Counter(filter(None, heading.names)).items():
        if count > 1:
            raise file.error(heading.line, f"the header has two columns named {name!r}. Rename one.")
    return heading


def _find_dialect(file: TextFile, delimiters: list[str], usual: Dialect) -> tuple[Dialect, list[_Sampled]]:
    samples, spaced = {}, {}
    for dialect in (replace(usual, delimiter=one) for one in delimiters):
        sample = _sample(file, dialect)
        first = next((row for row in sample if row.width > 1), None)
        if (
            first
            and first.width <= MAX_GUESSED_WIDTH
            and all(cell[0] == " " for cell in first.cells[1:] if cell)
        ):
            dialect = replace(dialect, skips_spaces=True)
            spaced[dialect] = _sample(file, dialect)
        else:
            samples[dialect] = sample
    samples.update(spaced)  # Last, so that they lose a tie.

    def merit(dialect: Dialect) -> tuple[bool, int, bool, int]:
        sample, is_usual = samples[dialect], dialect.delimiter == usual.delimiter
        width, count = _usual_width(sample)
        # "a;b" over "1,5;2,5": the delimiter that also splits the first line is the real one.
        splits_first = bool(sample) and sample[0].width > 1
        is_table = width > 1 and (splits_first or _has_title(sample))
        is_table = is_table or (splits_first and is_usual and len(sample) <= 2)
        return is_table, count * is_table, is_usual, width

    best = max(samples, key=merit)
    return best, samples[best]


def _has_title(sample: list[_Sampled]) -> bool:
    """Whether an undivided first line is a title. It could be the name of a file's only column."""
    first, second = sample[:2]
    [text] = first.cells
    return " " in text.strip() or text.lower().startswith(("#", "sep=")) or second.line > first.line + 1


def _header_index(sample: list[_Sampled]) -> int:
    width = _usual_width(sample)[0]
    if width == 1 or (sample[0].width == 1 and len(sample) > 1 and not _has_title(sample)):
        return 0
    for index, (row, following) in enumerate(itertools.pairwise(sample)):
        filled = [cell for cell in row.cells if cell.strip()]
        is_remark = row.cells[0].startswith("#") and row.width != width
        is_caption = filled == row.cells[:1] and (
            row.width < width or all(map(str.strip, following.cells[:2]))
        )
        # A short line of several cells could as well be a header that lacks a name.
        is_set_apart = len(filled) < width - 1 and following.line > row.line + 1
        if not (is_remark or is_caption or is_set_apart):
            return index
    return len(sample) - 1 if sample[0].width < width else 0


def _is_data(names: list[str]) -> bool:
    """Numbers make a header only as years, or as pandas' 0, 1, 2."""
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    counts_up = len(numbers) > 1 and numbers in (
        [str(n + first) for n in range(len(numbers))] for first in (0, 1)
    )
    return bool(numbers) and not counts_up and not (len(numbers) > 1 and all(map(_YEAR.fullmatch, numbers)))
