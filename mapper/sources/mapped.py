"""Shards that a Hugging Face dataset maps in place, though that library itself reads only streams."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from ..datasets_private import Replay
from ..errors import MapperError
from ..fs.paths import stamp_of
from ..stored import stored
from ..values.kinds import schema_from_bytes, schema_to_bytes
from .formats.arrow import inspect_file, inspect_stream
from .fragments import of_files
from .source import Source
from .views.beside import set_beside
from .views.columns import cast
from .views.rows import Selection


def open_stream(path: str) -> Source:
    """With none of its types read as ours."""
    schema, file = inspect_stream(stamp_of(path))
    return of_files(schema, [file])


def open_shards(paths: Iterable[str]) -> list[Source]:
    """Likewise: one source for each run of files that share a schema."""
    opened = (inspect_file(stamp_of(path)) for path in paths)
    runs = (list(run) for _, run in itertools.groupby(opened, lambda one: schema_to_bytes(one[0])))
    return [of_files(run[0][0], [file for _, file in run]) for run in runs]


def _in_place(rows: Source) -> Iterator[pa.RecordBatch]:
    """A selection would gather short runs."""
    if not isinstance(rows, Selection) or isinstance(rows.indices, range):
        return rows.batches(0, rows.rows)
    runs = np.split(rows.indices, np.flatnonzero(np.diff(rows.indices) != 1) + 1)
    return (batch for run in runs for batch in rows.inner.batches(int(run[0]), int(run[-1]) + 1))


@stored
class MappedRows:
    """The argument of the first step that a table replays on its file, by which it drops that file's rows for these.

    So the table is of the library's own class, and all that it goes through still pickles as paths.
    """

    def __init__(self, groups: Sequence[Source], schema: pa.Schema, origin: Source | None) -> None:
        """`groups` lie side by side. `origin` has the same rows, under a name that later jobs know."""
        self._groups, self._schema, self._origin = list(groups), schema_to_bytes(schema), origin

    @classmethod
    def of(cls, replays: Sequence[Replay]) -> MappedRows | None:
        first = next(iter(replays[0][1]), None) if replays else None
        return first if isinstance(first, cls) else None

    def replay(self) -> Replay:
        return "from_batches", (self, schema_from_bytes(self._schema)), {}

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        columns: dict[str, pa.ChunkedArray] = {}
        for group in self._groups:
            table = pa.Table.from_batches(_in_place(group), group.schema)
            columns.update(zip(table.column_names, table.columns, strict=True))
        schema = schema_from_bytes(self._schema)
        yield from (
            pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema).to_batches()
        )

    def source(self) -> Source:
        """Raises if the files are gone."""
        if self._origin is not None:
            with contextlib.suppress(MapperError):
                self._origin.check()
                return self._origin
        (links := cast(set_beside(self._groups), schema_from_bytes(self._schema))).check()
        return links

    def __deepcopy__(self, memo: object) -> MappedRows:
        return self
