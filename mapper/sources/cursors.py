"""The fragments that this process has open. Their number, and the pages that they hold, stay bounded."""

from __future__ import annotations

import bisect
import contextlib
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

import pyarrow as pa

from ..fs.mapping import Mapped, mapped_resident_bytes
from .fragment import Fragment, Reader
from .peek import Places, places_of, read_row

MAX_OPEN = 512
MAX_OPEN_DECODERS = 4
MAX_REMEMBERED_ARRAYS = 50_000
RESIDENT_BYTES = 64 << 20
RESIDENT_BYTES_AT_RANDOM = 24 << 20
"""Less, since gathered rows take memory too."""
LOOKS = 4
"""At the resident memory, for each time that so much may have been touched."""
MAX_TOUCH_BYTES = 4 << 20
FAULT_BYTES = 1 << 20
"""Roughly the most that the kernel maps in when one row is touched."""
WASTED_PASSES = 3
MIN_WASTED_BYTES = 64 << 20


class Cursor:
    """Reads one fragment. Moving forward goes on from the batch in hand; moving back seeks."""

    def __init__(self, fragment: Fragment) -> None:
        self.fragment = fragment
        self.reader: Reader = fragment.open()
        self.decoded_rows = 0
        self.remembered: dict[int, pa.RecordBatch] = {}
        """Batches that are mere views of the file, by seek index: parsing one costs more than a row."""
        self.places: dict[int, Places] = {}
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._batch: pa.RecordBatch = None
        self._start = self._stop = 0

    def taken_over_by(self, fragment: Fragment) -> Cursor | None:
        if fragment != self.fragment:
            return None
        self.fragment = fragment
        return self

    def locate(self, row: int, remembers: bool = True) -> tuple[pa.RecordBatch, int]:
        """The batch that holds a row, and the row's place in it."""
        if not self._start <= row < self._stop:
            seek_rows = self.reader.seek_rows
            index = bisect.bisect_right(seek_rows, row) - 1
            if (batch := self.remembered.get(index)) is not None:
                return batch, row - seek_rows[index]
            self._move_to(row, index, remembers)
        return self._batch, row - self._start

    def peek(self, row: int) -> list[Any] | None:
        """The row's values, if its batch has been jumped to before. Leaves the cursor where it is."""
        seek_rows, file = self.reader.seek_rows, self.reader.mapped
        index = bisect.bisect_right(seek_rows, row) - 1
        if file is None or (batch := self.remembered.get(index)) is None:
            return None
        if (places := self.places.get(index)) is None:
            # From here on, it is enough that the file is still the one that was mapped.
            self.fragment.check(is_open=True)
            places = self.places[index] = places_of(batch, file) if file.path == self.fragment.path else ()
        return read_row(file, places, row - seek_rows[index]) if places else None

    def _move_to(self, row: int, index: int, remembers: bool) -> None:
        seek_rows = self.reader.seek_rows
        # Taken out of hand, so that after an error or a Ctrl-C the next read starts clean.
        batches, stop = self._batches, self._stop
        self._batches, self._batch, self._start, self._stop = None, None, 0, 0
        is_jump = batches is None or not seek_rows[index] <= stop <= row
        if batches is None or is_jump:
            batches, stop = self.reader.batches(index), seek_rows[index]
        for batch in batches:
            start, stop = stop, stop + batch.num_rows
            self.decoded_rows += batch.num_rows * self.reader.decodes
            if row < stop:
                batch.validate()
                self._batches, self._batch, self._start, self._stop = batches, batch, start, stop
                if (
                    is_jump
                    and remembers
                    and not self.reader.decodes
                    and list(seek_rows[index : index + 2]) == [start, stop]
                ):
                    self.remembered[index] = batch
                return
            self.reader.release_pages()
        raise pa.ArrowInvalid(f"it ends after {stop:,} of its {self.fragment.rows:,} rows")


