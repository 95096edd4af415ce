"""The rows under a CSV file's header. No line is left out, joined or split without a warning."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ...values.buffers import Mask, from_numbers, numbers_of
from .cells import bytes_of, is_filled, outer_bytes
from .csv_heading import ANNOUNCEMENT, Heading
from .csv_records import BadQuoting, Integers, Records
from .file import TextFile

MAX_SURPLUS_CELLS = 1 << 14
"""Empty ones beyond the header's. A spreadsheet has no more columns than this."""
MAX_LISTED_LINES = 10


class CsvRows:
    def __init__(self, file: TextFile, heading: Heading, *, guesses: bool, may_be_raw: bool) -> None:
        self._file, self._heading = file, heading
        self._dialect, self._names = heading.dialect, heading.names
        self._guesses, self._may_be_raw = guesses, may_be_raw
        self._named_width = max((index + 1 for index, name in enumerate(self._names) if name), default=0)
        self._needs_quotes = False
        self._ends_in_returns: bool | None = None
        self._left_out: dict[str, tuple[list[int], int]] = {}
        self._joined_line = self._return_line = 0

    def blocks(self) -> Iterator[pa.RecordBatch]:
        """Every cell as text, and in a last column each row's line."""
        heading, warn = self._heading, self._file.warn
        top = "the header was" if heading.has_header else "the rows were"
        for records in self._dialect.records(self._file, width=len(self._names)):
            if self._ends_in_returns is None:
                self._ends_in_returns = records.texts[0].as_py()[-1] == "\r"
            first = int(np.searchsorted(records.lines, heading.line + heading.has_header))
            above = (
                line for line, text in records.part(0, first).pairs() if not ANNOUNCEMENT.fullmatch(text)
            )
            self._leave_out(
                [line for line in above if line < heading.line], f"{top} found at line {heading.line}"
            )
            if first < len(records.lines):
                self._see_breaks(records := records.part(first))
                if (rows := self._rows(records)).num_rows:
                    yield rows
        self._doubt_quotes()
        if self._joined_line:
            warn(
                f"line {self._joined_line}: a quoted value takes in lines that could each be a row. It was kept whole."
            )
        if self._return_line:
            warn(f"line {self._return_line}: a lone carriage return was taken for the end of a row.")
        for reason, (lines, count) in self._left_out.items():
            listed = ", ".join(f"line {line}" for line in sorted(lines))
            more = f" and {count - len(lines):,} more" * (count > len(lines))
            warn(f"{listed}{more}: left out, as {reason}. With delimiter=, no line is left out.")

    def _leave_out(self, lines: list[int], reason: str) -> None:
        if lines:
            known, count = self._left_out.get(reason, ([], 0))
            self._left_out[reason] = (known + lines)[:MAX_LISTED_LINES], count + len(lines)

    def _see_breaks(self, records: Records) -> None:
        """Look for rows that a stray character may have split or joined."""
        if not self._return_line and not self._ends_in_returns:
            self._return_line = int(next(iter(records.lines[outer_bytes(records.texts)[1] == ord("\r")]), 0))
        if self._dialect.delimiter == "\t" and self._dialect.has_quotes:
            for line, text in self._with_doubtful_quotes(records).pairs():
                parts = re.findall(r"[^\r\n]+", text) if '"' in text else []
                if any(part.count("\t") != len(self._names) - 1 for part in parts):
                    self._needs_quotes = True
                elif len(parts) > 1:
                    self._joined_line = self._joined_line or line

    def _with_doubtful_quotes(self, records: Records) -> Records:
        """Leaves out those with no quote, and those of one line that has a row's number of tabs."""
        codes = np.frombuffer(bytes_of(records.texts), np.uint8)
        ends = np.cumsum(numbers_of(pc.binary_length(records.texts)))

        def count(char: str) -> Integers:
            return np.diff(np.searchsorted(np.flatnonzero(codes == ord(char)), ends), prepend=0)

        is_doubtful = count("\t") != len(self._names) - 1
        is_doubtful |= np.diff(records.lines, append=0) != 1
        return records.take(np.flatnonzero(is_doubtful & (count('"') > 0)))

    def _doubt_quotes(self) -> None:
        if self._joined_line and self._may_be_raw and not self._needs_quotes and len(self._names) > 1:
            self._file.warn(
                f"line {self._joined_line}: a quote opens here and closes lines later, but every line is a whole row, "
                "so quotes were read as text. If they enclose values, pass file_format='csv' and delimiter='\\t'."
            )
            raise BadQuoting(self._joined_line)

    def _rows(self, records: Records) -> pa.RecordBatch:
        lines, texts = records
        columns, others = self._dialect.parse(texts, len(self._names))
        if not others:
            return self._fitted(columns, lines)
        groups = [self._fitted(columns, np.delete(lines, list(others)))]
        by_width: dict[int, list[int]] = {}
        for index, width in others.items():
            by_width.setdefault(width, []).append(index)
        for width, indices in by_width.items():
            if width > len(self._names) + MAX_SURPLUS_CELLS:
                raise self._ragged(int(lines[indices[0]]), width)
            alike = records.take(np.array(indices))
            groups.append(self._fitted(self._dialect.parse(alike.texts, width)[0], alike.lines))
        return pa.concat_batches(groups).sort_by(str(len(self._names)))

    def _fitted(self, columns: list[pa.Array], lines: Integers) -> pa.RecordBatch:
        """Rows of one width, as wide as the header."""
        width = len(self._names)
        # With one column, `""` is a row that has no value.
        leaves_out = self._guesses and width > 1
        is_kept = ~_rows_like(columns, [""] * len(columns)) if leaves_out else np.ones(len(lines), np.bool_)
        self._leave_out(lines[~is_kept].tolist(), "every cell is blank")
        is_misfit = is_kept & (len(columns) < self._named_width)
        if surplus := columns[width:]:
            is_misfit = ~_rows_like(surplus, [""] * len(surplus))
        if is_misfit.any():
            raise self._ragged(int(lines[is_misfit.argmax()]), len(columns))
        columns = columns[:width] + [pa.repeat("", len(lines)) for _ in range(width - len(columns))]
        if leaves_out:
            is_header = is_kept & _rows_like(columns, self._names, "\ufeff")
            self._leave_out(lines[is_header].tolist(), "it repeats the header")
            is_kept &= ~is_header
        batch = pa.record_batch([*columns, from_numbers(lines)], names=list(map(str, range(width + 1))))
        return batch if is_kept.all() else batch.filter(from_numbers(is_kept))

    def _ragged(self, line: int, width: int) -> InputError:
        self._doubt_quotes()
        if self._return_line and line - self._return_line in (0, 1):
            cause = "a value holds a carriage return (\\r), which ends the row early. Quote the value, or remove it."
            return self._file.error(self._return_line, cause)
        mark = self._dialect.delimiter
        return self._file.error(
            line,
            f"it has {width} cells, but the header at line {self._heading.line} has {len(self._names)}. Quote values "
            f"that contain {mark!r}, and remove lines that are not data. If {mark!r} is wrong, pass delimiter=.",
        )


def _rows_like(columns: list[pa.Array], cells: list[str], mark: str = "") -> Mask:
    """Those that hold just these cells, white space aside, and any such `mark` that starts the row."""
    firsts, _ = outer_bytes(columns[0])
    # Most start with a visible ASCII character, which is not trimmed, and is not the one wanted.
    is_other = (firsts > ord(" ")) & (firsts < 128) & (firsts != (cells[0].encode() or b" ")[0])
    found: Mask = ~(is_other & is_filled(columns[0]))
    for index, (column, cell) in enumerate(zip(columns, cells, strict=True)):
        if not found.any():
            break
        left = column.filter(from_numbers(found))
        left = pc.utf8_ltrim(left, mark) if mark and not index else left
        found[found.copy()] = numbers_of(pc.equal(pc.utf8_trim_whitespace(left), cell))
    return found
