"""From MinHash signatures to the rows that `dedup(near=)` keeps.

A row goes if it resembles an earlier one that stays, so no chain of small edits joins unlike rows. Two rows are
compared only if they have a band of slots in common.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..sources.source import Indices, Source
from ..values.buffers import Mask
from .duplicates import read_keys, rows_where, twins
from .gathering import Entries, Gathering
from .keys import SLOTS, keys_in

MIN_CHANCE_TO_MEET = 0.9
"""That two rows at the very threshold share a band. It rises steeply with their similarity."""
ROUNDS = 3
COMPARED_AT_ONCE = 1 << 13
RIVALS_A_BAND = 16
"""The latest rows that stay. All the pages of one template may share a band, and cannot each meet each."""


def dissimilar_rows(signatures: Source, near: float, gathering: Gathering) -> Iterator[Indices]:
    sieve, rows = _Sieve(signatures, near, gathering), np.arange(signatures.rows)
    for _ in range(ROUNDS):
        rows = sieve.sift_together(rows)
    sieve.sift_in_turn(rows)
    return rows_where(sieve.is_kept)


def _band_slots(near: float) -> int:
    """The widest that will do, since narrower bands bring more unlike rows together."""
    chances = {slots: 1 - (1 - near**slots) ** (SLOTS // slots) for slots in range(1, SLOTS + 1)}
    return max((slots for slots, chance in chances.items() if chance >= MIN_CHANCE_TO_MEET), default=1)


class _Sieve:
    def __init__(self, signatures: Source, near: float, gathering: Gathering) -> None:
        self._signatures, self._gathering, self._needed = signatures, gathering, math.ceil(near * SLOTS)
        slots = _band_slots(near)
        self._bands = SLOTS // slots
        self._weights = np.random.PCG64(0).random_raw((self._bands, slots)) | np.uint64(1)
        self.is_kept = np.ones(signatures.rows, bool)

    def sift_together(self, rows: Indices) -> Indices:
        """A row that is the first in all its bands stays, and those that resemble it go. Returns the others."""
        is_later = np.zeros(len(rows), bool)

        def pairs() -> Iterator[Entries]:
            for cells in self._shared_cells(rows):
                is_later[(places := cells // np.uint64(self._bands))[:, 0]] = True
                yield places

        # So that a pair is compared once, however many bands it shares. No part comes before all pairs are in.
        for part in self._gathering.in_parts(pairs(), self._entry_bytes(rows)):
            for found in part:
                found = found[~is_later[found[:, 1]]]
                ordered = found[np.lexsort((found[:, 1], found[:, 0]))].view(np.int64)
                distinct = rows[ordered[np.diff(ordered, axis=0, prepend=-1).any(axis=1)]]
                for start in range(0, len(distinct), COMPARED_AT_ONCE):
                    later, first = distinct[start : start + COMPARED_AT_ONCE].T.copy()
                    self.is_kept[later[self._resemble(self._take(later), self._take(first))]] = False
                    self._gathering.report(0)
        undecided: Indices = rows[is_later & self.is_kept[rows]]
        return undecided

    def sift_in_turn(self, rows: Indices) -> None:
        """For what rounds would settle too slowly: long chains of edits, and many pages of one template."""
        is_shared = np.zeros((len(rows), self._bands), bool)
        for cells in self._shared_cells(rows):
            is_shared.reshape(-1)[cells] = True
        latest: dict[int, tuple[bytes, ...]] = {}
        done = 0
        for some, numbers in read_keys(self._signatures, rows, np.uint32, self._gathering):
            keys, shared = self._band_keys(some), is_shared[done : (done := done + len(some))]
            for at in np.flatnonzero(shared.any(axis=1)).tolist():
                own, signature = keys[at][shared[at]].tolist(), some[at]
                rivals = b"".join({rival for key in own for rival in latest.get(key, ())})
                if self._resemble(np.frombuffer(rivals, np.uint32).reshape(-1, SLOTS), signature).any():
                    self.is_kept[numbers[at]] = False
                    continue
                data = signature.tobytes()
                latest |= {key: (data, *latest.get(key, ()))[:RIVALS_A_BAND] for key in own}

    def _shared_cells(self, rows: Indices) -> Iterator[Entries]:
        """Each cell whose band has come before, and the first that had it. Cells count the bands of these rows."""

        def entries() -> Iterator[Entries]:
            done = 0
            for some, _ in read_keys(self._signatures, rows, np.uint32, self._gathering):
                keys = self._band_keys(some).reshape(-1)
                yield np.column_stack([keys, np.arange(done, done := done + len(keys), dtype=np.uint64)])

        return twins(entries(), self._entry_bytes(rows), self._gathering)

    def _entry_bytes(self, rows: Indices) -> int:
        return 2 * 8 * self._bands * len(rows)

    def _band_keys(self, signatures: NDArray[np.generic]) -> Entries:
        by_band = signatures[:, : self._weights.size].reshape(-1, *self._weights.shape).astype(np.uint64)
        keys: Entries = np.einsum("rbs,bs->rb", by_band, self._weights)
        return keys

    def _take(self, rows: Indices) -> NDArray[np.uint32]:
        return np.concatenate([keys_in(batch, np.uint32) for batch in self._signatures.take(rows)])

    def _resemble(self, some: NDArray[np.uint32], others: NDArray[np.uint32]) -> Mask:
        resemble: Mask = (some == others).sum(axis=1) >= self._needed
        return resemble
