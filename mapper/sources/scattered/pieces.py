"""Pieces of the buffers of many arrays, read from their files and put end to end.

A *block* is a record batch in a file. One table has a column for each block, and a row, called a *slot*, for
each thing to be known about it, such as where a buffer starts. At any depth of a type, one row of a block is one
run of items, given by its start and its count. Counts of None are all 1.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...values.buffers import Mask, TooLarge
from ...values.kinds import MAX_SMALL_OFFSET
from .routes import Indices

COPIED_BYTES = 32 << 20
"""For the whole process. Narrow buffers are kept in memory, since a read costs far more than their values."""
MAX_COPIED_BYTES_A_ROW = 64
MAX_EAGER_CELLS = 1 << 16
LARGE_READ_BYTES = 4 << 10
"""From here on, it pays to read straight into place."""


class Unfit(Exception):
    """These columns must be read through the mapping."""


class BadOffsets(Exception):
    def __init__(self, is_bad: Mask) -> None:
        self.position = int(is_bad.argmax())


class Allowance:
    """A share of the room for copies, which is free again once this object is."""

    _shares: ClassVar[dict[object, int]] = {}

    def __init__(self) -> None:
        self._key = object()

    def reserve(self, size: int) -> bool:
        shares = self._shares
        if has_room := size <= 0 or sum(shares.copy().values()) + size <= COPIED_BYTES:
            shares[self._key] = shares.get(self._key, 0) + size
        return has_room

    def __del__(self) -> None:
        self._shares.pop(self._key, None)


class TablePlan(Allowance):
    """Hands out the slots of a table whose blocks have `rows` rows in all."""

    def __init__(self, count: int, rows: int) -> None:
        super().__init__()
        self.count = count
        self.rows = rows

    def new(self) -> int:
        self.count += 1
        return self.count - 1


class BlockEntry:
    """A batch that is being entered in the table."""

    def __init__(self, entry: Indices, rows: int, file: pa.Buffer) -> None:
        self.entry = entry
        self.rows = rows
        self._address, self._size = file.address, file.size

    def place_of(self, buffer: pa.Buffer) -> int:
        # Arrow copies a buffer that is misaligned or of the other byte order.
        if not 0 < (start := buffer.address - self._address) <= self._size - buffer.size:
            raise Unfit
        return int(start)


class _SlotsOnDemand:
    def __init__(self, table: Indices, blocks: Indices) -> None:
        self._table, self._blocks = table, blocks

    def __getitem__(self, slot: int) -> Any:
        return self._table[slot][self._blocks]


class Fetch:
    """Some rows that are being read. `descriptors` opens their files, and gives one for each row."""

    def __init__(
        self, table: Indices, blocks: Indices, descriptors: Callable[[], list[int]], room: int
    ) -> None:
        is_small = len(table) * len(blocks) <= MAX_EAGER_CELLS
        self.slots = table.take(blocks, 1) if is_small else _SlotsOnDemand(table, blocks)
        """By slot, its value for each row."""
        self.descriptors = descriptors
        self.room = room

    def spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise TooLarge


class Stored:
    """One buffer of a column, in every block. Its place is 0 where a block has none."""

    def __init__(self, slots: TablePlan) -> None:
        self._slots = slots
        self.slot, self._copy_slot = slots.new(), slots.new()
        self._copy: NDArray[np.uint8] | None = np.empty(0, np.uint8)
        self._copied = 0

    def enter(self, block: BlockEntry, buffer: pa.Buffer | None) -> None:
        if buffer is None or not (size := buffer.size):
            return
        block.entry[self.slot] = block.place_of(buffer)
        if self._copy is not None and self._copied + size > len(self._copy):
            self._copy = self._grown(self._copy, size, block.rows)
        if self._copy is not None:
            start = block.entry[self._copy_slot] = self._copied
            self._copy[start : start + size] = np.frombuffer(buffer, np.uint8)
            self._copied += size

    def _grown(self, old: NDArray[np.uint8], size: int, rows: int) -> NDArray[np.uint8] | None:
        """With room for all the blocks, if they are like this one."""
        all_rows = self._slots.rows
        wanted = (len(old) + size) * 3 // 2 if len(old) else size * all_rows // rows
        if wanted > MAX_COPIED_BYTES_A_ROW * all_rows or not self._slots.reserve(wanted - len(old)):
            self._slots.reserve(-len(old))
            return None
        new = np.empty(wanted, np.uint8)
        new[: self._copied] = old[: self._copied]
        return new

    def read_each(self, fetch: Fetch, starts: Indices, size: int) -> Any:
        """So many bytes from each start."""
        if (copy := self._copy) is None or not 0 < size <= len(copy):
            return self._read(fetch, starts, [size] * len(starts))
        fetch.spend(size * len(starts))
        at_every_byte = np.ndarray(len(copy) - size + 1, _void(size), copy, 0, (1,))
        return at_every_byte[fetch.slots[self._copy_slot] + starts].tobytes()

    def read(self, fetch: Fetch, starts: Indices, sizes: Indices) -> Any:
        if (copy := self._copy) is None:
            return self._read(fetch, starts, sizes.tolist())
        fetch.spend(sum(sizes.tolist()))
        starts, view = fetch.slots[self._copy_slot] + starts, copy.data
        return b"".join([view[start:stop] for start, stop in zip(starts.tolist(), (starts + sizes).tolist())])  # noqa: B905

    def _read(self, fetch: Fetch, starts: Indices, sizes: list[int]) -> Any:
        fetch.spend(total := sum(sizes))
        places = (fetch.slots[self.slot] + starts).tolist()
        data: Any
        if total < LARGE_READ_BYTES * len(sizes):
            data = b"".join(map(os.pread, fetch.descriptors(), sizes, places))
            count = len(data)
        else:
            view = memoryview(data := pa.allocate_buffer(total))
            ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            targets: Iterable[Any] = ([view[start:stop]] for start, stop in ends)
            count = sum(map(os.preadv, fetch.descriptors(), targets, places))
        if count < total:
            raise OSError("the read came short")
        return data


@functools.cache
def _void(size: int) -> np.dtype[np.void]:
    return np.dtype(f"V{size}")


class Bits(Stored):
    """A block that has no bitmap counts as all true."""

    def bitmap(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Buffer:
        is_stored, skipped = fetch.slots[self.slot] > 0, starts & 7
        if counts is None:
            data = np.frombuffer(self.read_each(fetch, (starts >> 3) * is_stored, 1), np.uint8)
            return pa.py_buffer(np.packbits((data >> skipped & 1) | ~is_stored, bitorder="little"))
        stored = counts * is_stored
        sizes = (skipped + stored + 7 >> 3) * (stored > 0)
        data = np.frombuffer(self.read(fetch, starts >> 3, sizes), np.uint8)
        shifts = 8 * (sizes.cumsum() - sizes) + skipped - (stored.cumsum() - stored)
        places = np.arange(stored.sum()) + shifts.repeat(stored)
        bits = np.ones(counts.sum(), np.uint8)
        bits[is_stored.repeat(counts)] = np.unpackbits(data, bitorder="little")[places]
        return pa.py_buffer(np.packbits(bits, bitorder="little"))


class Offsets:
    def __init__(self, slots: TablePlan, is_large: bool) -> None:
        self._stored, self._limit_slot = Stored(slots), slots.new()
        self._dtype = np.dtype(np.int64 if is_large else np.int32)

    def enter(self, block: BlockEntry, buffer: pa.Buffer, limit: int) -> None:
        self._stored.enter(block, buffer)
        block.entry[self._limit_slot] = limit

    def read(
        self, fetch: Fetch, starts: Indices, counts: Indices | None
    ) -> tuple[pa.Buffer, Indices, Indices]:
        """The new offsets, and the starts and counts of the items within."""
        width = self._dtype.itemsize
        if counts is None:
            data = self._stored.read_each(fetch, starts * width, 2 * width)
            pairs = np.frombuffer(data, self._dtype).astype(np.int64)
            firsts, lasts = pairs[::2], pairs[1::2]
            lengths = items = lasts - firsts
        else:
            firsts, lasts, lengths = self._read_runs(fetch, starts, counts)
            items = lasts - firsts
        # The sign is set if any of the four has it.
        if np.count_nonzero(is_bad := (firsts | lasts | items | (fetch.slots[self._limit_slot] - lasts)) < 0):
            raise BadOffsets(is_bad)
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.add.accumulate(lengths, out=offsets[1:])
        if width == 4 and offsets[-1] > MAX_SMALL_OFFSET:
            raise TooLarge
        return pa.py_buffer(offsets.astype(self._dtype)), firsts, items

    def _read_runs(self, fetch: Fetch, starts: Indices, counts: Indices) -> tuple[Indices, Indices, Indices]:
        width, is_filled = self._dtype.itemsize, counts > 0
        entries = counts + is_filled
        data = self._stored.read(fetch, starts * width, entries * width)
        offsets, ends = np.frombuffer(data, self._dtype).astype(np.int64), entries.cumsum()[is_filled]
        firsts, lasts = np.zeros((2, len(counts)), np.int64)
        firsts[is_filled], lasts[is_filled] = offsets[ends - entries[is_filled]], offsets[ends - 1]
        lengths = np.delete(np.diff(offsets), ends[:-1] - 1)
        if (is_bad := lengths < 0).any():
            raise BadOffsets(counts.cumsum() > is_bad.argmax())
        return firsts, lasts, lengths