class _OpenCursors:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer may call `close_all` from within `read`.
        self._views: OrderedDict[Hashable, Cursor] = OrderedDict()
        self._decoders: OrderedDict[Hashable, Cursor] = OrderedDict()
        self._touched: set[Reader] = set()
        self._touched_bytes = self._resident_floor = self._remembered_arrays = 0
        self._wasted_rows: Counter[str] = Counter()

    def read(self, owner: str, fragment: Fragment, row: int, wanted_rows: int) -> tuple[pa.RecordBatch, int]:
        """As `Cursor.locate`. Each owner has its own cursors, so that two readers do not drag one about."""
        return self._locate(owner, fragment, row, wanted_rows, remembers=True)[1:]

    def block(self, owner: str, fragment: Fragment, row: int) -> tuple[pa.RecordBatch, Mapped | None]:
        """The batch that holds a row, for one look, and its file."""
        reader, batch, _ = self._locate(owner, fragment, row, 1, remembers=False)
        return batch, reader.mapped

    def reader(self, owner: str, fragment: Fragment) -> Reader:
        cursor = self._borrow(key := (owner, fragment.path), fragment, RESIDENT_BYTES_AT_RANDOM)
        with self._lock:
            self._touch(cursor, 0)
            self._keep(key, cursor)
        return cursor.reader

    def _borrow(self, key: Hashable, fragment: Fragment, resident_bytes: int) -> Cursor:
        with self._lock:
            # Out of the table while in use: another thread then opens its own.
            cursor = self._views.pop(key, None) or self._decoders.pop(key, None)
            if self._touched_bytes > resident_bytes // LOOKS:
                self._release_if_grown(resident_bytes)
        if cursor is not None and cursor.fragment is not fragment:
            # The path may by now be another file's, or be wanted for other columns.
            cursor = cursor.taken_over_by(fragment)
        try:
            # Every time: touching a mapped file that has been cut short would be a SIGBUS.
            fragment.check(is_open=cursor is not None)
            return cursor or Cursor(fragment)
        except (pa.ArrowException, OSError) as error:
            raise fragment.explain(error) from error

    def _locate(
        self, owner: str, fragment: Fragment, row: int, wanted_rows: int, remembers: bool
    ) -> tuple[Reader, pa.RecordBatch, int]:
        resident_bytes = RESIDENT_BYTES if wanted_rows > 1 else RESIDENT_BYTES_AT_RANDOM
        cursor = self._borrow(key := (owner, fragment.path), fragment, resident_bytes)
        known = len(cursor.remembered)
        try:
            batch, offset = cursor.locate(row, remembers)
        except (pa.ArrowException, OSError) as error:
            raise fragment.explain(error) from error
        used_rows = min(wanted_rows, batch.num_rows - offset)
        if cursor.reader.decodes and self._is_thrashing(cursor, used_rows) and fragment.unpack():
            return cursor.reader, batch, offset  # The next read opens the unpacked copy.
        with self._lock:
            self._remembered_arrays += (len(cursor.remembered) - known) * batch.num_columns
            self._touch(cursor, min(batch.get_total_buffer_size(), MAX_TOUCH_BYTES))
            self._keep(key, cursor)
        return cursor.reader, batch, offset

    def _touch(self, cursor: Cursor, size: int) -> None:
        self._touched.add(cursor.reader)
        self._touched_bytes += max(FAULT_BYTES, size)

    def peek(self, owner: str, fragment: Fragment, row: int) -> list[Any] | None:
        cursor = self._views.get((owner, fragment.path))
        try:
            return cursor.peek(row) if cursor is not None and cursor.fragment is fragment else None
        except OSError as error:
            raise fragment.explain(error) from error

    def _is_thrashing(self, cursor: Cursor, used_rows: int) -> bool:
        """Whether reading out of order has cost several times what unpacking the file once would."""
        fragment = cursor.fragment
        wasted = self._wasted_rows[fragment.path] = (
            max(self._wasted_rows[fragment.path] - used_rows, 0) + cursor.decoded_rows
        )
        cursor.decoded_rows = 0
        if (
            wasted <= WASTED_PASSES * fragment.rows
            or wasted * fragment.size < MIN_WASTED_BYTES * fragment.rows
        ):
            return False
        del self._wasted_rows[fragment.path]
        return True

    def _keep(self, key: Hashable, cursor: Cursor) -> None:
        table, limit = (
            (self._decoders, MAX_OPEN_DECODERS) if cursor.reader.decodes else (self._views, MAX_OPEN)
        )
        table[key] = cursor
        if len(table) > limit:
            self._close(table.popitem(last=False)[1])
        if self._remembered_arrays > MAX_REMEMBERED_ARRAYS:
            self._remembered_arrays = 0
            for one in list(self._views.values()):
                one.remembered.clear()
                one.places.clear()

    def _close(self, cursor: Cursor) -> None:
        self._touched.discard(cursor.reader)
        cursor.reader.release_pages()

    def _release_if_grown(self, allowed: int) -> None:
        self._touched_bytes = 0
        resident = mapped_resident_bytes()
        if resident is None or resident - self._resident_floor > allowed:
            while self._touched:
                self._touched.pop().release_pages()
            self._resident_floor = mapped_resident_bytes() or 0
        else:
            self._resident_floor = min(self._resident_floor, resident)

    def close_all(self, owner: str, paths: list[str]) -> None:
        with self._lock:
            for table in (self._views, self._decoders):
                for path in paths if table else ():
                    with contextlib.suppress(KeyError):
                        self._close(table.pop((owner, path)))

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Another thread of the parent may have held it.
        self._resident_floor = 0


open_cursors = _OpenCursors()
os.register_at_fork(after_in_child=open_cursors.after_fork)
