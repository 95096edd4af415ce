"""Some rows as a table: of text in a terminal, and with their media in a notebook."""

from __future__ import annotations

import html
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import Failure, MapperError
from ..messages import count_text, printable
from ..progress.meter import is_in_notebook
from ..sources.source import Source
from ..values.metadata import tagged_fields
from .cells import MAX_CELL_CHARS, Cell, cell_text, cells_of, describe_type

SHOWN_COLUMNS = 30
SHOWN_FAILURES = 8
MAX_MESSAGE_CHARS = 160


class Sheet(NamedTuple):
    title: str
    columns: list[tuple[str, str, list[Cell]]]
    """The name, the type and the values of each."""
    note: str

    @classmethod
    def of(cls, title: str, source: Source, rows: Sequence[int]) -> Sheet:
        fields = list(tagged_fields(source.schema).values())
        note = f"... and {count_text(more, 'more column')}" if (more := len(fields[SHOWN_COLUMNS:])) else ""
        try:
            is_start = isinstance(rows, range)
            batches = (
                list(source.batches(0, len(rows))) if is_start else source.take(np.array(rows, np.int64))
            )
        except MapperError as error:  # A repr that raises would hide the very thing being debugged.
            batches, note = [], printable(f"rows unreadable: {error}")
        return cls(title, [_column(batches, field) for field in fields[:SHOWN_COLUMNS]], note)

    @classmethod
    def of_first(cls, source: Source, format: str, count: int, total: int | None = None) -> Sheet:
        """`total` is the number of rows, if `source` has only the first."""
        rows = count_text(source.rows if total is None else total, "row")
        title = f"Dataset: {rows}, {count_text(len(source.schema), 'column')}"
        title += f", format {format!r}" if format != "python" else ""
        return cls.of(title, source, range(min(count, source.rows)))

    def by_column(self) -> str:
        """A line for each column."""
        name_width, type_width = (max((len(one[i]) for one in self.columns), default=0) for i in (0, 1))
        lines = [
            f"  {name:{name_width}}  {type_:{min(type_width, MAX_CELL_CHARS)}}  {', '.join(one.text for one in cells)}"
            for name, type_, cells in self.columns
        ]
        return self._framed(lines)

    def __repr__(self) -> str:
        texts = ([name, *(cell.text for cell in cells)] for name, _, cells in self.columns)
        return self._framed(aligned(list(zip(*texts, strict=False))))

    def _framed(self, lines: list[str]) -> str:
        return "\n".join([self.title, *map(str.rstrip, lines), *[f"  {self.note}"] * bool(self.note)])

    def _repr_html_(self) -> str:
        head = "".join(
            f"<th>{html.escape(name)}<br><small>{html.escape(type_)}</small></th>"
            for name, type_, _ in self.columns
        )
        rows = zip(*(cells for _, _, cells in self.columns), strict=False)
        body = "".join(f"<tr>{''.join(f'<td>{cell.html()}</td>' for cell in row)}</tr>" for row in rows)
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        return without_formulas(f"<p>{html.escape(self.title)}</p>{table}{html.escape(self.note)}")

    def show(self) -> None:
        if is_in_notebook():
            sys.modules["IPython"].display.display(self)
        else:
            print(repr(self))


def _column(batches: list[pa.RecordBatch], field: pa.Field) -> tuple[str, str, list[Cell]]:
    return cell_text(field.name), cell_text(describe_type(field.type), 80), cells_of(batches, field)


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    padded = (zip(line, widths, strict=True) for line in table)
    return [
        "".join(f"  {cell}{' ' * (width - cell_len(cell))}" for cell, width in line).rstrip()
        for line in padded
    ]


def without_formulas(content: str) -> str:
    """The classes stop a notebook from reading the text between two dollar signs as one."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


class Failures(list[Failure]):
    """A list that shows the rows' inputs beside what went wrong."""

    def __init__(self, failures: Sequence[Failure], open_input: Callable[[], Source] | None) -> None:
        super().__init__(failures)
        self._open_input = open_input

    def _sheet(self) -> Sheet:
        shown, title = self[:SHOWN_FAILURES], count_text(len(self), "failed row")
        title += f", of which these are the first {len(shown)}" * (len(shown) < len(self))
        own = [
            ("row", "", [Cell(str(one.row)) for one in shown]),
            ("failure", "", [Cell(cell_text(one.message, MAX_MESSAGE_CHARS)) for one in shown]),
        ]
        try:
            inputs = self._open_input and Sheet.of(title, self._open_input(), [one.row for one in shown])
        except (MapperError, OSError):
            inputs = None
        if not inputs or not any(cells for _, _, cells in inputs.columns):
            return Sheet(title, own, "Their input is no longer at hand. Run the same call again to see it.")
        return inputs._replace(columns=[*own, *inputs.columns])

    def __repr__(self) -> str:
        return repr(self._sheet()) if self else "[]"

    def _repr_html_(self) -> str | None:
        return self._sheet()._repr_html_() if self else None

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)
