"""A source made of fragments end to end, of which a bounded number stay open."""

from __future__ import annotations

import bisect
import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from ..values.batches import coalesce, rows_within
from .fragment import Fragment
from .source import PIECE_BYTES, Source

MAX_OPEN_FRAGMENTS = 16
RELEASE_BYTES = 16 << 20
PAGE_CLUSTER_BYTES = 1 << 18
"""About what the kernel maps in when one value is touched."""


class FragmentSource(Source):
    def __init__(
        self,
        schema: pa.Schema,
        fragments: Sequence[Fragment],
        description: dict[str, Any],
        span: range | None = None,
    ) -> None:
        self.schema = schema
        self._fragments = list(fragments)
        self._description = description
        self._starts = [0, *itertools.accumulate(fragment.rows for fragment in fragments)]
        self._span = range(self._starts[-1]) if span is None else span
        self.rows = len(self._span)
        self._cursors = _OpenCursors()

    @property
    def size(self) -> int:
        return sum(fragment.size for fragment in self._fragments)

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        row, stop = self._span.start + start, self._span.start + stop
        while row < stop:
            index = bisect.bisect_right(self._starts, row) - 1
            piece = self._cursors.read(self._fragments[index], row - self._starts[index], stop - row)
            row += piece.num_rows
            yield piece

    def take(self, indices: Sequence[int]) -> list[pa.RecordBatch]:
        # In row order, so that no fragment is opened, and no Parquet row group decoded, twice.
        rows = {index: next(self.batches(index, index + 1)) for index in sorted(set(indices))}
        return coalesce([rows[index] for index in indices])

    def window(self, start: int, stop: int) -> Source:
        span = self._span[start:stop]
        first = bisect.bisect_right(self._starts, span.start) - 1
        fragments = self._fragments[first : bisect.bisect_left(self._starts, span.stop)]
        skipped = self._starts[first]
        return FragmentSource(self.schema, fragments, {}, range(span.start - skipped, span.stop - skipped))

    def describe(self) -> dict[str, Any]:
        return self._description

    def check(self) -> None:
        for fragment in self._fragments:
            fragment.check()

    def paths(self) -> list[str]:
        return [fragment.path for fragment in self._fragments if fragment.path]


class _Cursor:
    """Reads one fragment. Moving forward goes on from the batch in hand; moving back seeks."""

    def __init__(self, fragment: Fragment) -> None:
        self.fragment = fragment
        self.reader = fragment.open()
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._batch: pa.RecordBatch = None
        self._start = self._stop = 0

    def read(self, row: int, max_rows: int) -> pa.RecordBatch:
        if not self._start <= row < self._stop:
            self._move_to(row)
        rest = self._batch.slice(row - self._start)
        return rest.slice(0, rows_within(rest, max_rows, PIECE_BYTES) if max_rows > 1 else 1)

    def _move_to(self, row: int) -> None:
        seek_rows = self.reader.seek_rows
        seek_index = bisect.bisect_right(seek_rows, row) - 1
        # Taken out of hand, so that after an error or a Ctrl-C the next read starts clean.
        batches, stop = self._batches, self._stop
        self._batches, self._batch, self._start, self._stop = None, None, 0, 0
        if batches is None or not seek_rows[seek_index] <= stop <= row:
            batches, stop = self.reader.batches(seek_index), seek_rows[seek_index]
        for batch in batches:
            stop += batch.num_rows
            if row < stop:
                batch.validate()
                self._batches, self._batch, self._start, self._stop = (
                    batches,
                    batch,
                    stop - batch.num_rows,
                    stop,
                )
                return
            self.reader.release_pages()
        raise pa.ArrowInvalid(f"it ends after {stop:,} of its {self.fragment.rows:,} rows")


class _OpenCursors:
    def __init__(self) -> None:
        self._cursors: OrderedDict[int, _Cursor] = OrderedDict()
        self._touched_bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _OpenCursors, ()

    def read(self, fragment: Fragment, row: int, max_rows: int) -> pa.RecordBatch:
        with self._lock, fragment.reading():
            cursor = self._cursors.pop(id(fragment), None)
            # Every time: touching a mapped file that has been cut short would be a SIGBUS.
            fragment.check(is_open=cursor is not None)
            cursor = self._cursors[id(fragment)] = cursor or _Cursor(fragment)
            if len(self._cursors) > MAX_OPEN_FRAGMENTS:
                self._cursors.popitem(last=False)[1].reader.release_pages()
            if self._touched_bytes > RELEASE_BYTES:
                self._touched_bytes = 0
                for one in self._cursors.values():
                    one.reader.release_pages()
            piece = cursor.read(row, max_rows)
            self._touched_bytes += PAGE_CLUSTER_BYTES + piece.num_rows * fragment.size // fragment.rows
            return piece
