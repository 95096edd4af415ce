"""A dataset's size, columns and first rows, as text and as HTML."""

from __future__ import annotations

import html
import reprlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import MapperError
from ..messages import count_text, printable
from ..sources.source import Source
from ..values import tensors
from ..values.decode import decode
from ..values.images import StoredImage
from ..values.json_values import StoredJson
from ..values.kinds import ARRAY, IMAGE, JSON, LIST, STRUCT, item_field, kind_of
from ..values.metadata import tagged_fields

SHOWN_ROWS = 3
SHOWN_COLUMNS = 30
MAX_CELL_CHARS = 40


class _Brief(reprlib.Repr):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.maxstring = self.maxother = limit
        self.maxlevel = 3

    def repr_ndarray(self, array: Any, level: int) -> str:
        return f"{array.dtype}{list(np.shape(array))}"

    def repr_StoredImage(self, image: StoredImage, level: int) -> str:
        return f"image of {len(image.data):,} bytes" if image.data else f"image at {image.path!r}"

    def repr_StoredJson(self, value: StoredJson, level: int) -> str:
        return value.text[: 2 * MAX_CELL_CHARS]

    def repr_bytes(self, data: bytes, level: int) -> str:
        return repr(data[:MAX_CELL_CHARS])


def describe_type(type_: pa.DataType) -> str:
    kind = kind_of(type_)
    if kind == ARRAY:
        shape = tensors.fixed_shape_of(type_) or ["?"] * tensors.rank_of(type_)
        return f"array<{tensors.dtype_name_of(type_)}, {' x '.join(map(str, shape))}>"
    if kind == LIST and (pa.types.is_list(type_) or pa.types.is_large_list(type_)):
        return f"list<{describe_type(item_field(type_).type)}>"
    if kind == STRUCT:
        return f"struct<{', '.join(f'{field.name}: {describe_type(field.type)}' for field in type_)}>"
    return kind if kind in (IMAGE, JSON) else str(type_)


class Glance(NamedTuple):
    title: str
    columns: list[tuple[str, str, list[str]]]
    """The name, the type and the first values of each."""
    note: str

    @classmethod
    def of(cls, source: Source, format: str, total: int | None = None) -> Glance:
        """`total` is the number of rows, if `source` has only the first."""
        rows = source.rows if total is None else total
        fields = list(tagged_fields(source.schema).values())
        title = f"Dataset: {count_text(rows, 'row')}, {count_text(len(fields), 'column')}"
        title += f", format {format!r}" if format != "python" else ""
        note = (
            f"... and {count_text(len(fields) - SHOWN_COLUMNS, 'more column')}"
            if fields[SHOWN_COLUMNS:]
            else ""
        )
        try:
            batches = list(source.batches(0, min(SHOWN_ROWS, source.rows)))
        except MapperError as error:  # A repr that raises would hide the very thing being debugged.
            batches, note = [], printable(f"rows unreadable: {error}")
        columns = [
            (cell_text(field.name), cell_text(describe_type(field.type), 80), value_texts(batches, field))
            for field in fields[:SHOWN_COLUMNS]
        ]
        return cls(title, columns, note)

    def text(self) -> str:
        name_width, type_width = (max((len(one[i]) for one in self.columns), default=0) for i in (0, 1))
        lines = [
            f"  {name:{name_width}}  {type_:{min(type_width, MAX_CELL_CHARS)}}  {', '.join(values)}".rstrip()
            for name, type_, values in self.columns
        ]
        return "\n".join([self.title, *lines, *([f"  {self.note}"] if self.note else [])])

    def html(self) -> str:
        head = "".join(
            f"<th>{html.escape(name)}<br><small>{html.escape(type_)}</small></th>"
            for name, type_, _ in self.columns
        )
        rows = zip(*(values for _, _, values in self.columns), strict=True)
        body = "".join(f"<tr>{''.join(f'<td>{html.escape(cell)}</td>' for cell in row)}</tr>" for row in rows)
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        # The classes stop a notebook from reading the text between two dollar signs as a formula.
        content = f"<p>{html.escape(self.title)}</p>{table}{html.escape(self.note)}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def value_texts(batches: list[pa.RecordBatch], field: pa.Field, limit: int = MAX_CELL_CHARS) -> list[str]:
    brief = _Brief(limit)
    try:
        values = [value for batch in batches for value in decode(batch[field.name], field.type, "python")]
    except (ValueError, OverflowError, pa.ArrowException):  # Python has no value for it.
        return ["?"] * sum(batch.num_rows for batch in batches)
    return [cell_text(brief.repr(value), limit) for value in values]


def cell_text(text: str, limit: int = MAX_CELL_CHARS) -> str:
    text = printable(text)
    return text if len(text) <= limit else text[: limit - 3] + "..."
