"""The rows of a task whose calls overlap: which are still to begin, and which may lie in one segment.

Such a task has a large share of the job, so that it never runs out of rows while a slow one is in flight.
"""

from __future__ import annotations

import bisect
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mapper_workers.protocol import Call

from .retrying import Settling
from .segment import Gaps, OpenSegment, RowFailed

BLOCK_SECONDS, BLOCK_CALLS, BLOCK_BYTES = 20.0, 1 << 14, 128 << 20
WORTH_SPLITTING_SECONDS = 0.3


class Split(NamedTuple):
    """Asks a task for half of the rows that it has not begun."""


class GaveBack(NamedTuple):
    row: int
    """The task now ends here."""


class Settled(NamedTuple):
    """What has become of a row or a batch."""

    content: Any
    failed: Sequence[RowFailed]
    size: int
    """About the bytes that it holds."""


class Unit(NamedTuple):
    call: Call
    settle: Callable[[], Settling[Settled]]


class Answer(NamedTuple):
    row: int
    block: object
    began_at: float
    seconds: float
    is_cold: bool
    settled: Settled


class Share:
    """For the thread of the event loop."""

    def __init__(self, span: range, gaps: Gaps, edges: Sequence[int], segment: OpenSegment) -> None:
        self._gaps, self._edges = gaps, edges
        self._grid, self._shard_rows, self._say = (
            segment.plan.grid,
            segment.terms.shard_rows,
            segment.context.say,
        )
        self.reached, self.stop = span.start, span.stop
        """The rows between these are still to begin."""
        self.is_over = self.is_cut_short = False
        self._block = self._block_calls = self._block_bytes = self._calls = 0
        self._started_at = self._block_started_at = self._begun_at = time.monotonic()

    def begin(self, call: Call) -> object | None:
        """Its block, or None if it is no longer this task's.

        Answers come out of order, so the pieces of one block interleave and will be joined. Those of two never do.
        """
        if self.is_over or call.position >= self.stop:
            self.is_over = True
            return None
        now = self._begun_at = time.monotonic()
        if (
            now - self._block_started_at > BLOCK_SECONDS
            or self._block_calls >= BLOCK_CALLS
            or self._block_bytes > BLOCK_BYTES
        ):
            self._block, self._block_calls, self._block_bytes = self._block + 1, 0, 0
            self._block_started_at = now
        self._block_calls, self._calls = self._block_calls + call.size, self._calls + 1
        self.reached = min(call.position - call.position % self._grid + self._grid, self.stop)
        shard = call.position // self._shard_rows if self._shard_rows else 0
        return self._block, bisect.bisect_right(self._edges, call.position), shard

    def count(self, size: int) -> None:
        self._block_bytes += size

    def close(self, is_cut_short: bool = False) -> None:
        self.is_over, self.is_cut_short = True, self.is_cut_short or is_cut_short

    def give_back(self) -> None:
        """All that has not begun."""
        self._end_at(self.reached)

    def split(self) -> None:
        """Unless the rest is about to begin anyway."""
        starts, stops = np.clip(np.array(self._gaps.spans).reshape(-1, 2), self.reached, self.stop).T
        ends, now = np.cumsum(stops - starts), time.monotonic()
        if self.is_over or not len(ends) or not (rows := int(ends[-1])):
            return
        seconds_left = rows / self._grid * (now - self._started_at) / max(self._calls, 1)
        if max(seconds_left, now - self._begun_at) > WORTH_SPLITTING_SECONDS:
            gap = np.searchsorted(ends, rows // 2, side="right")
            middle = int(stops[gap] - (ends[gap] - rows // 2))
            self._end_at(middle - middle % self._grid)

    def _end_at(self, row: int) -> None:
        if row < self.stop and not self.is_over:
            self.stop, self.is_over = row, row == self.reached
            self._say(GaveBack(row))
