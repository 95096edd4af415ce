"""The records of a job's segments, and which input rows they cover."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import sys
from collections.abc import Iterable

from ..errors import Failure
from .documents import Base64, Model
from .segments import RowRun, Segment

Interval = tuple[int, int]
"""From one to before another."""


class Record(Model):
    segment: Segment
    failures: tuple[Failure, ...] = ()
    schemas: tuple[Base64, ...] = ()
    """The different schemas of its parts."""
    seconds: float = 0.0
    """How long the job had run by then."""
    is_piece: bool = False
    """Whether it was committed early, and is to be joined with its neighbours."""

    @property
    def runs(self) -> list[RowRun]:
        """Counted from the input's start. One of a release that kept none takes in its skipped rows."""
        segment = self.segment
        own = segment.runs or [(0, segment.stop - segment.start, segment.rows)]
        is_empty = len(self.failures) == segment.input_rows
        return (
            [] if is_empty else [(low + segment.start, high + segment.start, rows) for low, high, rows in own]
        )

    @property
    def covered(self) -> list[Interval]:
        """Answered or skipped, in order."""
        if not self.segment.missing:
            return [(self.segment.start, self.segment.stop)]
        return sorted([*(run[:2] for run in self.runs), *((one.row, one.row + 1) for one in self.failures)])

    def without_skipped(self, is_one_each: bool) -> Record | None:
        """With those rows still to do. None if no other is left, or if their places in the output are unknown."""
        segment, runs = self.segment, self.segment.runs
        if not runs and is_one_each:
            skipped = (one.row - segment.start for one in self.failures)
            between = itertools.pairwise([-1, *sorted(skipped), segment.stop - segment.start])
            runs = tuple((low + 1, high, high - low - 1) for low, high in between if high > low + 1)
        if not runs:
            return None
        missing = segment.missing + len(self.failures)
        reused = min(segment.reused, segment.stop - segment.start - missing)
        opened = dataclasses.replace(segment, runs=runs, missing=missing, reused=reused)
        return self.model_copy(update={"segment": opened, "failures": ()})


def _start(record: Record) -> int:
    return record.segment.start


def _share_rows(first: Record, second: Record) -> bool:
    spans = sorted([*first.covered, *second.covered])
    return any(one[1] > after[0] for one, after in itertools.pairwise(spans))


class Coverage:
    """No row is in two of them, though the range of one that misses rows may overlap others."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._whole: list[Record] = []
        self._sparse: list[Record] = []
        for record in records:
            self.add(record)

    def all(self) -> list[Record]:
        """By their first rows."""
        return sorted(self._whole + self._sparse, key=_start) if self._sparse else self._whole[:]

    def within(self, start: int, stop: int) -> list[Record]:
        """Those whose ranges overlap this one."""
        first = bisect.bisect_right(self._whole, start, key=lambda one: one.segment.stop)
        sparse = (one for one in self._sparse if one.segment.start < stop and start < one.segment.stop)
        return [*self._whole[first : bisect.bisect_left(self._whole, stop, key=_start)], *sparse]

    def add(self, record: Record) -> list[Record]:
        """Returns those that it has a row in common with, and so replaces."""
        segment = record.segment
        replaced = [one for one in self.within(segment.start, segment.stop) if _share_rows(one, record)]
        for one in replaced:
            self.remove(one.segment)
        bisect.insort(self._sparse if segment.missing else self._whole, record, key=_start)
        return replaced

    def remove(self, segment: Segment) -> Record | None:
        records = self._sparse if segment.missing else self._whole
        first, last = (
            find(records, segment.start, key=_start) for find in (bisect.bisect_left, bisect.bisect_right)
        )
        return next((records.pop(at) for at in range(first, last) if records[at].segment == segment), None)

    def gaps(self, start: int, stop: int, also: Iterable[Interval] = ()) -> list[Interval]:
        """The rows that are in no record, nor in `also`."""
        found = []
        covered = sorted([*(rows for one in self.within(start, stop) for rows in one.covered), *also])
        for low, high in (*covered, (stop, sys.maxsize)):
            if start < min(low, stop):
                found.append((start, min(low, stop)))
            start = max(start, high)
        return found


def clusters(records: Iterable[Record]) -> list[list[Record]]:
    """Of records in order: those whose ranges overlap. Each lot must become one segment of the result."""
    found: list[list[Record]] = []
    reach = 0
    for record in records:
        if not found or record.segment.start >= reach:
            found.append([])
        found[-1].append(record)
        reach = max(reach, record.segment.stop)
    return found


def range_of(records: Iterable[Record]) -> Interval:
    segments = [record.segment for record in records]
    return min(one.start for one in segments), max(one.stop for one in segments)


def places_of(records: Iterable[Record]) -> list[list[Interval]]:
    """For each record: where its output rows stand among those of them all, in input order."""
    each = [record.runs for record in records]
    ends = itertools.accumulate(rows for _, _, rows in sorted(itertools.chain(*each)))
    end_of = dict(zip(sorted(itertools.chain(*each)), ends, strict=True))
    return [[(end_of[run] - run[2], end_of[run]) for run in runs] for runs in each]
