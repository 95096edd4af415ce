"""The dataset that `load` and every job return."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import Failure, OptionError, suggest
from ..sources.source import Source
from ..sources.views import Projection
from ..values.batches import cut
from .column import Column
from .formats import TABLE_FORMATS, Format, Formatter, checked_format
from .preview import Preview

DECODED_ROWS = 1024
DECODED_BYTES = 1 << 20


class Dataset:
    """Rows on disk or in memory, read on demand. Get one from `mapper.load` or from a `Pool`.

    A dataset never changes: it gives the rows that it was opened with, or raises.
    """

    def __init__(
        self,
        source: Source,
        format: Format = "python",
        path: Path | None = None,
        failures: Sequence[Failure] = (),
    ) -> None:
        self._source = source
        self._format = format
        self._path = path
        self._failures = tuple(failures)
        self._formatter = Formatter(source.schema, format)

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema."""
        return self._source.schema

    @property
    def column_names(self) -> list[str]:
        """The columns' names, in order."""
        return list(self.schema.names)

    @property
    def path(self) -> Path | None:
        """The folder or file that the dataset is the whole of. None for a view, or for data in memory."""
        return self._path

    @property
    def failures(self) -> list[Failure]:
        """The input rows that `on_error="skip"` left out, in row order."""
        return list(self._failures)

    def __len__(self) -> int:
        return self._source.rows

    def __getitem__(self, key: int | slice | str | Iterable[int]) -> Any:
        """A row for an index, a dict of columns for a slice or a list of indices, a lazy column for a name."""
        if isinstance(key, str):
            if key not in self.column_names:
                raise KeyError(f"there is no column {key!r}. {suggest(key, self.column_names)}")
            return Column(self.select_columns([key]), key)
        if isinstance(key, slice):
            rows = range(len(self))[key]
            if rows.step == 1:
                return self._formatter.table(self._source.table(rows.start, max(rows.start, rows.stop)))
            key = rows
        if isinstance(key, Iterable) and getattr(key, "ndim", None) != 0:
            batches = self._source.take([self._checked_index(index) for index in key])
            return self._formatter.table(pa.Table.from_batches(batches, self.schema))
        index = self._checked_index(key)
        return next(self._formatter.rows(next(self._source.batches(index, index + 1))))

    def _checked_index(self, key: Any) -> int:
        if isinstance(key, bool | np.bool_) or str(getattr(key, "dtype", "")).endswith("bool"):
            raise TypeError("a dataset takes row numbers, not a mask: use np.flatnonzero(mask)")
        try:
            index = operator.index(key)
        except TypeError:
            raise TypeError(f"a dataset takes row numbers, a slice or a column's name, not {key!r}") from None
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no row {index} in a dataset of {len(self):,} rows")
        return index % len(self)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._pieces():
            yield from self._formatter.rows(batch)

    def iter(self, batch_size: int) -> Iterator[Any]:
        """The rows in batches, each as `dataset[a:b]` gives it. The last may be shorter."""
        if isinstance(batch_size, bool) or not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise OptionError(f"batch_size must be a whole number of at least 1, not {batch_size!r}")
        return (self[start : start + batch_size] for start in range(0, len(self), batch_size))

    def _pieces(self) -> Iterator[pa.RecordBatch]:
        for batch in self._source.batches(0, len(self)):
            yield from cut(batch, DECODED_ROWS, DECODED_BYTES)

    def _values(self, name: str) -> Iterator[Any]:
        for batch in self._pieces():
            if self._format in TABLE_FORMATS:
                yield from self._formatter.table(pa.Table.from_batches([batch]))[name]
            else:
                yield from self._formatter.values(name, batch[name])

    def with_format(self, format: Format | None) -> Dataset:
        """The same rows, given as `"python"` (or None), `"numpy"`, `"torch"`, `"arrow"` or `"pandas"`."""
        return Dataset(self._source, checked_format(format), failures=self._failures)

    def select_columns(self, names: str | Sequence[str]) -> Dataset:
        """A view of these columns, in this order."""
        names = [names] if isinstance(names, str) else list(names)
        return Dataset(Projection(self._source, {name: name for name in names}), self._format)

    def to_arrow(self) -> pa.Table:
        """All the rows as a table. Over Arrow files and results it copies nothing."""
        return pa.Table.from_batches(self._source.batches(0, len(self)), self.schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._source, self._format, self._path, self._failures)

    def __repr__(self) -> str:
        return Preview.of(self._source, self._format).text()

    def _repr_html_(self) -> str:
        return Preview.of(self._source, self._format).html()
