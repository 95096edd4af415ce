"""Cut a task's rows into chunks, without the large columns that the function has shown no interest in."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..errors import NotTheRowsFault
from ..sources.source import PIECE_BYTES, Source
from ..values.batches import SMALL_BATCH_BYTES, recut, size_of
from ..values.decode import decode, is_immutable
from ..values.formats import FormatOptions
from ..values.kinds import opens_files
from ..values.width import scale_for
from .keys import only
from .row import UnreadColumn
from .segment import OpenSegment, numbers_in
from .strands import Numbers

CHUNK_ROWS = 8192
CHUNK_BYTES = 2 * PIECE_BYTES
"""A source's pieces run a little over their size, and are not worth cutting again."""
MAX_NARROW_SHARE = 0.25
"""Of a chunk's bytes. To leave out less would not pay for opening the input anew."""


@dataclass
class Chunk:
    batch: pa.RecordBatch
    done: int
    """How many of the rows to run come before it."""
    numbers: Sequence[int]
    """Its rows' places in the input."""
    columns: dict[str, UnreadColumn]
    left_out: Set[str]
    """The input's columns that its batch lacks. They are fetched a value at a time."""
    is_too_narrow: bool = False
    """Set once one of those has been used."""
    rows: Any = None
    """What a runner makes its rows from, if not from `columns`."""


class Chunks:
    def __init__(self, source: Source, todo: Numbers, segment: OpenSegment) -> None:
        """`source` has the rows that `todo` numbers."""
        self._source, self._todo, self._segment, self._plan = source, todo, segment, segment.plan
        self._fields = segment.builder.rules.source_fields
        self._can_narrow = segment.leaves_out_passed and not (self._plan.overlaps or self._plan.as_datasets)
        self._left_out: set[str] = segment.context.payload.unused_columns if self._can_narrow else set()
        self._used: set[str] = set()

    def __iter__(self) -> Iterator[Chunk]:
        done, rows = 0, self._source.rows
        while done < rows:
            for chunk in self.between(done, rows, frozenset(self._left_out)):
                yield chunk
                last_row = self._segment.last_row if chunk.is_too_narrow else chunk.numbers[-1]
                done = bisect.bisect_right(self._todo, last_row)
                if chunk.is_too_narrow or (
                    self._can_narrow and not chunk.left_out and self._narrow(chunk.batch)
                ):
                    break

    def between(self, done: int, stop: int, left_out: Set[str] = frozenset()) -> Iterator[Chunk]:
        names = [name for name in self._fields if name not in left_out]
        source = only(self._source, names) if left_out else self._source
        for batch in recut(source.batches(done, stop), CHUNK_ROWS, int(CHUNK_BYTES * scale_for(len(names)))):
            numbers = numbers_in(self._todo, done, done + batch.num_rows)
            yield Chunk(batch, done, numbers, self._unread_columns(batch, names, done), left_out)
            done += batch.num_rows

    def widen(self, chunk: Chunk, used: Set[str]) -> None:
        chunk.is_too_narrow = True
        self._used |= used
        self._left_out -= used

    def _narrow(self, batch: pa.RecordBatch) -> bool:
        """Looks once a task."""
        self._can_narrow = False
        unused = self._segment.unused_columns() - self._used
        kept = [index for index, name in enumerate(self._fields) if name not in unused]
        size = size_of(batch)
        if is_worth := size > SMALL_BATCH_BYTES and size_of(batch.select(kept)) < MAX_NARROW_SHARE * size:
            self._left_out |= unused
        return is_worth

    def _unread_columns(self, batch: pa.RecordBatch, names: list[str], done: int) -> dict[str, UnreadColumn]:
        options, arrays, columns = self._plan.format_options, dict(zip(names, batch.columns, strict=True)), {}
        for name, field in self._fields.items():
            if name not in options.hidden:
                type_, format = field.type, options.format_of(name, self._plan.format)
                if name in arrays:
                    decoder = functools.partial(_decoded, arrays[name], type_, format, options)
                else:
                    value_at = functools.partial(_fetched, self._source, name, done)
                    decoder = functools.partial(_DecodedOnDemand, value_at, type_, format, options)
                reading = self._segment.notebook.seen.reading(name, decoder)
                columns[name] = UnreadColumn(reading, is_immutable(type_, format), format, opens_files(type_))
        return columns


def _fetched(source: Source, name: str, done: int, index: int) -> pa.Array:
    try:
        batch, offset = source.locate(done + index)
    except Exception as error:
        raise NotTheRowsFault(error) from None
    return batch.column(name).slice(offset, 1)


def _decoded(array: pa.Array, type_: pa.DataType, format: str, options: FormatOptions) -> Any:
    try:
        return options.typed(decode(array, type_, format), format)
    except (ValueError, OverflowError, pa.ArrowException):
        # Python cannot hold one of the values. Only the row that reads that one should fail.
        return _DecodedOnDemand(lambda index: array.slice(index, 1), type_, format, options)


@dataclass
class _DecodedOnDemand:
    value_at: Callable[[int], pa.Array]
    type: pa.DataType
    format: str
    options: FormatOptions
    _last: tuple[int, Any] = (-1, None)
    """A value that was handed out is compared with this very one."""

    def __getitem__(self, index: int) -> Any:
        if (last := self._last)[0] != index:
            value = decode(self.value_at(index), self.type, self.format)[0]
            last = self._last = index, self.options.typed(value, self.format)
        return last[1]
