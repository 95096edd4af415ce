"""Find the rows whose key has come before."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..sources.source import Indices, Source, as_array
from ..sources.views.rows import Selection
from ..values.batches import cut
from ..values.buffers import Mask
from .gathering import Entries, Gathering
from .keys import keys_in

BLOCK_ROWS, BLOCK_BYTES = 1 << 20, 1 << 20


def distinct_rows(hashes: Source, gathering: Gathering) -> Iterator[Indices]:
    blocks = (
        np.column_stack([keys, rows])
        for keys, rows in read_keys(hashes, range(hashes.rows), np.uint64, gathering)
    )
    is_kept = np.ones(hashes.rows, bool)
    for pairs in twins(blocks, 3 * 8 * hashes.rows, gathering):
        is_kept[pairs[:, 0]] = False
    return rows_where(is_kept)


def read_keys(
    keys: Source, rows: range | Indices, dtype: type[np.generic], gathering: Gathering
) -> Iterator[tuple[NDArray[np.generic], Entries]]:
    """Some keys at a time, with their rows' numbers."""
    done = 0
    for batch in Selection(keys, rows).batches(0, len(rows)):
        for piece in cut(batch, BLOCK_ROWS, min(BLOCK_BYTES, gathering.part_bytes(0) // 4)):
            yield keys_in(piece, dtype), as_array(rows[done : (done := done + len(piece))]).view(np.uint64)
            gathering.report(len(piece))


def rows_where(mask: Mask) -> Iterator[Indices]:
    return (
        np.flatnonzero(mask[start : start + BLOCK_ROWS]) + start for start in range(0, len(mask), BLOCK_ROWS)
    )


def twins(blocks: Iterable[Entries], size: int, gathering: Gathering) -> Iterator[Entries]:
    """Of entries that are a random key and then a row: each row that repeats a key, and the first that had it."""
    for part in gathering.in_parts(blocks, size):
        entries = next(part, None)
        while entries is not None:
            later, first = _repeats(entries[:, :-1])
            yield np.column_stack([entries[later, -1], entries[first, -1]])
            more = next(part, None)
            entries = None if more is None else np.concatenate([np.delete(entries, later, axis=0), more])


def _repeats(keys: Entries) -> tuple[Indices, Indices]:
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
