"""JSON Lines, a JSON array of objects, or objects one after another. Read a record at a time."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ...errors import InputError
from ...values.batches import conform_in_pieces
from ...values.columns import columns_of
from ...values.metadata import features_of
from ...values.resolve import Conflict, TooWide
from ...values.tables import Rows, SchemaRules, TableBuilder, UnstorableRow
from ..drafts import StartOver
from ..options import FileOptions
from ..text.file import TextFile, count_newlines
from ..text.json_lines import is_plain, leaves_of, read_lines
from ..text.mixed_kinds import Kinds, keep_as_json, warning_about

CHUNK_CHARS = 1 << 20
CHUNK_ROWS = 4096
CHUNK_CELLS = 1 << 21
_SPACE = re.compile("[ \t\r\n\ufeff\x1a\x1e]*")
_HUGE_EXPONENT = re.compile(r"[eE]\+?[0-9]{3}")
_LOOKAHEAD_CHARS = 16
_ROW_KEYS = ("data", "rows", "records", "examples", "instances", "samples", "items", "results")

_Record = tuple[int, int, Any]
"""Its first line, its length and its value."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise ValueError(f"the key {next(a for a, b in itertools.pairwise(keys) if a == b)!r} appears twice")
    return made


def _finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text[:40]} is too large for a float")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
_CAREFUL_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite_float)


