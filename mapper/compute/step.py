"""The calls on single rows whose results are held, and then converted, together."""

from __future__ import annotations

import bisect
import time
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..values.batches import take_rows
from ..values.facts import Facts
from .chunks import Chunk
from .segment import RowFailed

HELD_BYTES = 4 << 20
STEP_SECONDS = 0.05
STEP_SECONDS_A_COLUMN = 5e-4
"""To store a column of a step takes about a third of this."""


class Answered(NamedTuple):
    """Calls that returned, beside their input rows."""

    batch: pa.RecordBatch
    left_out: Set[str]
    indices: Sequence[int]
    """In their chunk."""
    numbers: Sequence[int]
    results: list[Any]

    def part(self, start: int, stop: int) -> Answered:
        if stop - start == len(self.results):
            return self
        own = slice(start, stop)
        return Answered(
            self.batch[own], self.left_out, self.indices[own], self.numbers[own], self.results[own]
        )


class Calls(NamedTuple):
    """On some rows of one chunk, in order."""

    chunk: Chunk
    indices: Sequence[int]
    """In the chunk, of those that returned."""
    results: list[Any]
    failed: Sequence[RowFailed]
    returned_none: Set[int]
    """By row number."""
    streamed: Facts | None = None
    """Of what its one call has yielded and is already written."""

    def answered(self, inputs: Iterable[Chunk]) -> Iterator[Answered]:
        """`inputs` cover these rows: their own chunk, or others that have more columns."""
        indices, every, done = self.indices, self.chunk.numbers, 0
        numbers = (
            every[indices.start : indices.stop] if isinstance(indices, range) else [every[i] for i in indices]
        )
        for one in inputs:
            moved = one.done - self.chunk.done
            wanted = indices[done : bisect.bisect_left(indices, moved + len(one.numbers))]
            if not wanted:
                continue
            if wanted[-1] - wanted[0] >= len(wanted) and one.batch.num_columns:
                batches = take_rows(one.batch, np.array(wanted) - moved)
            else:
                batches = [one.batch.slice(wanted[0] - moved, len(wanted))]
            for batch in batches:
                own = slice(done, done := done + batch.num_rows)
                yield Answered(batch, one.left_out, indices[own], numbers[own], self.results[own])


class Step:
    """The calls on consecutive rows of a chunk, from index `begin`."""

    def __init__(self, chunk: Chunk, begin: int, columns: int) -> None:
        """`columns` is how many the output has had so far."""
        self.chunk, self.begin = chunk, begin
        self.results: list[Any] = []
        self.failed: dict[int, RowFailed] = {}
        """By index. These rows have no result."""
        self.returned_none: set[int] = set()
        self.streamed: Facts | None = None
        self.began_at = time.monotonic()
        """Of the calls that have not been taken."""
        self.deadline = self.began_at + max(STEP_SECONDS, columns * STEP_SECONDS_A_COLUMN)
        self.held_bytes = 0
        self._results_taken = self._rows_taken = 0

    @property
    def end(self) -> int:
        return self.begin + len(self.results) + len(self.failed)

    def take(self) -> Calls:
        """Those since the last time. Another thread may be adding a result meanwhile."""
        results, first = self.results[self._results_taken :], self.begin + self._rows_taken
        failed = [one for index, one in self.failed.items() if index >= first]
        self._results_taken += len(results)
        self._rows_taken += len(results) + len(failed)
        indices: Sequence[int] = range(first, self.begin + self._rows_taken)
        if failed:
            indices = [index for index in indices if index not in self.failed]
        return Calls(self.chunk, indices, results, failed, self.returned_none, self.streamed)
