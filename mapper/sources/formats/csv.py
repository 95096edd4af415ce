"""CSV and TSV. Every cell is first kept as text, so that no guess about a type can cost a value."""

from collections.abc import Iterator

import pyarrow as pa

from ...values.buffers import make_batch
from ...values.casts import Inexact
from ...values.features import has_feature
from ...values.metadata import tagged_fields
from ..drafts import StartOver
from ..options import FileOptions
from ..text.cells import empty_as_null
from ..text.csv_heading import find_heading, stated_heading
from ..text.csv_records import BadQuoting, Dialect
from ..text.csv_rows import CsvRows
from ..text.csv_types import ColumnJudge
from ..text.file import TextFile


class CsvReader:
    def __init__(self, file: TextFile, text_format: str, options: FileOptions) -> None:
        self._file, delimiter = file, options.delimiter
        # A feature takes a cell's text, once the file has been read.
        tagged = tagged_fields(options.declared)
        self._declared = pa.schema(
            (one.name, pa.string()) if has_feature(tagged[one.name]) else one for one in options.declared
        )
        self._guesses = delimiter is None
        self._may_be_raw = self._guesses or text_format == "tsv"
        self._dialect = Dialect(delimiter or ("\t" if text_format == "tsv" else ","))

    def drafts(self) -> Iterator[pa.RecordBatch]:
        file, usual = self._file, self._dialect
        delimiter = usual.delimiter
        try:
            names = self._declared.names
            heading = find_heading(file, usual, names) if self._guesses else stated_heading(file, usual)
            delimiter, self._names = heading.dialect.delimiter, heading.names
            self._judges = [ColumnJudge(delimiter == ";") for _ in self._names]
            rows = CsvRows(file, heading, guesses=self._guesses, may_be_raw=self._may_be_raw)
            yield from map(self._draft, rows.blocks())
        except BadQuoting as error:
            # Many programs write tabs between raw values, quotes and all.
            if "\t" in (delimiter, usual.delimiter):
                self._dialect = Dialect(usual.delimiter, has_quotes=False)
                raise StartOver from None
            cause = 'a quoted value is not closed, or has a lone quote inside. Write such a quote as "".'
            raise file.error(error.line, cause) from None

    def _draft(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        *columns, lines = rows.columns
        columns = list(map(empty_as_null, columns))
        for judge, cells in zip(self._judges, columns, strict=True):
            judge.see(cells, lines)
        return pa.record_batch([*columns, lines], schema=rows.schema)

    def schema(self) -> pa.Schema:
        self._kept: list[int] = []
        fields, declared = [], {field.name: field for field in self._declared}
        for index, (name, judge) in enumerate(zip(self._names, self._judges, strict=True)):
            if not name and not judge.has_text and self._guesses:
                continue  # A spreadsheet's empty column.
            name = name or f"Unnamed: {index}"
            self._kept.append(index)
            fields.append(declared[name] if name in declared else self._judged(name, judge))
        return pa.schema(fields)

    def _judged(self, name: str, judge: ColumnJudge) -> pa.Field:
        if judge.example and judge.is_ambiguous and any(one.has_decimal_commas for one in self._judges):
            line, value = judge.example
            raise self._file.error(
                line,
                f"{value!r} in column {name!r} could have a decimal point or a thousands separator, as other "
                "columns have decimal commas. Declare it in schema=: a float for a point, or a string.",
            )
        if judge.stray_text:
            line, value = judge.stray_text
            self._file.warn(f"line {line}: {value!r:.60} is not a number, so column {name!r} is text.")
        if judge.has_doubtful_commas:
            self._file.warn(f"column {name!r} has commas between digits, and is text. Declare it in schema=.")
        return pa.field(name, judge.type)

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
