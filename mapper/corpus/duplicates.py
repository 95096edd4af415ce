"""From the rows' keys to the rows that `dedup` keeps."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..sources.source import Indices, Source, as_array
from ..sources.views.rows import Selection
from ..values.batches import cut
from .gathering import Gathering, Records
from .keys import SLOTS, keys_in

Mask = NDArray[np.bool_]

BLOCK_ROWS, BLOCK_BYTES = 1 << 20, 1 << 20
COMPARED_AT_ONCE = 1 << 13
MIN_CHANCE_TO_MEET = 0.9
"""That two rows at the very threshold share a band. It rises steeply with their similarity."""
PASSES = 4


def distinct_rows(hashes: Source, gathering: Gathering) -> Iterator[Indices]:
    blocks = (
        np.column_stack([keys, rows])
        for keys, rows in _read(hashes, range(hashes.rows), np.uint64, gathering)
    )
    is_kept = np.ones(hashes.rows, bool)
    for pairs in _twins(blocks, 3 * 8 * hashes.rows, gathering):
        is_kept[pairs[:, 0]] = False
    return _numbers_of(is_kept)


def dissimilar_rows(signatures: Source, near: float, gathering: Gathering) -> Iterator[Indices]:
    """A row goes if it resembles an earlier one that stays. So no chain of small edits joins unlike rows.

    A pass compares each row only with the first that has the same band, which keeps it linear however many do.
    Those first rows, and the rows that went, sit out the next pass, in which the rest meet each other.
    """
    is_kept, is_open = np.ones(signatures.rows, bool), np.ones(signatures.rows, bool)
    similar = [np.empty((0, 2), np.int64)]
    for _ in range(PASSES):
        rows = np.flatnonzero(is_kept & is_open)
        is_open[rows] = False
        for pairs in _candidates(signatures, rows, _band_slots(near), gathering):
            is_open[pairs[:, 0]] = True
            similar.append(pairs[_agreement(signatures, pairs) >= math.ceil(near * SLOTS)])
            gathering.report(0)
        is_kept = _survivors(np.concatenate(similar), signatures.rows)
    return _numbers_of(is_kept)


def _read(
    keys: Source, rows: range | Indices, dtype: type[np.generic], gathering: Gathering
) -> Iterator[tuple[NDArray[np.generic], Records]]:
    """Some keys at a time, with their rows' numbers."""
    done = 0
    for batch in Selection(keys, rows).batches(0, len(rows)):
        for piece in cut(batch, BLOCK_ROWS, min(BLOCK_BYTES, gathering.part_bytes(0) // 4)):
            yield keys_in(piece, dtype), as_array(rows[done : (done := done + len(piece))]).view(np.uint64)
            gathering.report(len(piece))


def _numbers_of(mask: Mask) -> Iterator[Indices]:
    return (
        np.flatnonzero(mask[start : start + BLOCK_ROWS]) + start for start in range(0, len(mask), BLOCK_ROWS)
    )


def _twins(blocks: Iterable[Records], size: int, gathering: Gathering) -> Iterator[Records]:
    """Of records that are a random key and then a row: each row that repeats a key, and the first that had it."""
    for part in gathering.in_parts(blocks, size):
        records = next(part, None)
        while records is not None:
            later, first = _repeats(records[:, :-1])
            yield np.column_stack([records[later, -1], records[first, -1]])
            more = next(part, None)
            records = None if more is None else np.concatenate([np.delete(records, later, axis=0), more])


def _repeats(keys: Records) -> tuple[Indices, Indices]:
    """The places of the keys that came before, and where each came first.

    Sorting numbers is several times faster than finding their order, so a key's place replaces its lowest bits.
    """
    low_bits = np.uint64((1 << len(keys).bit_length()) - 1)
    marked = keys[:, 0] & ~low_bits | np.arange(len(keys), dtype=np.uint64)
    marked.sort()
    at = np.flatnonzero(marked[1:] ^ marked[:-1] <= low_bits) + 1
    run_starts = np.maximum.accumulate(np.where(np.diff(at, prepend=-1) > 1, at - 1, 0))
    later, first = ((marked[places] & low_bits).view(np.int64) for places in (at, run_starts))
    is_same = (keys[later] == keys[first]).all(axis=1)
    if is_same.all():
        return later, first
    others = later[~is_same]
    more_later, more_first = _repeats(keys[others])
    return np.append(later[is_same], others[more_later]), np.append(first[is_same], others[more_first])


def _band_slots(near: float) -> int:
    """The widest that will do, since narrower bands bring more unlike rows together."""
    chances = {slots: 1 - (1 - near**slots) ** (SLOTS // slots) for slots in range(1, SLOTS + 1)}
    return max((slots for slots, chance in chances.items() if chance >= MIN_CHANCE_TO_MEET), default=1)


def _candidates(signatures: Source, rows: Indices, slots: int, gathering: Gathering) -> Iterator[Indices]:
    """Pairs of a row and an earlier one with which it shares a band: once, however many they share."""
    bands = SLOTS // slots
    weights = np.random.PCG64(0).random_raw((bands, slots)) | np.uint64(1)

    def banded() -> Iterator[Records]:
        for some, numbers in _read(signatures, rows, np.uint32, gathering):
            by_band = some[:, : bands * slots].reshape(-1, bands, slots).astype(np.uint64)
            keys = np.einsum("rbs,bs->rb", by_band, weights)
            yield np.column_stack([keys.reshape(-1), numbers.repeat(bands)])

    size = 2 * 8 * bands * len(rows)
    for part in gathering.in_parts(_twins(banded(), size, gathering), size):
        for twins in part:
            pairs = twins[np.lexsort((twins[:, 1], twins[:, 0]))].view(np.int64)
            pairs = pairs[np.diff(pairs, axis=0, prepend=-1).any(axis=1)]
            yield from np.split(pairs, range(COMPARED_AT_ONCE, len(pairs), COMPARED_AT_ONCE))


def _agreement(signatures: Source, pairs: Indices) -> NDArray[np.int64]:
    one, other = (
        np.concatenate([keys_in(batch, np.uint32) for batch in signatures.take(np.ascontiguousarray(rows))])
        for rows in pairs.T
    )
    counts: NDArray[np.int64] = np.count_nonzero(one == other, axis=1)
    return counts


def _survivors(similar: Indices, rows: int) -> Mask:
    """Of pairs of a row and an earlier one. Only where that has a pair of its own must they be taken in turn."""
    is_kept = np.ones(rows, bool)
    is_kept[similar[:, 0]] = False
    is_settled = is_kept[similar[:, 1]]
    is_kept[:] = True
    is_kept[similar[is_settled, 0]] = False
    rest = similar[is_kept[similar[:, 0]] & is_kept[similar[:, 1]]]
    rest, flags = rest[np.argsort(rest[:, 0])], is_kept.data
    for later, earlier in zip(
        np.ascontiguousarray(rest[:, 0]).data, np.ascontiguousarray(rest[:, 1]).data, strict=True
    ):
        if flags[earlier]:
            flags[later] = False
    return is_kept
