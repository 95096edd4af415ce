"""Find rows' blocks along a route, read them, and check that their files are unchanged."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...fs.mapping import identity_of
from ...values.buffers import TooLarge, from_numbers, make_batch
from ..cursors import open_cursors
from .arrays import Node, node_for
from .descriptors import KeptFiles, open_to_read
from .pieces import BadOffsets, BlockEntry, Fetch, TablePlan, Unfit
from .routes import Indices, Route

MAX_FILES_AT_ONCE = 48
MAX_TABLE_BYTES = 64 << 20
FEW_ROWS = 256
SPARSE_BYTES = 8 << 10
"""More than a few rows, with less than this between them, are taken faster through the mapping."""

_START, _END, _IS_ENTERED, _OWN_SLOTS = range(4)
_lock = threading.RLock()
"""Held to add to a table. Readers need none, since a block is marked as entered last."""


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # Another thread of the parent may have held it.


os.register_at_fork(after_in_child=_after_fork)


class _NotNow(Exception):
    """Reading through the mapping will give the rows, or say what is wrong."""


class _Opened(NamedTuple):
    path: str
    identity: tuple[int, ...]
    is_copy: bool


class Gatherer:
    def __init__(self, schema: pa.Schema, routes: Sequence[Route]) -> None:
        names = [name for route in routes for name in route.columns]
        places = {name: place for place, name in enumerate(names)}
        if len(places) != len(schema):  # A pruned source.
            schema = pa.schema([field for field in schema if field.name in places], schema.metadata)
        self._schema = schema
        self._places = [places[name] for name in schema.names]
        self._routes = list(map(_RouteReader, routes))

    def take(self, indices: Indices, max_bytes: int | None) -> pa.RecordBatch | None:
        """None where the mapping must be used, or is faster. Raises `TooLarge` only past `max_bytes`."""
        arrays: list[pa.Array] = []
        room = sys.maxsize if max_bytes is None else max_bytes
        for route in self._routes:
            try:
                found = route.take(indices, room)
            except TooLarge:
                if max_bytes is None:
                    return None
                raise
            if found is None:
                return None
            arrays += found[0]
            room = found[1]
        return make_batch(self._schema, len(indices), [arrays[place] for place in self._places])


class _RouteReader:
    """Learns of a leg's blocks when one of its rows is first wanted, and of a block's buffers likewise.

    In the table, legs lie in the order in which they were opened, so that it only ever grows at its end.
    """

    def __init__(self, route: Route) -> None:
        self._route = route
        self._ends = np.cumsum([leg.fragment.rows for leg in route.legs])
        self._row_bytes = sum(leg.fragment.size for leg in route.legs) / max(int(self._ends[-1]), 1)
        self._opened: dict[int, _Opened] = {}
        self._shifts = np.zeros(len(route.legs), np.int64)
        """From a row's number along the legs to its number in the table."""
        self._table = np.zeros((_OWN_SLOTS, 0), np.int64)
        self._block_ends = self._table[_END]
        self._slots = TablePlan(_OWN_SLOTS, int(self._ends[-1]))
        self._files = KeptFiles()
        self._sizes: dict[int, int] = {}
        self._nodes: list[Node] = []
        self._is_unfit = False

    def take(self, indices: Indices, room: int) -> tuple[list[pa.Array], int] | None:
        """The route's columns, and how many bytes of the room they leave."""
        if self._is_unfit:
            return None
        rows = self._route.follow(indices)
        if len(rows) > FEW_ROWS and (np.ptp(rows) - len(rows)) * self._row_bytes < SPARSE_BYTES * len(rows):
            return None
        try:
            return self._take(rows, room)
        except Unfit:
            self._is_unfit = True
        except (_NotNow, OSError, pa.ArrowException):
            pass
        return None

    def _take(self, rows: Indices, room: int) -> tuple[list[pa.Array], int]:
        legs = self._ends.searchsorted(rows, "right")
        used = set(leg_list := legs.tolist())
        if len(used) > MAX_FILES_AT_ONCE:
            return self._take_in_turns(rows, sorted(used), room)
        if not self._opened.keys() >= used:
            with _lock:
                for number in sorted(used):
                    self._open(number)
        places = rows + self._shifts[legs]
        blocks = self._block_ends.searchsorted(places, "right")
        if np.count_nonzero(is_entered := self._table[_IS_ENTERED][blocks]) < len(rows):
            with _lock:
                for position in np.flatnonzero(is_entered == 0).tolist():
                    self._enter(leg_list[position], int(blocks[position]))
        try:
            return self._read(places, blocks, leg_list, used, room)
        except BadOffsets as error:
            fragment = self._route.legs[leg_list[error.position]].fragment
            raise fragment.unreadable(ValueError("a column's offsets are out of bounds")) from None
        except FileNotFoundError:
            self._follow_moves(used)
            raise

    def _read(
        self, places: Indices, blocks: Indices, legs: list[int], used: set[int], room: int
    ) -> tuple[list[pa.Array], int]:
        kept = self._files.descriptors
        opened: dict[int, int] = {}

        def descriptors() -> list[int]:
            for number in used.difference(kept, opened):
                opened[number] = open_to_read(self._opened[number].path)
            return list(map((kept | opened if opened else kept).__getitem__, legs))

        fetch = Fetch(self._table, blocks, descriptors, room)
        starts = places - fetch.slots[_START]
        try:
            try:
                arrays = [node.read(fetch, starts, None) for node in self._nodes]
            finally:  # Afterwards, so that a change during the reading shows too.
                self._check(used, opened)
        finally:
            for descriptor in opened.values():
                os.close(descriptor)
        return arrays, fetch.room

    def _take_in_turns(self, rows: Indices, legs: list[int], room: int) -> tuple[list[pa.Array], int]:
        order = rows.argsort()
        ordered = rows[order]
        cuts = ordered.searchsorted(self._ends[legs[MAX_FILES_AT_ONCE - 1 : -1 : MAX_FILES_AT_ONCE]])
        turns = []
        for start, stop in itertools.pairwise([0, *cuts.tolist(), len(rows)]):
            arrays, room = self._take(ordered[start:stop], room)
            turns.append(arrays)
        back = from_numbers(order.argsort())
        return [pa.concat_arrays(column).take(back) for column in zip(*turns, strict=True)], room

    def _check(self, legs: set[int], just_opened: dict[int, int]) -> None:
        kept = self._files.descriptors
        for number in legs:
            if number in kept and (size := self._sizes.get(number)) is not None:
                if os.lseek(kept[number], 0, os.SEEK_END) != size:  # A tenth of the cost of `stat`.
                    raise _NotNow
                continue
            path, identity, is_copy = self._opened[number]
            # By name, unless it has just been opened by that: another file may have taken its place.
            if identity_of(just_opened.get(number, path)) != identity:
                raise _NotNow
            if is_copy:
                self._route.legs[number].fragment.check(is_open=True)

    def _follow_moves(self, legs: set[int]) -> None:
        for number in legs:
            if not (opened := self._opened[number]).is_copy:
                self._opened[number] = opened._replace(path=self._route.legs[number].fragment.present_path())

    def _open(self, number: int) -> None:
        if number in self._opened:
            return
        owner, fragment, _ = self._route.legs[number]
        reader = open_cursors.reader(owner, fragment)
        if reader.decodes or reader.mapped is None:
            raise _NotNow  # It may yet be unpacked.
        if reader.seek_rows[-1] != fragment.rows:
            raise Unfit  # A stream with dictionaries, which reads only from its start.
        count = len(self._block_ends)
        first = int(self._block_ends[-1]) if count else 0
        edges = np.array(reader.seek_rows) + first
        total = count + len(edges) - 1
        if total > self._table.shape[1]:
            self._resize(len(self._table), max(total, 2 * count))
        self._table[_START, count:total], self._table[_END, count:total] = edges[:-1], edges[1:]
        self._shifts[number] = first - (self._ends[number] - fragment.rows)
        self._block_ends = self._table[_END, :total]
        path, _, identity = reader.mapped
        is_copy = path not in (fragment.path, present := fragment.present_path())
        path = path if is_copy else present
        with contextlib.suppress(OSError):  # Each read then tries again.
            self._files.keep(number, path, identity)
        if fragment.is_known_by_size:
            self._sizes[number] = fragment.size
        self._opened[number] = _Opened(path, identity, is_copy)

    def _resize(self, slots: int, blocks: int) -> None:
        if slots * blocks * self._table.itemsize > MAX_TABLE_BYTES:
            raise Unfit
        table = np.zeros((slots, blocks), np.int64)
        table[: len(self._table), : self._table.shape[1]] = self._table
        self._table = table

    def _enter(self, number: int, block: int) -> None:
        start, stop, is_entered = self._table[:_OWN_SLOTS, block].tolist()
        if is_entered:
            return
        leg = self._route.legs[number]
        row = start - int(self._shifts[number] + self._ends[number]) + leg.fragment.rows
        batch, file = open_cursors.block(leg.owner, leg.fragment, row)
        if file is None or file.identity != self._opened[number].identity:
            raise _NotNow
        try:
            arrays = [batch.column(name) for name in leg.columns]
        except KeyError:  # A pruned source.
            raise Unfit from None
        if not self._nodes:
            nodes = [node_for(array.type, self._slots) for array in arrays]
            self._resize(self._slots.count, self._table.shape[1])
            self._nodes = nodes
        if batch.num_rows != stop - start:
            raise Unfit
        entry = BlockEntry(self._table[:, block], stop - start, file.buffer)
        for node, array in zip(self._nodes, arrays, strict=True):
            if array.type != node.type:
                raise Unfit
            node.enter(entry, array)
        self._table[_IS_ENTERED, block] = True