class _Scanner:
    def __init__(self, file: TextFile) -> None:
        self._file, self._pieces = file, file.pieces()
        self._buffer, self._position = "", 0
        self._is_drained = False
        self._decoder: json.JSONDecoder | None = None
        self.line = 1
        self.is_in_array = False

    def _read_more(self) -> None:
        rest = self._buffer[self._position :]
        more = self._file.read_on(self._pieces, rest, CHUNK_CHARS, self.line).decode()
        self._buffer, self._position, self._is_drained = rest + more, 0, not more
        self._decoder = None

    def lines_ahead(self, most: int) -> tuple[bytes, int, int]:
        """The whole ones that are at hand, outside an array, with their number and length. Not consumed."""
        if self.is_in_array or not self.next_char():
            return b"", 0, 0
        if not self._is_drained and self._buffer.find("\n", self._position) < 0:
            self._read_more()
        text = self._buffer[self._position : self._buffer.rfind("\n") + 1]
        if (count := count_newlines(data := text.encode())) <= most:
            return data, count, len(text)
        text = text.removesuffix(text.split("\n", most)[-1])
        return text.encode(), most, len(text)

    def skip(self, lines: int, length: int) -> None:
        self.line, self._position = self.line + lines, self._position + length

    def skip_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def next_char(self) -> str:
        """The next character that is not white space, or "" at the end. It is not consumed."""
        while True:
            self.skip_to(_SPACE.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or self._is_drained:
                return self._buffer[self._position : self._position + 1]
            self._read_more()

    def accept(self, char: str) -> bool:
        is_next = self.next_char() == char
        self._position += is_next
        return is_next

    def record(self) -> _Record:
        self.next_char()
        while True:
            if self._decoder is None:
                self._decoder = _CAREFUL_DECODER if _HUGE_EXPONENT.search(self._buffer) else _DECODER
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                is_cut = (
                    error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LOOKAHEAD_CHARS
                )
                if self._is_drained or not is_cut:
                    line = self.line + self._buffer.count("\n", self._position, error.pos)
                    began = f" in the record that starts at line {self.line}" * (line != self.line)
                    is_at_end = error.msg.startswith("Unterminated") or error.pos == len(self._buffer)
                    found = self._buffer[error.pos : error.pos + 20].partition("\n")[0]
                    cause = f"{error.msg.removesuffix(' at')}, at {found!r}"
                    cause = "the file ends in mid-record" if is_at_end else cause
                    raise self._file.error(
                        line, f"invalid JSON{began}: {cause}. Repair or remove it."
                    ) from None
                self._read_more()
            except RecursionError:
                raise self._file.error(self.line, "the record is nested too deeply.") from None
            except ValueError as error:
                raise self._file.error(self.line, f"{error}. Repair or remove the record.") from None
        record = (self.line, end - self._position, value)
        self.skip_to(end)
        return record


class JsonReader:
    def __init__(self, file: TextFile, text_format: str, options: FileOptions) -> None:
        self._file = file
        self._declared = options.declared
        self._json_paths = set(options.json_paths)
        self._has_looked_for_more = False
        self._is_lines = text_format == "jsonl"

    def _records(self, scanner: _Scanner) -> Iterator[_Record]:
        if not self._is_lines and not scanner.next_char():
            raise self._file.error(1, "it is empty. Write it again, or leave it out.")
        is_first = True
        while scanner.next_char():
            if scanner.accept("["):
                scanner.is_in_array = True
                yield from self._items(scanner)
                scanner.is_in_array = False
            else:
                record = scanner.record()
                is_whole_file = is_first and not self._is_lines and not scanner.next_char()
                yield from self._unwrapped(record) if is_whole_file else [record]
            is_first = False

    def _items(self, scanner: _Scanner) -> Iterator[_Record]:
        while not scanner.accept("]"):
            if not scanner.next_char():
                raise self._file.error(
                    scanner.line, "the array is never closed. The file may have been cut short."
                )
            yield scanner.record()
            if not scanner.accept(",") and scanner.next_char() not in ("]", ""):
                raise self._file.error(scanner.line, "invalid JSON: a comma is missing between two items.")

    def _unwrapped(self, record: _Record) -> list[_Record]:
        """A file that is one object may be a row, or may hold the rows."""
        line, length, value = record
        values = list(value.values()) if isinstance(value, dict) else []
        tables = [
            one
            for one in values
            if isinstance(one, list) and one and all(isinstance(row, dict) for row in one)
        ]
        if len(values) == len(tables) == 1:
            return [(line, length // len(tables[0]), row) for row in tables[0]]
        keys = [key for key in _ROW_KEYS if tables and value.get(key) is tables[0]]
        if keys and len(tables) == 1:
            if keys != ["data"]:
                self._file.warn(
                    f"its rows are those under {keys[0]!r}. To read it as one row, pass file_format='jsonl'."
                )
            return [(line, length // len(tables[0]), row) for row in tables[0]]
        if tables or (values and all(isinstance(one, list | dict) for one in values)):
            raise self._file.error(
                line,
                f"the file is one object, with the keys {list(value)[:5]}, and which of them hold the rows cannot be "
                "told. Parse it with json.load and load the list, or pass file_format='jsonl' to read it as one row.",
            )
        return [record]

    def drafts(self) -> Iterator[pa.RecordBatch]:
        self._builder = TableBuilder(SchemaRules(declared=self._declared))
        if undeclared := [path for path in self._json_paths if path[0] not in self._declared.names]:
            self._file.warn(warning_about(undeclared))
        lines: list[int] = []
        rows: list[dict[str, Any]] = []
        held, scanner, self._doubted_until = 0, _Scanner(self._file), 0
        for line, length, value in self._records(scanner):
            if not isinstance(value, dict):
                raise self._file.error(
                    line, f'a record must be an object such as {{"text": ...}}, not {value!r:.40}.'
                )
            lines.append(line)
            rows.append(value)
            if (held := held + length) >= CHUNK_CHARS or len(rows) >= CHUNK_ROWS:
                yield from (batches := self._convert(lines, rows))
                lines, rows, held = [], [], 0
                yield from self._more_like(batches[-1].schema, scanner)
        if rows:
            yield from self._convert(lines, rows)

    def _more_like(self, schema: pa.Schema, scanner: _Scanner) -> Iterator[pa.RecordBatch]:
        """The lines that follow, for as long as Arrow can read them."""
        if (
            len(self._declared)
            or self._json_paths
            or scanner.line < self._doubted_until
            or not is_plain(schema)
        ):
            return
        # A short line still takes room in every column.
        most = max(CHUNK_CELLS // max(sum(1 for _ in leaves_of(pa.struct(schema))), 1), CHUNK_ROWS)
        while True:
            data, count, length = scanner.lines_ahead(most)
            if not count or (found := read_lines(data, scanner.line, schema)) is None:
                self._doubted_until = scanner.line + count
                return
            self._builder.facts = self._builder.facts.merge(found[1])
            scanner.skip(count, length)
            yield found[0]

    def _convert(self, lines: list[int], rows: list[dict[str, Any]]) -> list[pa.RecordBatch]:
        keep_as_json(rows, self._json_paths)
        try:
            columns, first_rows = columns_of(rows)
            return self._builder.add(Rows(columns, len(rows), lines.__getitem__, first_rows))
        except UnstorableRow as error:
            self._start_over_if_mixed()
            raise self._file.error(
                lines[error.index], _in_lines(str(error)).partition(" Make the function")[0]
            ) from None
        except Conflict as conflict:
            if not isinstance(conflict, TooWide):
                self._start_over_if_mixed()
            raise InputError(
                f"{self._file.path}: {_in_lines(conflict.finding)} Make them agree in the file."
            ) from None

    def _start_over_if_mixed(self) -> None:
        """One more pass finds all such fields, however many there are."""
        if not self._has_looked_for_more:
            self._has_looked_for_more, kinds = True, Kinds()
            with contextlib.suppress(RecursionError):
                for _, _, value in self._records(_Scanner(self._file)):
                    kinds.see_value(value if isinstance(value, dict) else None)
                if found := set(kinds.mixed(pa.struct(self._declared))) - self._json_paths:
                    self._json_paths |= found
                    raise StartOver

    def schema(self) -> pa.Schema:
        schema = self._builder.rules.schema(self._builder.facts)
        return pa.schema(
            [field for field in schema if field.name in self._builder.facts.fields],
            schema.metadata if features_of(schema) else None,
        )

    def finish(self, draft: pa.RecordBatch, schema: pa.Schema) -> list[pa.RecordBatch]:
        return conform_in_pieces(draft, schema)


def _in_lines(message: str) -> str:
    """The builder was given line numbers where it expects rows."""
    return re.sub(r"\brow (\d+)", r"line \1", message)
