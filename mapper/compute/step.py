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
    """In the step's chunk."""
    numbers: Sequence[int]
    results: list[Any]

    def part(self, start: int, stop: int) -> Answered:
        if stop - start == len(self.results):
            return self
        own = slice(start, stop)
        return Answered(
            self.batch[own], self.left_out, self.indices[own], self.numbers[own], self.results[own]
        )


class Step:
    """The calls on consecutive rows of a chunk, from index `begin`."""

    def __init__(self, chunk: Chunk, begin: int, columns: int) -> None:
        """`columns` is how many the output has had so far."""
        self.chunk, self.begin = chunk, begin
        self.results: list[Any] = []
        self.failed: dict[int, RowFailed] = {}
        """By index. These rows have no result."""
        self.returned_none: set[int] = set()
        """By row number."""
        self.streamed: Facts | None = None
        """Of what its one call has yielded and is already written."""
        self.deadline = time.monotonic() + max(STEP_SECONDS, columns * STEP_SECONDS_A_COLUMN)
        self.held_bytes = 0

    @property
    def end(self) -> int:
        return self.begin + len(self.results) + len(self.failed)

    def start_over(self) -> None:
        """After the calls so far have been stored."""
        self.begin, self.results, self.failed = self.end, [], {}

    def answered(self, inputs: Iterable[Chunk]) -> Iterator[Answered]:
        """`inputs` cover the step's rows: its own chunk, or others that have more columns."""
        indices: Sequence[int] = range(self.begin, self.end)
        numbers = self.chunk.numbers[self.begin : self.end]
        if self.failed:
            indices = [index for index in indices if index not in self.failed]
            numbers = list(map(self.chunk.numbers.__getitem__, indices))
        done = 0
        for one in inputs:
            moved = one.done - self.chunk.done
            wanted = indices[done : bisect.bisect_left(indices, moved + len(one.numbers))]
            if not wanted:
                continue
            if self.failed and one.batch.num_columns:
                batches = take_rows(one.batch, np.array(wanted) - moved)
            else:
                batches = [one.batch.slice(wanted[0] - moved, len(wanted))]
            for batch in batches:
                own = slice(done, done := done + batch.num_rows)
                yield Answered(batch, one.left_out, indices[own], numbers[own], self.results[own])
