"""CSV and TSV. Every cell is first kept as text, so that no guess about a type can cost a value."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import warn
from ...values.buffers import make_batch
from ...values.casts import Inexact
from .convert import StartOver
from .csv_layout import BadQuoting, find_layout, is_blank, records
from .csv_types import ColumnJudge
from .decoding import TextFile

CHUNK_CHARS = 2 << 20
CHUNK_CELLS = 200_000


class CsvReader:
    def __init__(self, file: TextFile, text_format: str, declared: pa.Schema) -> None:
        self._file = file
        self._declared = declared
        self._usual_delimiter = "\t" if text_format == "tsv" else ","
        self._has_quotes = True

    def drafts(self) -> Iterator[pa.RecordBatch]:
        layout = self._layout = find_layout(
            self._file, self._usual_delimiter, self._has_quotes, self._declared.names
        )
        self._judges = [ColumnJudge(layout.dialect.delimiter == ";") for _ in layout.names]
        lines: list[int] = []
        rows: list[list[str]] = []
        held = 0
        try:
            for line, cells in self._rows():
                lines.append(line)
                rows.append(cells)
                if (held := held + sum(map(len, cells))) >= CHUNK_CHARS or len(rows) * len(
                    cells
                ) >= CHUNK_CELLS:
                    yield self._draft(lines, rows)
                    lines, rows, held = [], [], 0
        except BadQuoting as error:
            if self._has_quotes and "\t" in (layout.dialect.delimiter, self._usual_delimiter):
                self._has_quotes = False  # Many programs write tabs between raw values, quotes and all.
                raise StartOver from None
            raise self._file.error(
                error.line,
                'a quoted value is not closed, or has a lone quote inside. Write such a quote as "".',
            ) from None
        if rows:
            yield self._draft(lines, rows)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        layout, width = self._layout, len(self._layout.names)
        named_width = max((index + 1 for index, name in enumerate(layout.names) if name), default=0)
        last_name = layout.names[-1] if width > 1 else None
        for line, cells in records(self._file, layout.dialect):
            # With one column, `""` is a row that has no value, and an empty line is no row.
            if line <= layout.header_line or (
                not (cells and cells[0].strip()) and is_blank(cells) and (width > 1 or not cells)
            ):
                continue
            if len(cells) != width:
                if len(cells) < named_width or not is_blank(cells[width:]):
                    raise self._file.error(
                        line,
                        f"it has {len(cells)} cells, but the header at line {layout.header_line} has {width}. "
                        f"Quote values that contain {layout.dialect.delimiter!r}, and remove lines that are not data.",
                    )
                cells = (cells + [""] * width)[:width]
            if (
                cells[-1].strip() == last_name
                and [cell.strip().lstrip("\ufeff") for cell in cells] == layout.names
            ):
                continue  # The header again, where files were joined.
            yield line, cells

    def _draft(self, lines: list[int], rows: list[list[str]]) -> pa.RecordBatch:
        columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
        columns = [pc.if_else(pc.equal(cells, ""), None, cells) for cells in columns]
        for judge, cells in zip(self._judges, columns, strict=True):
            judge.see(cells, lines)
        return pa.record_batch([*columns, pa.array(lines)], names=list(map(str, range(len(columns) + 1))))

    def schema(self) -> pa.Schema:
        self._kept: list[int] = []
        fields = []
        for index, (name, judge) in enumerate(zip(self._layout.names, self._judges, strict=True)):
            if not name and not judge.has_text:
                continue  # A spreadsheet's empty column.
            name = name or f"Unnamed: {index}"
            is_declared = name in self._declared.names
            if (
                judge.example
                and judge.is_ambiguous
                and not is_declared
                and any(one.has_decimal_commas for one in self._judges)
            ):
                line, value = judge.example
                raise self._file.error(
                    line,
                    f"{value!r} in column {name!r} could have a decimal point or a thousands separator, as other "
                    "columns have decimal commas. Declare it in schema=: a float for a point, or a string.",
                )
            if judge.stray_text and not is_declared:
                line, value = judge.stray_text
                warn(
                    f"{self._file.path}, line {line}: {value!r:.60} is not a number, so column {name!r} is text."
                )
            if judge.has_doubtful_commas and not is_declared:
                warn(
                    f"{self._file.path}: column {name!r} has commas between digits, and is text. Declare it in schema=."
                )
            self._kept.append(index)
            fields.append(self._declared.field(name) if is_declared else pa.field(name, judge.type))
        return pa.schema(fields)

    def finish(self, draft: pa.RecordBatch, schema: pa.Schema) -> list[pa.RecordBatch]:
        columns = [
            self._convert(draft, index, field) for index, field in zip(self._kept, schema, strict=True)
        ]
        return [make_batch(schema, draft.num_rows, columns)]

    def _convert(self, draft: pa.RecordBatch, index: int, field: pa.Field) -> pa.Array:
        try:
            column = self._judges[index].convert(draft.column(index), field.type)
            if field.nullable or not column.null_count:
                return column
        except Inexact:
            pass
        if draft.num_rows > 1:  # Halve the rows to find the line.
            for half in (draft[: draft.num_rows // 2], draft[draft.num_rows // 2 :]):
                self._convert(half, index, field)
        value, line = draft.column(index)[0].as_py(), draft.columns[-1][0].as_py()
        raise self._file.error(
            line, f"{value!r:.60} in column {field.name!r} is not a {field.type}. Correct it, or schema=."
        )
