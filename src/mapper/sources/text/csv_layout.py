"""Find a CSV file's delimiter and header from its first rows."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...errors import warn
from .decoding import MAX_RECORD_CHARS, TextFile

SAMPLE_ROWS = 100
SAMPLE_CHARS = 4 << 20
DELIMITERS = (",", ";", "\t", "|")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")

Record = tuple[int, list[str]]
"""Its first line, and its cells."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    has_quotes: bool = True
    skips_spaces: bool = False


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: list[str]
    """Empty where the header has no name for a column."""
    header_line: int


class BadQuoting(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def records(file: TextFile, dialect: Dialect, max_chars: int | None = None) -> Generator[Record, None, None]:
    # The limit is the process's own, and only ever raised here.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    line = 1

    def lines() -> Iterator[str]:
        total = 0
        while (max_chars is None or total < max_chars) and (one := text.readline(MAX_RECORD_CHARS + 1)):
            if len(one) > MAX_RECORD_CHARS:
                raise file.too_long(line)
            total += len(one)
            if one != "\x1a":  # DOS ends a file so.
                yield one

    with file.open() as text:
        quoting: Any = csv.QUOTE_MINIMAL if dialect.has_quotes else csv.QUOTE_NONE
        reader = csv.reader(
            lines(),
            delimiter=dialect.delimiter,
            quoting=quoting,
            skipinitialspace=dialect.skips_spaces,
            strict=True,
        )
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise file.too_long(line) if "field limit" in str(error) else BadQuoting(line) from None


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def _sample(file: TextFile, dialect: Dialect) -> list[Record]:
    found: list[Record] = []
    with (
        contextlib.suppress(BadQuoting),
        contextlib.closing(records(file, dialect, SAMPLE_CHARS)) as all_records,
    ):
        found.extend(itertools.islice((one for one in all_records if not is_blank(one[1])), SAMPLE_ROWS))
    return found


def _usual_width(sample: list[Record]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it. On a tie, the greater."""
    counts = Counter(len(cells) for _, cells in sample)
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def find_layout(file: TextFile, usual_delimiter: str, has_quotes: bool, declared_names: list[str]) -> Layout:
    dialect, sample = _find_dialect(file, usual_delimiter, has_quotes)
    if sample and sample[0][1][0].lower().startswith("sep="):
        sample = sample[1:]
    if not sample:
        raise file.error(1, "it has no header and no rows. Write it again, or leave it out.")
    index = _header_index(sample, dialect)
    line, cells = sample[index]
    names = [cell.strip() for cell in cells]
    if len(declared_names) == len(names) and not set(names) & set(declared_names) and _is_data(names):
        return Layout(dialect, declared_names, line - 1)
    if _is_data(names):
        raise file.error(
            line,
            f"{names[:5]} looks like data, not a header. Add one, or list every column in schema=.",
        )
    below = [cell.strip() for cell in sample[index + 1][1]] if sample[index + 1 :] else []
    if sum(not name and bool(cell) for name, cell in zip(names, below, strict=False)) > max(
        1, len(names) // 2 - 1
    ) and not _is_data(below):
        raise file.error(line, "the header seems to take two rows. Keep one, with a name for every column.")
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise file.error(line, f"the header has two columns named {name!r}. Rename one.")
    if index:
        warn(f"{file.path}: the header was found at line {line}, and the text above it was left out.")
    return Layout(dialect, names, line)


def _find_dialect(file: TextFile, usual: str, has_quotes: bool) -> tuple[Dialect, list[Record]]:
    with file.open() as text:
        announced = re.fullmatch(r'"?sep=(.)"?[\r\n]*', text.readline(16), re.IGNORECASE)
    candidates = [announced[1]] if announced else sorted(DELIMITERS, key=lambda one: one != usual)
    samples: dict[Dialect, list[Record]] = {Dialect(one, has_quotes): [] for one in candidates}
    for dialect in list(samples):
        sample = samples[dialect] = _sample(file, dialect)
        header = next((cells for _, cells in sample if len(cells) > 1), [])
        if header and all(cell.startswith(" ") for cell in header[1:] if cell):
            spaced = replace(dialect, skips_spaces=True)
            samples[spaced] = _sample(file, spaced)
            del samples[dialect]

    def merit(dialect: Dialect) -> tuple[bool, int, bool, int]:
        sample = samples[dialect]
        width, count = _usual_width(sample)
        # "a;b" over "1,5;2,5": the delimiter that also splits the first line is the real one.
        splits_first = bool(sample) and len(sample[0][1]) > 1
        is_table = width > 1 and (splits_first or _has_title(sample))
        is_table = is_table or (splits_first and dialect.delimiter == usual and len(sample) <= 2)
        return is_table, count * is_table, dialect.delimiter == usual, width

    best = max(samples, key=merit)
    return best, samples[best]


def _has_title(sample: list[Record]) -> bool:
    """Whether an undivided first line is a title. It could be the name of a file's only column."""
    (line, [text]), (next_line, _) = sample[:2]
    return " " in text.strip() or text.lower().startswith(("#", "sep=")) or next_line > line + 1


def _header_index(sample: list[Record], dialect: Dialect) -> int:
    width = _usual_width(sample)[0]
    if width == 1 or (len(sample[0][1]) == 1 and len(sample) > 1 and not _has_title(sample)):
        return 0
    for index, ((line, cells), (next_line, following)) in enumerate(itertools.pairwise(sample)):
        filled = [cell for cell in cells if cell.strip()]
        is_remark = cells[0].startswith("#") and len(cells) != width
        is_caption = filled == cells[:1] and (len(cells) < width or all(map(str.strip, following[:2])))
        # A short line of several cells could as well be a header that lacks a name.
        is_set_apart = len(filled) < width - 1 and next_line > line + 1
        if not (is_remark or is_caption or is_set_apart):
            return index
    return len(sample) - 1 if len(sample[0][1]) < width else 0


def _is_data(names: list[str]) -> bool:
    """Numbers make a header only as years, or as pandas' 0, 1, 2."""
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    counts_up = len(numbers) > 1 and numbers in (
        [str(n + first) for n in range(len(numbers))] for first in (0, 1)
    )
    return bool(numbers) and not counts_up and not (len(numbers) > 1 and all(map(_YEAR.fullmatch, numbers)))
